"""Version 1 of the file: what the metadata holds, and the checksums around the bytes."""

import json
import os
import zlib
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypedDict

import numpy as np

from functrain._storage import safetensors_file
from functrain._storage.files import atomic_write
from functrain._storage.safetensors_file import Array, ArrayEntry, Header
from functrain._trees.leaves import quoted
from functrain.checkpoint._leaf import StoredLeaf, stored_as, to_host
from functrain.checkpoint._threads import submit

VERSION = 1

_FLUSH_BYTES = 8 << 20
_READ_AHEAD_BYTES = 16 << 20


class NewerVersionError(ValueError):
    """The file may well be whole, but this release cannot tell."""


class Shards(TypedDict):
    """What orbax holds, for state that spans hosts."""

    folder: str
    names: list[str]
    files: dict[str, int]  # The CRC-32 of each file.


class Index(NamedTuple):
    """All that a checkpoint holds but its arrays."""

    structure: Any
    leaves: dict[str, StoredLeaf]
    metric: float | None = None
    shards: Shards | None = None


def write(path: Path, index: Index, arrays: Mapping[str, Any]) -> None:
    """Arrays come to the host one at a time, and are checksummed while they are written."""
    entries = safetensors_file.lay_out({name: stored_as(a) for name, a in arrays.items()})
    text = _encode_index(index)
    sums = dict.fromkeys(entries, _crc(b""))

    def header() -> bytes:
        metadata = {
            "functrain.version": str(VERSION),
            "functrain.index": text,
            "functrain.checksums": _json(sums),
        }
        metadata["functrain.header_checksum"] = _header_crc(entries, metadata)
        return safetensors_file.encode_header(entries, metadata)

    with atomic_write(path) as file, ThreadPoolExecutor(1) as pool:
        file.seek(len(header()))  # Checksums have a fixed width, so the header can come last.
        flushed = 0
        for name in entries:
            data = safetensors_file.as_bytes(to_host(arrays[name])).data
            pending = submit(pool, _crc, data)
            for start in range(0, len(data), _FLUSH_BYTES):
                file.write(data[start : start + _FLUSH_BYTES])
                flushed = _start_flush(file, flushed)
            sums[name] = pending.result()
        file.seek(0)
        file.write(header())


def _encode_index(index: Index) -> str:
    """The index as JSON, without the fields of a leaf that have their default."""
    defaults = StoredLeaf._field_defaults
    leaves = {}
    for name, leaf in index.leaves.items():
        fields = leaf._asdict().items()
        leaves[name] = {field: value for field, value in fields if value != defaults.get(field)}
    return _json({**index._asdict(), "leaves": leaves})


def _decode_index(text: str) -> Index:
    fields = json.loads(text)
    leaves = {}
    for name, leaf in fields["leaves"].items():
        leaves[name] = StoredLeaf(**{**leaf, "shape": tuple(leaf.get("shape", ()))})
    return Index(**{**fields, "leaves": leaves})


def _start_flush(file: BinaryIO, flushed: int) -> int:
    """Set the disk to work on what is written so far, so that fsync has little left to do."""
    end = file.tell()
    if end - flushed < _FLUSH_BYTES or not hasattr(os, "posix_fadvise"):
        return flushed
    os.posix_fadvise(file.fileno(), flushed, end - flushed, os.POSIX_FADV_DONTNEED)
    return end


class Reader:
    """An open checkpoint whose header has passed its checksum."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        self._file, self._path = file, path
        self._header = safetensors_file.read_header(file, path)
        metadata = _checked_metadata(self._header, path)
        try:
            self.index = _decode_index(metadata["functrain.index"])
            sums = json.loads(metadata["functrain.checksums"])
            self._sums = {name: sums[name] for name in self._header.entries}
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: its index is not valid ({error!r})") from None

    def was_saved_from(self, index: Index, arrays: Mapping[str, Any]) -> bool:
        """Whether the file has these leaves and these arrays' checksums. Shards cannot tell."""
        if self.index.shards or self.index.leaves != index.leaves:
            return False
        for name, array in arrays.items():
            if _crc(safetensors_file.as_bytes(to_host(array)).data) != self._sums.get(name):
                return False
        return True

    def arrays(self, names: Collection[str]) -> Iterator[tuple[str, Array]]:
        """Those of `names` that the file holds, checked, each in memory of its own."""
        ahead: deque[tuple[str, Array, Future[str]]] = deque()
        bytes_ahead = 0
        with ThreadPoolExecutor(2) as pool:
            for name, entry in self._header.entries.items():
                if name in names:
                    data = self._read(entry)
                    ahead.append((name, data, submit(pool, _crc, data.data)))
                    bytes_ahead += data.size
                while ahead and (ahead[0][2].done() or bytes_ahead > _READ_AHEAD_BYTES):
                    bytes_ahead -= ahead[0][1].size
                    yield self._checked(*ahead.popleft())
            while ahead:
                yield self._checked(*ahead.popleft())

    def _read(self, entry: ArrayEntry) -> Array:
        size = entry.stop - entry.start
        # JAX on CPU adopts a well-aligned buffer, and can then not donate it. This one is not.
        spare = np.empty(size + 16, np.uint8)
        data = spare[(8 - spare.ctypes.data) % 16 :][:size]
        self._file.seek(len(self._header.raw) + entry.start)
        if self._file.readinto(data.data) != size:  # type: ignore[attr-defined]
            raise ValueError(f"{self._path} is cut off: it shrank while it was read")
        return data

    def _checked(self, name: str, data: Array, crc: Future[str]) -> tuple[str, Array]:
        if crc.result() != self._sums[name]:
            raise ValueError(f"{self._path} is damaged: {quoted(name)} fails its checksum")
        entry = self._header.entries[name]
        return name, data.view(entry.dtype).reshape(entry.shape)


def _checked_metadata(header: Header, path: Path) -> dict[str, str]:
    metadata = dict(header.metadata)
    if not any(key.startswith("functrain.") for key in metadata):
        raise ValueError(
            f"{path} is a safetensors file but not a functrain checkpoint. Use interop.load."
        )
    version = metadata.get("functrain.version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise NewerVersionError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade functrain."
        )
    if metadata.pop("functrain.header_checksum", None) != _header_crc(header.entries, metadata):
        raise ValueError(f"{path} is damaged: its header fails its checksum")
    return metadata


def _header_crc(entries: Mapping[str, ArrayEntry], metadata: Mapping[str, str]) -> str:
    """Over the header's meaning, not its bytes, so that another tool may repack the file."""
    arrays = {name: [safetensors_file.CODES[e.dtype], e.shape] for name, e in entries.items()}
    ours = {key: value for key, value in metadata.items() if key.startswith("functrain.")}
    return _crc(json.dumps([arrays, ours], separators=(",", ":"), sort_keys=True).encode())


def _crc(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
