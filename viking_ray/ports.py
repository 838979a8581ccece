"""Ports for the servers that we start."""

import secrets
import socket
from contextlib import suppress

from viking_ray.errors import FailedPrecondition


def claim(host: str, port: int) -> None:
    """Check that a port is free."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, port))
        except OSError as error:
            cure = "Choose another --port or --host."
            raise FailedPrecondition(f"Cannot listen on {host}:{port}: {error.strerror}. {cure}") from None


def free_port(*taken: int) -> int:
    """From a range that neither Ray nor the system hands out, so that it is still free when it is wanted."""
    while True:
        with suppress(FailedPrecondition):
            if (port := 20_000 + secrets.randbelow(10_000)) not in taken:
                claim("", port)
                return port
