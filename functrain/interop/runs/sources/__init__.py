"""One reader for each kind of source. Each fills in a `TorchRun`, and decides nothing."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from functrain._io.files import AnyPath, StrPath, any_path
from functrain.interop.files.distributed import is_checkpoint
from functrain.interop.runs import destination
from functrain.interop.runs.sources import accelerate, files, lightning, scripts, transformers
from functrain.interop.runs.torch_run import TorchRun

RunPath: TypeAlias = StrPath | Mapping[str, StrPath]


def read_run(path: RunPath, module: Any = None, *, needs_names: bool = True) -> TorchRun:
    """`module` is the run's live model, if the user has it. Without `needs_names`, the weights may
    keep the file's names, which saves building the model."""
    if isinstance(path, Mapping):
        run = files.read_several(path)
    elif any_path(path).is_dir():
        run = _read_folder(any_path(path), module, needs_names)
    else:
        run = files.read_one(any_path(path))
        lightning.recognize(run)
        scripts.recognize(run)

    several = 'pass a dict such as {"model": "model.pt", "optimizer": "optimizer.pt"}'
    if isinstance(run.tree, Mapping) and "param_groups" in run.tree:
        raise ValueError(
            f"{path} holds only an optimizer's state. With the model's file, {several}."
        )
    if not run.all("optimizer"):
        raise ValueError(
            f"found no optimizer's state in {path}. If that has a file of its own, {several}. "
            "For the weights alone, use interop.import_weights."
        )
    if not run.all("weights"):
        raise ValueError(
            f"{path} holds no model's state_dict. If that has its own file, {several}."
        )
    return run


def _read_folder(folder: AnyPath, module: Any, needs_names: bool) -> TorchRun:
    destination.check_finished(folder)
    patterns = ("*_optim_states.pt", "*/*_optim_states.pt")
    if any(any(folder.glob(pattern)) for pattern in patterns):
        raise ValueError(
            f"{folder} is DeepSpeed's checkpoint, whose partitioned optimizer state functrain does "
            "not read. Its zero_to_fp32.py gives the weights, for interop.import_weights."
        )
    if (folder / transformers.STATE).exists():
        return transformers.read(folder, module, needs_names)
    if accelerate.is_one(folder):
        return accelerate.read(folder)
    if is_checkpoint(folder):
        return files.read_distributed(folder)
    names = sorted(entry.name for entry in folder.iterdir())[:10]
    raise ValueError(
        f"{folder} is no checkpoint of a Hugging Face Trainer, of accelerate or of "
        f"torch.distributed.checkpoint. It holds {names}."
    )
