"""How the engine spreads over machines: Ray actors that host its roles, and starting or joining Ray."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any


def is_private() -> bool:
    """Whether this process starts a cluster of its own."""
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


def _report_unraisable(previous_hook: Callable[[Any], object], unraisable: Any) -> None:
    """Ray ends a worker by raising SystemExit on SIGTERM. If that interrupts a finalizer, it is no error to report."""
    if not hasattr(unraisable.exc_value, "ray_terminate_msg"):
        previous_hook(unraisable)


sys.unraisablehook = partial(_report_unraisable, sys.unraisablehook)

# Ray reads these as it is imported.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_USAGE_STATS_REPORT_URL"] = "http://127.0.0.1:9/"
os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] = "0"
if is_private():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Keeps a private cluster's ports on loopback.
    # A batch of answers is over Ray's 100 KB, and would go round through the object store.
    os.environ["RAY_max_direct_call_object_size"] = str(2**20)  # noqa: SIM112
