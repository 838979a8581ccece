"""The `viking-ray` command. It imports only the client until a command needs more, so that it starts at once."""

from viking_ray.cli import (  # noqa: F401  They add their commands.
    admin,
    agents,
    bench,
    browsing,
    connecting,
    operating,
    packs,
    privacy,
    sessions,
    skills,
    upkeep,
)
from viking_ray.cli.group import main

__all__ = ["main"]
