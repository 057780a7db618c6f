"""Page cache eviction, so that huge files which are read once do not push everything else out of memory."""

import os


def is_too_large_to_cache(size: int) -> bool:
    """Returns whether these bytes, cached and also held in another form, would take most of the machine's memory."""
    return 3 * size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def evict(descriptor: int, offset: int, size: int) -> None:
    """Drops a range from the page cache. On a VM, reusing its pages is several times faster than touching new ones."""
    if size and hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_DONTNEED)
