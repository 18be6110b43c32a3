"""One file, whatever its format. The format is told from the content, never from the name."""

import contextlib
import mmap
import pickle
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from functrain._core import safetensors_file
from functrain._core.files import foreign_format
from functrain.interop._files import legacy_format, own_format, zip_format
from functrain.interop._files.contents import Contents
from functrain.interop._files.limits import BadFile, Budget, cut_off, measure, memory_cap

_HEAD = 512
# What pickle, zipfile, numpy and our stand-ins raise when they are given the wrong thing.
_MALFORMED = (
    *(pickle.UnpicklingError, struct.error, zlib.error, EOFError, NotImplementedError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
)


def read_file(path: Path, *, verify: bool, max_memory: int | None) -> Contents:
    with path.open("rb") as file:
        head = file.read(_HEAD)
        budget = Budget(memory_cap(path.stat().st_size, max_memory))
        if head[8:9] != b"{" or head.startswith(zip_format.MAGIC):
            with refusals_naming(path):
                return _read_torch(file, head, verify, budget)
    arrays, metadata = safetensors_file.read(path)
    if own_format.is_ours(metadata):
        return own_format.read(path, metadata)
    return Contents(arrays, "safetensors", path.stat().st_size, metadata=metadata)


@contextlib.contextmanager
def refusals_naming(path: Path) -> Iterator[None]:
    """Turn whatever a bad file makes a reader raise into one `ValueError` that names the file."""
    try:
        yield
    except BadFile as error:
        raise ValueError(f"cannot load {path}: {error}.") from error.__cause__
    except _MALFORMED as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise ValueError(f"cannot load {path}: it is damaged ({cause}).") from error


def _read_torch(file: IO[bytes], head: bytes, verify: bool, budget: Budget) -> Contents:
    is_zip = head.startswith(zip_format.MAGIC)
    if not is_zip and not (head.startswith(pickle.PROTO) and legacy_format.MAGIC in head[:32]):
        raise _unknown(head)
    data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    if is_zip:
        archive = zip_format.Archive(file, data, budget)
        verified = verify and archive.verify()
        value, unknown = archive.load()
    else:
        verified = False
        value, unknown = legacy_format.load(data, budget)
    measure(value)
    kind = "torch zip" if is_zip else "torch legacy"
    return Contents(value, kind, len(data), frozenset(unknown), verified)


def _unknown(head: bytes) -> BadFile:
    if what := foreign_format(head):
        return BadFile(f"it is {what}")
    if len(head) < 24:
        return cut_off(f"it has only {len(head)} bytes")
    if head[0] == pickle.PROTO[0] and head[1] <= pickle.HIGHEST_PROTOCOL:
        return BadFile("it is a plain pickle, which torch.save did not write")
    if head[257:262] == b"ustar":
        return BadFile("it is a tar archive. Unpack it, or if torch wrote it, save it again there")
    return BadFile(f"it is neither a torch.save nor a safetensors file (it starts {head[:16]!r})")
