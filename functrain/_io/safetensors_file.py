"""The safetensors format: an 8-byte length, a JSON header, then the arrays' bytes.

The library is not used here. Its numpy reader copies every array and lacks float8, and its
writer needs all arrays on the host at once and cannot checksum them on the way.
"""

import json
import math
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from functrain._core.progress import Progress
from functrain._io.files import AnyPath, StrPath, any_path, atomic_write, foreign_format, map_opened
from functrain._io.streaming import AnyArray, blocks

Array = np.ndarray[Any, Any]

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_ARRAYS = 1_000_000
MAX_AXES = 32
METADATA = "__metadata__"

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "C64": np.dtype(np.complex64),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(jnp.float8_e8m0fnu),
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class ArrayEntry(NamedTuple):
    """One array. `start` and `stop` count bytes from the end of the header."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    stop: int


class Header(NamedTuple):
    entries: dict[str, ArrayEntry]
    metadata: dict[str, str]
    raw: bytes  # Everything before the first array.


def read(path: StrPath, *, writable: bool = True) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays, memory-mapped so that writing to them leaves the file alone, and the metadata."""
    path = any_path(path)
    with path.open("rb") as file:
        header = read_header(file, path)
        return mapped_arrays(file, path, header, writable=writable), header.metadata


def mapped_arrays(
    file: BinaryIO, path: AnyPath, header: Header, *, writable: bool
) -> dict[str, Array]:
    data = np.frombuffer(map_opened(file, path, writable=writable), np.uint8)
    data = data[len(header.raw) :]
    return {
        name: data[entry.start : entry.stop].view(entry.dtype).reshape(entry.shape)
        for name, entry in header.entries.items()
    }


def write(
    path: StrPath,
    arrays: Mapping[str, AnyArray],
    metadata: Mapping[str, str] | None = None,
    *,
    activity: str | None = None,
) -> None:
    """Arrays come to the host one at a time. With an `activity`, a long write shows progress."""
    entries = lay_out({name: (array.dtype, array.shape) for name, array in arrays.items()})
    header = encode_header(entries, metadata or {})
    total = sum(array.nbytes for array in arrays.values())
    with Progress(activity, total) as progress, atomic_write(path, size=total) as file:
        file.write(header)
        for name in entries:
            for block in blocks(arrays[name]):
                progress.advance(file.write(block))


def as_bytes(array: Array) -> Array:
    """The array's bytes in row-major order: a view if it already lies that way."""
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8)


def lay_out(specs: Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]) -> dict[str, ArrayEntry]:
    """Entries in the order of the file. Wide dtypes go first, which aligns every array."""
    if METADATA in specs:
        raise ValueError(f"safetensors reserves the name {METADATA!r}")
    if len(specs) > MAX_ARRAYS:
        raise ValueError(f"{len(specs):,} arrays are over the limit of {MAX_ARRAYS:,}")
    entries, start = {}, 0
    for name, (dtype, shape) in sorted(specs.items(), key=lambda item: -item[1][0].itemsize):
        dtype = dtype.newbyteorder("=")
        if dtype not in CODES:
            raise TypeError(f"{name!r} has the dtype {dtype}, which safetensors lacks")
        if len(shape) > MAX_AXES:
            raise ValueError(f"{name!r} has {len(shape)} axes, over the limit of {MAX_AXES}")
        entries[name] = ArrayEntry(dtype, shape, start, start + dtype.itemsize * math.prod(shape))
        start = entries[name].stop
    return entries


def encode_header(entries: Mapping[str, ArrayEntry], metadata: Mapping[str, str]) -> bytes:
    fields: dict[str, Any] = {METADATA: dict(metadata)} if metadata else {}
    for name, (dtype, shape, start, stop) in entries.items():
        fields[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": (start, stop)}
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise ValueError(f"the header needs {len(text):,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    return len(text).to_bytes(8, "little") + text


def read_header(file: BinaryIO, path: StrPath) -> Header:
    """The header, once it is known to account for every byte of the file exactly once."""
    try:
        return _read_header(file)
    except ValueError as error:
        raise ValueError(f"{path} is {error}") from None


def _read_header(file: BinaryIO) -> Header:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(256)
    length = int.from_bytes(head[:8], "little")
    if length > MAX_HEADER_BYTES or head[8:9] != b"{":
        what = foreign_format(head)
        if what:
            raise ValueError(what)
        if size <= 8:
            raise ValueError(f"cut off: it has only {size} bytes")
        if head[8:9] == b"{":
            raise ValueError(f"damaged: its header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        raise ValueError("not a safetensors file")
    if 8 + length > size:
        raise ValueError(f"cut off: it has {size:,} bytes, and its header needs {8 + length:,}")
    file.seek(0)
    raw = file.read(8 + length)
    try:
        entries, metadata = _parse(raw[8:])
        expected = len(raw) + _covered(entries)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"damaged: its header is not valid ({error})") from None
    if size != expected:
        fault = "cut off" if size < expected else "damaged"
        raise ValueError(f"{fault}: it has {size:,} bytes, and its header describes {expected:,}")
    return Header(entries, metadata, raw)


def _parse(text: bytes) -> tuple[dict[str, ArrayEntry], dict[str, str]]:
    fields = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    metadata = fields.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
        raise ValueError("the metadata must map strings to strings")
    if len(fields) > MAX_ARRAYS:
        raise ValueError(f"{len(fields):,} arrays are over the limit of {MAX_ARRAYS:,}")
    return {name: _entry(name, field) for name, field in fields.items()}, metadata


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError("a name is given twice")
    return fields


def _entry(name: str, field: Any) -> ArrayEntry:
    incomplete = ValueError(f"{name!r} needs a dtype, a shape and two offsets")
    match field:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, stop]}:
            if not all(type(number) is int and number >= 0 for number in (*shape, start, stop)):
                raise incomplete
        case _:
            raise incomplete
    if code not in DTYPES:
        raise ValueError(f"{name!r} has the unknown dtype {code!r}")
    if len(shape) > MAX_AXES:
        raise ValueError(f"{name!r} has {len(shape)} axes, over the limit of {MAX_AXES}")
    # numpy refuses such a shape even where one axis is 0.
    if math.prod(filter(None, shape)) * DTYPES[code].itemsize >= 2**63:
        raise ValueError(f"{name!r} has a shape that no array can have")
    if stop - start != math.prod(shape) * DTYPES[code].itemsize:
        raise ValueError(f"{name!r} has {stop - start} bytes for {code} of shape {shape}")
    return ArrayEntry(DTYPES[code], tuple(shape), start, stop)


def _covered(entries: Mapping[str, ArrayEntry]) -> int:
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != end:
            raise ValueError(f"{name!r} starts at byte {entry.start}, not at {end}")
        end = entry.stop
    return end
