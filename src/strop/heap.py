"""Makes large allocations quick."""

import ctypes
import mmap
import platform
from functools import cache

HUGE_HEAP = 2_000_000_000


@cache
def tune_heap() -> None:
    """glibc hands large freed blocks back to the system, and every reuse then faults pages in."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc, (fast_size, trim_threshold, mmap_threshold, most_mmaps) = (
        ctypes.CDLL(None),
        (1, -1, -3, -4),
    )
    libc.mallopt(mmap_threshold, 32 << 20)
    libc.mallopt(trim_threshold, 2**31 - 1)
    libc.mallopt(fast_size, 0)  # or crumbs would keep freed neighbours from merging
    # The heap grows by an untouched stretch of huge pages, which are quicker to get and to read.
    libc.mallopt(most_mmaps, 0)
    libc.valloc.restype = ctypes.c_void_p
    stretch = ctypes.c_void_p(libc.valloc(HUGE_HEAP))
    libc.mallopt(most_mmaps, 65536)
    if stretch:
        libc.madvise(stretch, ctypes.c_size_t(HUGE_HEAP), mmap.MADV_HUGEPAGE)
        libc.free(stretch)
