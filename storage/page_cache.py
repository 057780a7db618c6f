"""Files that are read once and are too large to stay in memory should not push out everything else on their way."""

import os


def crowds_memory(size: int) -> bool:
    """Whether these bytes, cached and also held in another form, would take most of the machine's memory."""
    return 3 * size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def forget(descriptor: int, offset: int, size: int) -> None:
    """Its pages are used again at once, which on a virtual machine is also several times faster than fresh ones."""
    if size and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
