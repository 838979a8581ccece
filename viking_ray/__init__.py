"""viking-ray: a context database for AI agents."""

import importlib
import os
from typing import TYPE_CHECKING

# These libraries report usage unless told not to before they are imported. Child processes inherit the settings.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would compete with queries.

from viking_ray.errors import VikingError

if TYPE_CHECKING:
    from viking_ray.client import AsyncHTTPClient, AsyncOpenViking, OpenViking, SyncHTTPClient, SyncOpenViking

__version__ = "0.1.0"
__all__ = ["AsyncHTTPClient", "AsyncOpenViking", "OpenViking", "SyncHTTPClient", "SyncOpenViking", "VikingError"]


def __getattr__(name: str) -> object:
    """The client loads when it is first named, since a hook has no time for it."""
    if name not in __all__:
        raise AttributeError(f"module 'viking_ray' has no attribute '{name}'")
    return getattr(importlib.import_module("viking_ray.client"), name)
