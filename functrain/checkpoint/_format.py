"""The file: what the metadata holds, and the checked way to and from the bytes."""

import json
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import quoted
from functrain._core.transfer import LARGE_BYTES, lies_in, staging_buffer, submit
from functrain._core.types import PyTree
from functrain._io import safetensors_file, streaming
from functrain._io.checksums import crc32
from functrain._io.files import AnyPath, atomic_write
from functrain._io.safetensors_file import Array, ArrayEntry, Header
from functrain.checkpoint._history import Retention, RunOrigin
from functrain.checkpoint._leaf import StoredLeaf, stored_as
from functrain.checkpoint._migrations import migrated
from functrain.checkpoint._structure import decode

VERSION = 2

AHEAD_BYTES = 16 << 20
"""How much may be on its way, both from the file and to the devices, beside one array."""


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
    origin: RunOrigin | None = None


def write(
    path: AnyPath,
    index: Index,
    arrays: Mapping[str, Any],
    *,
    replace: bool = True,
    last_check: Callable[[], object] = lambda: None,
) -> None:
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
        if index.origin:  # Apart from the index, so that releases which lack it read the file.
            metadata["functrain.origin"] = _encode_origin(index.origin)
        metadata["functrain.header_checksum"] = _header_crc(entries, metadata)
        return safetensors_file.encode_header(entries, metadata)

    size = sum(entry.stop - entry.start for entry in entries.values())
    writing = atomic_write(path, replace=replace, size=size, last_check=last_check)
    with writing as file, ThreadPoolExecutor(1) as pool:
        if not file.seekable():  # An upload starts with the header, so it takes two passes.
            sums.update({name: _hex(streaming.checksum(arrays[name])) for name in entries})
            file.write(header())
            for name in entries:
                for block in streaming.blocks(arrays[name]):
                    file.write(block)
            return
        file.seek(len(header()))  # Checksums have a fixed width, so the header can come last.
        for name in entries:
            crc = 0
            for block in streaming.blocks(arrays[name]):
                pending = submit(pool, crc32, block, crc)
                file.write(block)
                crc = pending.result()
            sums[name] = _hex(crc)
        file.seek(0)
        file.write(header())


def _encode_index(index: Index) -> str:
    """The index as JSON, without the fields of a leaf that have their default."""
    defaults = StoredLeaf._field_defaults
    leaves = {}
    for name, leaf in index.leaves.items():
        fields = leaf._asdict().items()
        leaves[name] = {field: value for field, value in fields if value != defaults.get(field)}
    return _json(
        {
            "structure": index.structure,
            "leaves": leaves,
            "metric": index.metric,
            "shards": index.shards,
        }
    )


def _decode_index(text: str) -> Index:
    fields = json.loads(text)
    leaves = {}
    for name, leaf in fields["leaves"].items():
        leaves[name] = StoredLeaf(**{**leaf, "shape": tuple(leaf.get("shape", ()))})
    return Index(**{**fields, "leaves": leaves})


def _encode_origin(origin: RunOrigin) -> str:
    return _json({**origin._asdict(), "settings": [each._asdict() for each in origin.settings]})


def _decode_origin(text: str) -> RunOrigin:
    fields = json.loads(text)
    settings = tuple(Retention(each["keep_last"], each["keep_best"]) for each in fields["settings"])
    return RunOrigin(fields["prefix"], fields["branch"], fields["lineage"], settings)


class Staging:
    """The buffers through which arrays pass from a file to their devices.

    Fresh memory costs more than reading into it, so a buffer is used again once it is free.
    """

    def __init__(self) -> None:
        self._lent: dict[str, Array] = {}
        self._copying: deque[tuple[Array, jax.Array]] = deque()
        self._free: list[Array] = []

    def buffer_for(self, name: str, size: int) -> Array:
        if size < LARGE_BYTES:
            return staging_buffer(size)
        while sum(buffer.size for buffer, _ in self._copying) > AHEAD_BYTES:
            buffer, copy = self._copying.popleft()
            copy.block_until_ready()
            if not lies_in(copy, buffer):
                self._free.append(buffer)
        self._free = [buffer for buffer in self._free if size <= buffer.size <= 2 * size]
        self._lent[name] = self._free.pop() if self._free else staging_buffer(size)
        return self._lent[name][:size]

    def became(self, name: str, leaf: object) -> None:
        """Say what was made of the buffer. One that stays a numpy array is never used again."""
        buffer = self._lent.pop(name, None)
        if buffer is None or not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            return
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            self._copying.append((buffer, leaf))


class Reader:
    """An open checkpoint whose header has passed its checksum."""

    def __init__(self, file: BinaryIO, path: AnyPath) -> None:
        self._file, self._path = file, path
        self._file_lock = threading.Lock()
        self._header = safetensors_file.read_header(file, path)
        metadata = _checked_metadata(self._header, path)
        try:
            self.index = _decode_index(metadata["functrain.index"])
            self._version = int(metadata["functrain.version"])
            if "functrain.origin" in metadata:
                origin = _decode_origin(metadata["functrain.origin"])
                self.index = self.index._replace(origin=origin)
            sums = json.loads(metadata["functrain.checksums"])
            self._sums = {name: sums[name] for name in self._header.entries}
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is damaged: its index is not valid ({error!r})") from None

    def tree_of(self, leaves: Mapping[str, Any]) -> PyTree:
        """The saved tree with these leaves, in the structure that today's states have."""
        return decode(migrated(self.index.structure, self._version), leaves)

    def was_saved_from(self, index: Index, arrays: Mapping[str, Any]) -> bool:
        """Whether the file has these leaves and these arrays' checksums. Shards cannot tell."""
        if self.index.shards or self.index.leaves != index.leaves:
            return False
        for name, array in arrays.items():
            if _hex(streaming.checksum(array)) != self._sums.get(name):
                return False
        return True

    def arrays(self, names: Collection[str], staging: Staging) -> Iterator[tuple[str, Array]]:
        """Those of `names` that the file holds, checked, while other threads read the next ones."""
        sizes = {n: e.stop - e.start for n, e in self._header.entries.items() if n in names}
        ahead: deque[tuple[str, Future[Array]]] = deque()
        with ThreadPoolExecutor(2) as pool:
            # The largest come first, so that the buffers are small when the state is nearly whole.
            # The small ones come as they lie, so that one request to a store brings many.
            for name in sorted(sizes, key=lambda name: -max(sizes[name], LARGE_BYTES - 1)):
                buffer = staging.buffer_for(name, sizes[name])
                if sizes[name] < LARGE_BYTES:
                    yield name, self._array(name, buffer)
                    continue
                ahead.append((name, submit(pool, self._array, name, buffer)))
                while len(ahead) > 1 and sum(sizes[n] for n, _ in ahead) > AHEAD_BYTES:
                    oldest, pending = ahead.popleft()
                    yield oldest, pending.result()
            while ahead:
                oldest, pending = ahead.popleft()
                yield oldest, pending.result()

    def verify(self) -> None:
        """Check every array. None needs to fit in memory."""
        buffer = np.empty(streaming.BLOCK_BYTES, np.uint8)
        for name, entry in self._header.entries.items():
            crc = 0
            for start in range(entry.start, entry.stop, buffer.size):
                data = buffer[: entry.stop - start]
                self._read_into(data, start)
                crc = crc32(data.data, crc)
            self._check(name, crc)

    def mapped_arrays(self) -> dict[str, Array]:
        """All arrays, unchecked."""
        return safetensors_file.mapped_arrays(self._file, self._path, self._header, writable=True)

    def _array(self, name: str, data: Array) -> Array:
        entry = self._header.entries[name]
        self._read_into(data, entry.start)
        self._check(name, crc32(data.data))
        return data.view(entry.dtype).reshape(entry.shape)

    def _read_into(self, data: Array, start: int) -> None:
        with self._file_lock:
            self._file.seek(len(self._header.raw) + start)
            if self._file.readinto(data.data) != data.size:  # type: ignore[attr-defined]
                raise ValueError(f"{self._path} is cut off: it shrank while it was read")

    def _check(self, name: str, crc: int) -> None:
        if _hex(crc) != self._sums[name]:
            raise ValueError(f"{self._path} is damaged: {quoted(name)} fails its checksum")


def _checked_metadata(header: Header, path: AnyPath) -> dict[str, str]:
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
    return _hex(crc32(data))


def _hex(crc: int) -> str:
    return f"{crc:08x}"


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
