"""A folder of `torch.distributed.checkpoint`. It is read without torch, and written through it."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from functrain._core.extras import require
from functrain._core.progress import Progress
from functrain._io.files import StrPath
from functrain._io.streaming import Deferred
from functrain.interop._tensors import to_torch
from functrain.interop.files import distributed
from functrain.interop.runs.folders import new_folder
from functrain.interop.runs.saved_run import SavedRun


class DistributedRun(SavedRun):
    description = "a torch.distributed.checkpoint folder"
    has_model_order = False

    def __init__(self, path: Path, tree: Any) -> None:
        super().__init__(path, tree)
        for found in self.optimizers:
            # Keys are stored as text, also the numbers of a plain `optimizer.state_dict()`.
            saved = found.value
            keys = {str(key): key for group in saved["param_groups"] for key in group["params"]}
            saved["state"] = {keys.get(key, key): state for key, state in saved["state"].items()}

    def write(self, path: StrPath) -> None:
        """One process writes whole tensors. torch cuts them for any number of ranks as it loads."""
        with new_folder(path, distributed.is_checkpoint, self.description, self.path) as folder:
            _save(self.tree, folder)


def _save(tree: Any, folder: Path) -> None:
    """torch plans with tensors that have no values, and asks for each one's as it writes it."""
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
