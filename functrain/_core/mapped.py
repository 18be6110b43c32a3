"""Files of any size as memory, and giving that memory back once it has been read."""

import contextlib
import mmap
import platform
import sys
from typing import BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from functrain._core.types import HostArray

_NORESERVE_BY_MACHINE = {"x86_64": 0x4000, "aarch64": 0x4000, "ppc64le": 0x40}
_MAPPED_AROUND_A_READ = 2 << 20  # the most that Linux maps beside the page that was asked for
# Bits of an entry in /proc/self/pagemap.
_PRESENT, _SWAPPED, _FROM_FILE = np.uint64(1 << 63), np.uint64(1 << 62), np.uint64(1 << 61)


class _Mapping(mmap.mmap):
    """One that we made. `release` leaves all others alone."""


def map_file(file: BinaryIO, *, writable: bool) -> memoryview:
    """The file's bytes. Writing to them leaves the file alone."""
    if not writable:
        return memoryview(_Mapping(file.fileno(), 0, access=mmap.ACCESS_READ))
    if sys.platform != "linux":
        return memoryview(_Mapping(file.fileno(), 0, access=mmap.ACCESS_COPY))
    # Without this flag, Linux refuses a file unless it has the memory for a copy of every page.
    no_reserve = getattr(mmap, "MAP_NORESERVE", _NORESERVE_BY_MACHINE.get(platform.machine(), 0))
    return memoryview(_Mapping(file.fileno(), 0, flags=mmap.MAP_PRIVATE | no_reserve))


def release(array: object) -> None:
    """If `array` lies in a mapped file, stop holding its pages. Its values stay the same."""
    if not isinstance(array, np.ndarray) or not array.size or not hasattr(mmap, "MADV_DONTNEED"):
        return
    mapping = _mapping_of(array)
    if mapping is None:
        return
    whole = np.frombuffer(mapping, np.uint8)
    origin = whole.ctypes.data
    start, stop = (address - origin for address in byte_bounds(array))
    if whole.flags.writeable:
        # Dropping a page would undo any write to it. So take only pages that are this array's
        # alone, and only if none of them has been written to.
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if stop <= start or not _is_unchanged(origin + start, stop - start):
            return
    else:
        start = max(0, start - start % mmap.PAGESIZE - _MAPPED_AROUND_A_READ)
        stop = min(len(mapping), stop + _MAPPED_AROUND_A_READ)
    with contextlib.suppress(OSError):  # as for a process whose memory is locked
        mapping.madvise(mmap.MADV_DONTNEED, start, stop - start)


def _mapping_of(array: HostArray) -> _Mapping | None:
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, _Mapping) else None


def _is_unchanged(address: int, size: int) -> bool:
    """Whether Linux says that these pages are still the file's own. False if it does not tell."""
    entries = np.empty(size // mmap.PAGESIZE, np.uint64)
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            pagemap.seek(address // mmap.PAGESIZE * entries.itemsize)
            if pagemap.readinto(entries.data) != entries.nbytes:
                return False
    except OSError:
        return False
    in_use = entries[entries & (_PRESENT | _SWAPPED) != 0]
    return bool(in_use.size and (in_use & _FROM_FILE).all())
