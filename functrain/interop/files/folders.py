"""Hugging Face's model folders: one file of weights, or an index and its shards."""

import itertools
import json
from pathlib import Path
from typing import Any

from functrain._core.leaves import refuse
from functrain._io.files import AnyPath, foreign_format
from functrain.interop.files import own_format
from functrain.interop.files.contents import Contents, Options
from functrain.interop.files.reading import read_file

INDEX_SUFFIX = ".index.json"
_WEIGHTS = (  # in the order of preference
    "model.safetensors",
    "pytorch_model.bin",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_MAX_INDEX_BYTES = 100_000_000


def weights_in(folder: AnyPath) -> AnyPath | None:
    for name in (own_format.FOLDER_INDEX, *_WEIGHTS):
        for path in (folder / name, folder / (name + INDEX_SUFFIX)):
            if path.is_file():
                return path
    return None


def no_weights_in(folder: AnyPath) -> FileNotFoundError:
    found = sorted(path.name for path in folder.iterdir())[:10]
    return FileNotFoundError(
        f"cannot load {folder}: the folder has no {_WEIGHTS[0]}, {_WEIGHTS[1]} or index of "
        f"shards. Name one of its files or folders: {found}"
    )


def read_shards(index: AnyPath, options: Options) -> Contents:
    places = weight_map(index)
    files = sorted(set(places.values()))
    missing = [file for file in files if not (index.parent / file).is_file()]
    refuse(f"cannot load {index}: shards are missing", missing)
    shards = {file: read_file(index.parent / file, options) for file in files}
    weights: dict[str, Any] = {}
    homes: dict[str, str] = {}
    problems = []
    for file, shard in shards.items():
        entries = shard.value
        if shard.format == own_format.FORMAT:
            entries = own_format.by_name(entries)
        if not isinstance(entries, dict):
            continue
        problems += [f"{name!r} is in {file} too" for name in entries if name in weights]
        weights.update(entries)
        homes.update(dict.fromkeys(entries, file))
    for name, file in places.items():
        if homes.get(name) != file:
            problems.append(f"{name!r} is not in {file}")
    refuse(f"cannot load {index}: its shards do not match it", problems)
    return _joined(weights, shards)


def _joined(weights: dict[str, Any], shards: dict[str, Contents]) -> Contents:
    metadata: dict[str, str] = {}
    for file, shard in shards.items():
        for key, text in shard.metadata.items():
            if metadata.setdefault(key, text) != text:
                metadata[f"{file}/{key}"] = text
    parts = list(shards.values())
    return Contents(
        weights,
        format=f"{parts[0].format}, {len(parts)} shards",
        size=sum(part.size for part in parts),
        placeholders=frozenset().union(*(part.placeholders for part in parts)),
        verified=all(part.verified for part in parts),
        metadata=metadata,
        notes=tuple(itertools.chain.from_iterable(part.notes for part in parts)),
    )


def weight_map(index: AnyPath) -> dict[str, str]:
    if index.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(f"cannot load {index}: it is over {_MAX_INDEX_BYTES:,} bytes long.")
    text = index.read_bytes()
    try:
        places = dict(json.loads(text)["weight_map"].items())
    except (ValueError, RecursionError) as error:
        what = foreign_format(text[:512]) or f"not JSON ({error})"
        raise ValueError(f"cannot load {index}: it is {what}.") from error
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot load {index}: it has no weight_map of names.") from error
    if not places:
        raise ValueError(f"cannot load {index}: its weight_map is empty.")
    for file in places.values():
        # Links are followed, since Hugging Face's cache is made of them.
        if not isinstance(file, str) or Path(file).name != file:
            raise ValueError(f"cannot load {index}: the shard {file!r} is not in its folder.")
    return places
