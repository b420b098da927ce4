"""Let each step use the memory that the step before it has freed."""

import ctypes

# From glibc's malloc.h.
_M_MMAP_MAX = -4


def reuse_large_blocks() -> None:
    """glibc maps each block above 32 MiB anew, so a gradient or an activation of that size faults in all its pages."""
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
