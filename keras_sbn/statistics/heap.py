"""The process's own memory."""

import ctypes
import sys


def release_free_memory() -> None:
    """Hands back freed memory that glibc holds on to, because small live blocks lie among it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
