"""A folder of `torch.distributed.checkpoint`. It is read without torch, and written through it."""

import warnings
from pathlib import Path
from typing import Any

from functrain._base.extras import require
from functrain._storage.files import StrPath
from functrain._torch_files import distributed
from functrain.interop._runs.folders import new_folder
from functrain.interop._runs.saved_run import SavedRun
from functrain.interop._tensors import to_torch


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
        checkpoint = require("torch.distributed.checkpoint", "torch")
        staging = new_folder(path, distributed.is_checkpoint, self.description, self.path)
        with staging as folder, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            checkpoint.save(to_torch(self.tree), checkpoint_id=folder, no_dist=True)
