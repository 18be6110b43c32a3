"""A folder of `torch.distributed.checkpoint`, as several ranks wrote it.

`.metadata` is a plain pickle. It lists each entry of the flattened state, the chunks into which
a tensor is cut, and the bytes of a `.distcp` file where each chunk or plain value lies. Those
bytes are a whole `torch.save` file.
"""

import errno
import itertools
import math
import os
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from functrain._core.leaves import refuse
from functrain._core.progress import Progress
from functrain._core.transfer import map_file
from functrain._io.files import AnyPath, mapped, read_range
from functrain._io.streaming import Deferred, blocks
from functrain.interop.files import limits, reading
from functrain.interop.files.contents import Contents, Options
from functrain.interop.files.limits import BadFile, Budget
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.files.tensors import Array, checked_sizes, is_size
from functrain.interop.files.unpickler import Cursor, Unpickler

METADATA = ".metadata"
SHARD_SUFFIX = ".distcp"
_BYTES_PER_LIST_PLACE = 1024  # with the time that it takes whoever walks the list

_Sizes = tuple[int, ...]

_ALIGNMENT = 64


@dataclass(frozen=True)
class _Chunk:
    offsets: _Sizes
    sizes: _Sizes

    @property
    def region(self) -> tuple[slice, ...]:
        pairs = zip(self.offsets, self.sizes, strict=True)
        return tuple(slice(offset, offset + size) for offset, size in pairs)


@dataclass(frozen=True)
class _Piece:
    """Where one chunk of the tensor `name` lies, or without a chunk, the plain value `name`."""

    name: str
    chunk: _Chunk | None
    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class _ShardPlan:
    paths: dict[str, tuple[str | int, ...]]  # each entry's place in the nest, in the saved order
    tensors: dict[str, tuple[_Sizes, np.dtype[Any]]]
    pieces: list[_Piece]


def is_checkpoint(folder: AnyPath) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob(f"*{SHARD_SUFFIX}"))


def read(folder: AnyPath, options: Options) -> Contents:
    files = [folder / METADATA, *folder.glob(f"*{SHARD_SUFFIX}")]
    size = sum(file.stat().st_size for file in files if file.is_file())
    budget = Budget(limits.memory_cap(size, options.max_memory))
    with reading.refusals_naming(folder):
        plan = _read_plan(folder, budget)
    by_file = defaultdict(list)
    for piece in plan.pieces:
        by_file[piece.file].append(piece)
    _check_files(folder, by_file)

    values: dict[str, Any] = {}
    placeholders: set[str] = set()
    notes: list[str] = []
    verified = options.verify
    for file, pieces in by_file.items():  # one at a time, as there may be thousands
        with reading.refusals_naming(folder / file):
            # A plain value may hold tensors of its own, which stay in the file.
            data = mapped(folder / file, writable=not options.passing_through)
            for piece in pieces:
                part = _read_piece(data[piece.start : piece.stop], piece, plan, options, budget)
                if piece.chunk is None:
                    values[piece.name] = part.value
                placeholders |= part.placeholders
                notes += part.notes
                verified = verified and part.verified
    values |= _tensors(folder, plan, options, budget.cap)
    with reading.refusals_naming(folder):
        nested = _nested(values, plan.paths, budget)
        limits.measure(nested)
    kind = f"torch distributed, {len(by_file)} files"
    return Contents(nested, kind, size, frozenset(placeholders), verified, notes=tuple(notes))


def _read_piece(
    data: memoryview, piece: _Piece, plan: _ShardPlan, options: Options, budget: Budget
) -> Contents:
    try:
        part = reading.read_torch(data, options, budget)
    except BadFile as error:
        raise BadFile(f"its part of {piece.name!r} cannot be read: {error}") from None
    if piece.chunk is None:
        return part
    sizes, dtype = piece.chunk.sizes, plan.tensors[piece.name][1]
    found = (part.value.shape, part.value.dtype) if isinstance(part.value, np.ndarray) else None
    if found != (sizes, dtype):
        raise BadFile(
            f"its part of {piece.name!r} is not the {dtype}{list(sizes)} that "
            f"{METADATA} lists. The files may come from different saves"
        )
    return part


def _tensors(
    folder: AnyPath, plan: _ShardPlan, options: Options, cap: int
) -> Mapping[str, Array | Deferred]:
    """Each tensor, joined from its chunks now or when it is used."""
    by_name = defaultdict(list)
    for piece in plan.pieces:
        by_name[piece.name].append(piece)
    again = replace(options, verify=False)

    def joined(name: str) -> Array:
        tensor = np.empty(*plan.tensors[name])
        for piece in by_name[name]:
            assert piece.chunk is not None
            with reading.refusals_naming(folder / piece.file):
                data = read_range(folder / piece.file, piece.start, piece.stop)
                tensor[piece.chunk.region] = _read_piece(
                    data, piece, plan, again, Budget(cap)
                ).value
        return tensor

    tensors = {n: Deferred(*spec, partial(joined, n)) for n, spec in plan.tensors.items()}
    if not options.passing_through:
        return _real_arrays(tensors)
    numbers = {name: np.asarray(tensor) for name, tensor in tensors.items() if tensor.size <= 1}
    return {**tensors, **numbers}


def _read_plan(folder: AnyPath, budget: Budget) -> _ShardPlan:
    metadata = _read_metadata(folder, budget)
    locations = {}
    for index, location in metadata["storage_data"].items():
        locations[index["fqn"], index.state.get("offset")] = location.state

    entries = metadata["state_dict_metadata"]
    tensors, pieces = {}, []
    for name, entry in entries.items():
        if entry.name.endswith(".BytesStorageMetadata"):
            pieces.append(_piece(name, None, locations.get((name, None))))
            continue
        shape, dtype = checked_sizes(entry["size"], "shape"), _dtype(name, entry["properties"])
        budget.charge(math.prod(shape) * dtype.itemsize, f"joining the tensor {name!r}")
        tensors[name] = (shape, dtype)
        for chunk in _chunks(name, shape, entry["chunks"], budget):
            pieces.append(_piece(name, chunk, locations.get((name, chunk.offsets))))

    # Only a state that was flattened for saving has paths.
    saved_paths = metadata.get("planner_data") or {}
    paths = {name: tuple(path) for name, path in saved_paths.items() if name in entries}
    paths |= {name: (name,) for name in entries if name not in paths}
    return _ShardPlan(paths, tensors, pieces)


def _read_metadata(folder: AnyPath, budget: Budget) -> dict[str, Any]:
    if not (folder / METADATA).is_file():
        if any(folder.glob(f"__*{METADATA}")):
            raise BadFile(
                "each rank saved its own part with use_collectives=False, and no file says how "
                "they fit together. Load it with torch, and save it without that option"
            )
        raise BadFile(
            f"it has {SHARD_SUFFIX} files but no {METADATA}. The save did not finish, or a copy "
            "left out that hidden file"
        )
    try:
        data = mapped(folder / METADATA, writable=False)
        root = Unpickler(Cursor(data, budget), _no_storage).load()
    except reading.MALFORMED as error:
        raise BadFile(f"its {METADATA} cannot be read: {error}") from None
    if not isinstance(root, Placeholder) or not root.name.endswith(".Metadata"):
        raise BadFile(f"its {METADATA} is not that of torch.distributed.checkpoint")
    return dict(root.state)


def _no_storage(_wanted: object) -> Array:
    raise BadFile("it refers to a tensor")


def _dtype(name: str, properties: Placeholder) -> np.dtype[Any]:
    state = properties.state
    dtype = state["dtype"] if isinstance(state, dict) else state[0]
    if not isinstance(dtype, np.dtype) or dtype.hasobject:
        raise BadFile(f"{name!r} is a tensor of {dtype.name}, which numpy cannot represent")
    return dtype


def _chunks(name: str, shape: _Sizes, listed: list[Placeholder], budget: Budget) -> list[_Chunk]:
    """The chunks that hold anything, once they are known to hold each element exactly once."""
    chunks = []
    for entry in listed:
        sizes = checked_sizes(entry["sizes"], "shape")
        if 0 not in sizes:  # a rank may have none of a short tensor
            chunks.append(_Chunk(checked_sizes(entry["offsets"], "offset"), sizes))
    held = sum(math.prod(chunk.sizes) for chunk in chunks)
    if held != math.prod(shape):
        raise BadFile(f"the shards of {name!r} hold {held:,} of its {math.prod(shape):,} values")
    if chunks and not _fill_exactly(shape, chunks, budget):
        raise BadFile(f"the shards of {name!r} overlap or leave its shape {list(shape)}")
    return chunks


def _fill_exactly(shape: _Sizes, chunks: list[_Chunk], budget: Budget) -> bool:
    """Cut the tensor at every chunk's edges, and see that each cell has one chunk."""
    cuts = [{0, size} for size in shape]
    for chunk in chunks:
        for axis_cuts, span in zip(cuts, chunk.region, strict=True):
            axis_cuts.update((span.start, span.stop))
    if tuple(map(max, cuts)) != shape:
        return False
    numbers = [{cut: i for i, cut in enumerate(sorted(axis_cuts))} for axis_cuts in cuts]
    grid = [len(axis_cuts) - 1 for axis_cuts in cuts]
    budget.charge(math.prod(grid), "checking its shards")
    taken = np.zeros(grid, bool)
    for chunk in chunks:
        spans = zip(numbers, chunk.region, strict=True)
        cells = tuple(slice(number[span.start], number[span.stop]) for number, span in spans)
        if taken[cells].any():
            return False
        taken[cells] = True
    return True


def _piece(name: str, chunk: _Chunk | None, location: dict[str, Any] | None) -> _Piece:
    if location is None:
        raise BadFile(f"its {METADATA} does not say where a part of {name!r} lies")
    if location.get("transform_descriptors"):
        raise BadFile(
            f"it was written through the extensions {location['transform_descriptors']}. "
            "Load it with torch, and save it without them"
        )
    file, start, length = location["relative_path"], location["offset"], location["length"]
    if not (is_size(start) and is_size(length)):
        raise BadFile(f"its {METADATA} gives a part of {name!r} no valid place")
    if Path(file).name != file:
        raise BadFile(f"the shard {file!r} is not in its folder")
    return _Piece(name, chunk, file, start, start + length)


def _check_files(folder: AnyPath, by_file: dict[str, list[_Piece]]) -> None:
    problems = []
    for file, pieces in sorted(by_file.items()):
        if not (folder / file).is_file():
            problems.append(f"{file} is missing")
            continue
        size = (folder / file).stat().st_size
        last_byte = max(piece.stop for piece in pieces)
        needed = max(last_byte, sum(piece.stop - piece.start for piece in pieces))
        if size < needed:
            problems.append(f"{file} is cut off: it has {size:,} of {needed:,} bytes")
    refuse(f"cannot load {folder}: it needs the whole files of every rank", problems)


def _nested(
    values: dict[str, Any], paths: dict[str, tuple[str | int, ...]], budget: Budget
) -> dict[str, Any]:
    """In a path, a string is a key of a dict and an integer a place in a list."""
    root: dict[str, Any] = {}
    for name, path in paths.items():
        if len(path) > limits.MAX_DEPTH:
            raise limits.too_deep()
        parent: Any = root
        for key, next_key in itertools.pairwise(path):
            _make_room(parent, key, budget)
            if parent[key] is None:
                parent[key] = [] if isinstance(next_key, int) else {}
            parent = parent[key]
        _make_room(parent, path[-1], budget)
        parent[path[-1]] = values[name]
    return root


def _make_room(parent: Any, key: Any, budget: Budget) -> None:
    if isinstance(parent, dict):
        parent.setdefault(key, None)
    elif not isinstance(parent, list):
        raise BadFile(f"its {METADATA} gives one place to two entries")
    elif key >= len(parent):
        added = key + 1 - len(parent)
        budget.charge(added * _BYTES_PER_LIST_PLACE, "its lists")
        parent.extend([None] * added)


def _real_arrays(arrays: Mapping[str, Deferred]) -> dict[str, Array]:
    """Writable arrays. If they would take over half of the memory, a temporary file holds them."""
    total, memory = sum(array.nbytes for array in arrays.values()), memory_size()
    if memory is None or total <= memory // 2:
        return {name: np.asarray(array) for name, array in arrays.items()}
    try:
        return _in_temporary_file(arrays, total)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(
            error.errno,
            f"the joined tensors take {total:,} bytes, too many for memory and for the disk of "
            f"{tempfile.gettempdir()}. Set TMPDIR to a folder with more room.",
        ) from error


def memory_size() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _in_temporary_file(arrays: Mapping[str, Deferred], total: int) -> dict[str, Array]:
    """The file has no name, and is gone with the last of the arrays."""
    starts = {}
    with Progress("joining shards", total) as progress, tempfile.TemporaryFile() as file:
        for name, array in arrays.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))
            starts[name] = file.tell()
            for block in blocks(array):
                progress.advance(file.write(block))
        file.flush()
        data = np.frombuffer(map_file(file, writable=True), np.uint8)
    return {
        name: np.ndarray(array.shape, array.dtype, data, starts[name])
        for name, array in arrays.items()
    }
