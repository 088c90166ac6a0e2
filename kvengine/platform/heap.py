"""The C library's heap."""

import ctypes


def trim() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which can add up to a copy of the weights."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
