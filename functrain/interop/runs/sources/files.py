"""A run's files as one tree, and the way back: one file, several, or a folder."""

import json
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from functrain._core.extras import require
from functrain._core.progress import Progress
from functrain._io import safetensors_file
from functrain._io.files import AnyPath, StrPath, any_path, copy_file
from functrain._io.streaming import Deferred
from functrain.checkpoint import write_json
from functrain.interop._tensors import to_torch
from functrain.interop.files import distributed, folders, loading, own_format, saving
from functrain.interop.files.contents import Contents
from functrain.interop.runs import destination
from functrain.interop.runs.torch_run import TorchRun, find_entries

NO_ORDER = "the file's weights are in no telling order"


def read_one(path: AnyPath) -> TorchRun:
    tree = _contents(path).value
    run = _run_of(str(path), "a script's checkpoint", tree)
    run.files = path
    run.write = lambda place: destination.write_marked(place, tree, None, destination.new_mark())
    return run


def read_several(given: Mapping[str, StrPath]) -> TorchRun:
    """A script that saves each part in a file of its own."""
    paths = {name: any_path(path) for name, path in given.items()}
    contents = {name: _contents(path) for name, path in paths.items()}
    title = ", ".join(map(str, paths.values()))
    marks = {destination.mark_of(path) for path in paths.values() if path.is_file()}
    if len(marks - {None}) > 1:
        raise ValueError(f"{title} come from different exports, so they are not one run")
    run = _run_of(title, "a script's files", {name: one.value for name, one in contents.items()})
    for entry in run.all("weights"):
        if not contents[entry.path[0]].format.startswith("torch "):
            run.parameters = NO_ORDER

    def write(places: Mapping[str, Path]) -> None:
        mark = destination.new_mark()
        for name, place in places.items():
            if paths[name].is_dir():
                _write_distributed(run.tree[name], place)
            else:
                destination.write_marked(place, run.tree[name], _metadata(contents[name]), mark)

    run.files, run.write = paths, write
    return run


def read_distributed(folder: AnyPath) -> TorchRun:
    """It is read without torch, and written through it."""
    tree = _contents(folder).value
    run = _run_of(str(folder), "a torch.distributed.checkpoint folder", tree)
    shards = [file.name for file in folder.glob(f"*{distributed.SHARD_SUFFIX}")]

    def write(place: Path) -> None:
        _copy_others(folder, place, {distributed.METADATA, *shards})
        _write_distributed(tree, place)

    run.files, run.write, run.parameters = folder, write, NO_ORDER
    return run


def read_folder(folder: AnyPath, description: str, members: list[AnyPath]) -> TorchRun:
    """Its tree has an entry for each of the `members`. The other files go along as they are."""
    tree, metadata = {}, {}
    for member in members:
        name = member.relative_to(folder).as_posix()
        if member.suffix == ".json":
            tree[name] = read_json(member)
        else:
            contents = _contents(member)
            tree[name], metadata[name] = contents.value, _metadata(contents)
    run = _run_of(str(folder), description, tree)
    if any(one is not None for one in metadata.values()) or any(one.is_dir() for one in members):
        run.parameters = NO_ORDER
    read_names = set(tree)

    def write(place: Path) -> None:
        _copy_others(folder, place, read_names)
        for name, value in tree.items():
            if (folder / name).is_dir():
                _write_distributed(value, place / name)
            elif name.endswith(".json"):
                write_json(place / name, value)
            elif name.endswith(saving.SAFETENSORS_SUFFIX):
                own = metadata.get(name) or saving.TORCH_METADATA
                safetensors_file.write(place / name, value, own, activity=f"writing {name}")
            else:
                saving.save_like_original(place / name, value)

    run.files, run.write = folder, write
    return run


def weight_files(folder: AnyPath) -> list[AnyPath]:
    """The file of a Hugging Face model's weights, or its index and its shards."""
    weights = folders.weights_in(folder)
    if weights is None:
        return []
    if not weights.name.endswith(folders.INDEX_SUFFIX):
        return [weights]
    return [weights, *(folder / name for name in sorted(set(folders.weight_map(weights).values())))]


def read_json(path: AnyPath) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, and has a {type(value).__name__}")
    return value


def _contents(path: AnyPath) -> Contents:
    contents = loading.read(path, passing_through=True)
    if contents.format == own_format.FORMAT:
        raise ValueError(f"{path} is functrain's own checkpoint. Use checkpoint.load.")
    if contents.notes:
        warnings.warn(f"{path}: {'; '.join(contents.notes[:5])}", stacklevel=5)
    return contents


def _metadata(contents: Contents) -> Mapping[str, str] | None:
    return contents.metadata if contents.format == "safetensors" else None


def _run_of(title: str, description: str, tree: Any) -> TorchRun:
    run = TorchRun(title, description, tree, list(find_entries(tree)))
    for entry in run.entries:
        if entry.place.endswith(folders.INDEX_SUFFIX):
            entry.kind = "known"
    for optimizer in run.all("optimizer"):
        # A distributed checkpoint stores keys as text, also the numbers of a plain state_dict.
        saved = optimizer.value
        keys = {str(key): key for group in saved["param_groups"] for key in group["params"]}
        if any(keys.get(key, key) != key for key in saved["state"]):
            saved["state"] = {keys.get(key, key): state for key, state in saved["state"].items()}
    return run


def _copy_others(folder: AnyPath, place: Path, left_out: Collection[str]) -> None:
    place.mkdir()
    for member in folder.iterdir():
        if member.name in left_out or member.name == destination.MANIFEST:
            continue
        if member.is_dir():
            start = f"{member.name}/"
            inner = [name.removeprefix(start) for name in left_out if name.startswith(start)]
            _copy_others(member, place / member.name, inner)
        else:
            copy_file(member, place / member.name)


def _write_distributed(tree: Any, folder: Path) -> None:
    """One process writes whole tensors, which torch cuts for any number of ranks as it loads.

    torch plans with tensors that have no values, and asks for each one's as it writes it.
    """
    checkpoint, torch = require("torch.distributed.checkpoint", "torch"), require("torch", "torch")
    waiting: dict[int, Deferred] = {}

    def stand_in(value: Deferred) -> Any:
        tensor = torch.empty(value.shape, dtype=getattr(torch, value.dtype.name), device="meta")
        waiting[id(tensor)] = value
        return tensor

    def with_values(item: Any) -> Any:
        if id(item) not in waiting:
            return item
        progress.advance(waiting[id(item)].nbytes)
        return to_torch(waiting[id(item)])

    state = to_torch(_with_stand_ins(tree, stand_in))
    planner = checkpoint.DefaultSavePlanner()
    lookup = planner.lookup_object
    planner.lookup_object = lambda index: with_values(lookup(index))
    # torch holds on to all tensors of a file until that is written, so each gets its own.
    writer = checkpoint.FileSystemWriter(folder, single_file_per_rank=False)
    progress = Progress("writing the shards", sum(value.nbytes for value in waiting.values()))
    with progress, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        checkpoint.save(state, storage_writer=writer, planner=planner, no_dist=True)


def _with_stand_ins(node: Any, stand_in: Callable[[Deferred], Any]) -> Any:
    if isinstance(node, Mapping):
        return {key: _with_stand_ins(value, stand_in) for key, value in node.items()}
    if type(node) is list:  # torch does not look into a tuple, but pickles it whole
        return [_with_stand_ins(value, stand_in) for value in node]
    return stand_in(node) if isinstance(node, Deferred) else node
