"""One file, whatever its format. The format is told from the content, never from the name."""

import mmap
import pickle
import struct
import zlib
from pathlib import Path
from typing import IO, Any, NamedTuple

from functrain._core import safetensors_file
from functrain._core.files import foreign_format
from functrain.interop._files import legacy_format, zip_format
from functrain.interop._files.limits import BadFile, Budget, check_structure, cut_off

_HEAD = 512
# What pickle, zipfile, numpy and our stand-ins raise when they are given the wrong thing.
_MALFORMED = (
    *(pickle.UnpicklingError, struct.error, zlib.error, EOFError, NotImplementedError),
    *(ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError),
)


class Contents(NamedTuple):
    value: Any
    format: str
    placeholders: frozenset[str] = frozenset()
    verified: bool = False  # whether the file has checksums, and they were checked


def read_file(path: Path, *, verify: bool, max_memory: int | None) -> Contents:
    with path.open("rb") as file:
        head = file.read(_HEAD)
        if head[8:9] != b"{" or head.startswith(zip_format.MAGIC):
            try:
                return _read_torch(file, head, verify, max_memory)
            except BadFile as error:
                raise ValueError(f"cannot load {path}: {error}.") from error.__cause__
            except _MALFORMED as error:
                cause = f"{type(error).__name__}: {str(error)[:200]}"
                raise ValueError(f"cannot load {path}: it is damaged ({cause}).") from error
    return Contents(safetensors_file.read(path)[0], "safetensors")


def _read_torch(file: IO[bytes], head: bytes, verify: bool, max_memory: int | None) -> Contents:
    is_zip = head.startswith(zip_format.MAGIC)
    if not is_zip and not (head.startswith(pickle.PROTO) and legacy_format.MAGIC in head[:32]):
        raise _unknown(head)
    data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    budget = Budget(Budget.default_cap(len(data)) if max_memory is None else max_memory)
    if is_zip:
        archive = zip_format.Archive(file, data, budget)
        verified = verify and archive.verify()
        value, unknown = archive.load()
    else:
        verified = False
        value, unknown = legacy_format.load(data, budget)
    check_structure(value)
    return Contents(value, "torch zip" if is_zip else "torch legacy", frozenset(unknown), verified)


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
