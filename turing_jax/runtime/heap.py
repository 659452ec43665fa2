"""Making glibc's heap suit XLA on a CPU. With any other C library these do nothing."""

import ctypes
import functools
import mmap
import os
import platform
from pathlib import Path

_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX, _MADV_HUGEPAGE = -1, -4, -8, 14
_ALIGNMENT_BYTES = 96  # what glibc adds to a request, to align it to 64
_TOLERATED_BYTES = 2**24


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_size_t
    libc.malloc.argtypes = libc.free.argtypes = [ctypes.c_size_t]
    return libc


def keep_freed_memory() -> None:
    """XLA allocates a step's buffers anew each time, and glibc would page them in again."""
    if _GLIBC:
        import resource

        libc = _libc()
        libc.mallopt(_M_ARENA_MAX, 1)
        # Under `ulimit`, what one large picture left in the heap would starve XLA's own mappings.
        limits = (
            resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
        )
        if all(limit == resource.RLIM_INFINITY for limit in limits):
            libc.mallopt(_M_MMAP_MAX, 0)
            libc.mallopt(_M_TRIM_THRESHOLD, -1)  # never


def release() -> None:
    """Hand freed memory back to the system."""
    if _GLIBC:
        _libc().malloc_trim(0)


def _resident_bytes() -> int:
    """Less the pages of files, which the system can take back by itself."""
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - from_files) * mmap.PAGESIZE


class Scratch:
    """The large blocks that a compiled program allocates and frees at each call, one a device.

    An older glibc often cannot reuse a freed aligned block (its bug 30723). The next one then
    lands elsewhere, and the heap that is kept grows to several times the blocks' size.
    """

    def __init__(self, size: int, count: int) -> None:
        self.size, self.places = size + _ALIGNMENT_BYTES, [0] * count

    def make_room(self) -> None:
        """Call before the program. If its blocks are about to move, give up where they were."""
        if not _GLIBC:
            return
        places = sorted(_libc().malloc(self.size) for _ in self.places)
        moved = sum(min(abs(a - b), self.size) for a, b in zip(places, self.places, strict=True))
        if moved > _TOLERATED_BYTES:
            # While they are held, so that their own pages stay.
            release()
            self.places = places
            for place in filter(None, places):  # huge pages take far fewer faults to fill
                start = ctypes.c_size_t(place - place % mmap.PAGESIZE)
                _libc().madvise(start, ctypes.c_size_t(self.size), _MADV_HUGEPAGE)
        for place in places:
            _libc().free(place)


@functools.cache
def memory_limit(root: Path = Path("/")) -> int:
    """The machine's bytes, or the least limit of a control group that this process is in."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"  # versions 1 and 2
        for level in (Path(group), *Path(group).parents):
            file = root / "sys/fs/cgroup" / controllers / level.relative_to("/") / name
            if file.exists() and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def release_if_crowded(share: float = 0.5) -> None:
    """Hand freed memory back once the process holds this share of what it may use."""
    if _GLIBC and _resident_bytes() > share * memory_limit():
        release()
