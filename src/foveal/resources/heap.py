"""Giving back the memory that malloc holds but nothing uses."""

import ctypes


def return_memory() -> None:
    """Return freed heap memory to the OS. glibc would keep hundreds of megabytes after a load or a large image."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
