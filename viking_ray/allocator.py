"""Returning freed memory to the system."""

import ctypes
from contextlib import suppress


def give_back_memory() -> None:
    """glibc keeps what large arrays and trees have freed, which can be as much again as what is in use."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
