"""One small reader for each kind of checkpoint."""

import warnings
from collections.abc import Mapping
from typing import TypeAlias

from functrain._io.files import StrPath, local_path
from functrain.interop.files import loading, own_format
from functrain.interop.files.distributed import is_checkpoint
from functrain.interop.runs.saved_run import SavedRun
from functrain.interop.runs.sources.accelerate import AccelerateRun
from functrain.interop.runs.sources.distributed import DistributedRun
from functrain.interop.runs.sources.files import SeveralFiles
from functrain.interop.runs.sources.lightning import LightningRun
from functrain.interop.runs.sources.nanogpt import NanoGptRun
from functrain.interop.runs.sources.timm import TimmRun
from functrain.interop.runs.sources.torchvision import TorchvisionRun
from functrain.interop.runs.sources.transformers import TrainerRun

RunPath: TypeAlias = StrPath | Mapping[str, StrPath]

_FOLDERS = (TrainerRun, AccelerateRun)
_FILES = (LightningRun, NanoGptRun, TimmRun, TorchvisionRun)


def read_run(path: RunPath) -> SavedRun:
    run = SeveralFiles(path) if isinstance(path, Mapping) else _read(path)
    if not run.optimizers:
        raise ValueError(
            f"{path} holds no optimizer's state, so it is no run to go on with. "
            "For its weights, use interop.import_weights."
        )
    if not run.models:
        raise ValueError(
            f"{path} holds no model's state_dict. If that has a file of its own, pass a dict such "
            'as {"model": "model.pt", "optimizer": "optimizer.pt"}.'
        )
    return run


def _read(given: StrPath) -> SavedRun:
    path = local_path(given)
    if path.is_dir():
        for folder_kind in _FOLDERS:
            if folder_kind.is_one(path):
                return folder_kind(path)
        if not is_checkpoint(path):
            names = sorted(entry.name for entry in path.iterdir())[:10]
            raise ValueError(
                f"{path} is no checkpoint of a Hugging Face Trainer, of accelerate or of "
                f"torch.distributed.checkpoint. It holds {names}."
            )
    contents = loading.read(path, passing_through=True)
    if contents.format == own_format.FORMAT:
        raise ValueError(f"{path} is functrain's own checkpoint. Use checkpoint.load.")
    if contents.notes:
        warnings.warn(f"{path}: {'; '.join(contents.notes[:5])}", stacklevel=4)
    if path.is_dir():
        return DistributedRun(path, contents.value)
    run = SavedRun(path, contents.value)
    for file_kind in _FILES:
        if file_kind.is_one(run):
            return file_kind(path, contents.value)
    return run
