"""A checkpoint folder of Hugging Face's `Trainer`, of a whole model or of PEFT adapters."""

import functools
import json
import math
import sys
from collections.abc import Mapping
from typing import Any

from functrain import schedules
from functrain._io.files import AnyPath
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.questions import Question, Questions
from functrain.interop.runs.sources import accelerate, pretrained, training_arguments
from functrain.interop.runs.sources.files import read_folder, weight_files
from functrain.interop.runs.torch_run import EpochLength, Headway, Recipe, TorchRun

STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
_REDUCE = (
    'as "sum" or "mean", or pass microbatch_weight= instead. Trainer\'s way to reduce a window '
    "depends on the model's code. If forward takes no **kwargs, it is the mean of the losses. If "
    "it does, and uses num_items_in_batch as a language model does, each batch weighs by its "
    "labels, so pass what follows. If it does not use that, it is their sum.\n"
    '  microbatch_weight=lambda batch: (batch["labels"][..., 1:] != -100).sum()'
)


def read(folder: AnyPath, module: Any, needs_names: bool) -> TorchRun:
    members = [folder / name for name in (STATE, _ARGUMENTS) if (folder / name).exists()]
    members += [*accelerate.state_files(folder), *weight_files(folder)]
    run = read_folder(folder, "a Hugging Face Trainer's checkpoint", list(dict.fromkeys(members)))
    run.mark("known", STATE)
    run.mark("settings", _ARGUMENTS)
    state = run.tree[STATE]
    for key in ("global_step", "max_steps"):
        if not isinstance(state.get(key), int):
            raise ValueError(f"{folder / STATE} must give {key} as a whole number")
    run.prove(STATE, step=state["global_step"], total_steps=state["max_steps"])
    run.prove("Trainer", scheduler_every=1, autocast=True)
    run.doubts["reduce"] = Question(_REDUCE)
    run.doubts["batches_per_epoch"] = Question(
        "with len(trainer.get_train_dataloader()), since each epoch closes its last window; or "
        "with None, for data without a length."
    )
    accelerate.note_skips(run)
    _read_arguments(run, run.settings(), state)
    run.advance = functools.partial(_advance, state)

    for entry in run.all("weights"):
        entry.model = ""  # the shards of one
    if needs_names and run.all("optimizer") and run.all("weights"):
        pretrained.describe_model(run, folder, module)
    # FSDP saves the weights under the module's names, and Trainer may save them once more.
    others = [entry for entry in run.all("weights") if "_fsdp" not in entry.place]
    if len(others) < len(run.all("weights")):
        for entry in others:
            entry.kind = "copy"
    return run


def _read_arguments(run: TorchRun, arguments: Mapping[str, Any], state: Mapping[str, Any]) -> None:
    if "lr_scheduler_type" in arguments:
        run.recipe = functools.partial(_schedule, arguments, state["max_steps"])
    if "gradient_accumulation_steps" not in arguments:
        return
    accumulate, dtype = arguments["gradient_accumulation_steps"], None
    # The launcher's configuration may have chosen a precision that the arguments did not.
    if arguments["bf16"] or arguments.get("mixed_precision") == "bf16":
        dtype = "bfloat16"
    elif arguments["fp16"] or run.all("scaler"):
        dtype = "float16"
    max_grad_norm = max(arguments["max_grad_norm"] or 0, 0) or None
    run.prove(_ARGUMENTS, max_grad_norm=max_grad_norm, accumulate=accumulate, dtype=dtype)
    run.to_confirm = training_arguments.to_confirm(arguments)
    if str(arguments.get("optim")).startswith("adamw"):
        for optimizer in run.all("optimizer"):
            optimizer.rule = "adamw"
    _read_epochs(run, state, accumulate)


def _read_epochs(run: TorchRun, state: Mapping[str, Any], accumulate: int) -> None:
    """The saved `epoch` has a fraction: the epoch's batches so far, over all of them."""
    step, epoch = state["global_step"], state.get("epoch")
    if not step or not epoch or state.get("num_train_epochs") == sys.maxsize:
        return  # the last means data without a length
    if epoch < 1:
        length = math.ceil(round(step * accumulate / epoch) / accumulate)
    else:
        length = math.ceil(step / epoch - 1e-9)
    positions = [(step, epoch)]
    for log in state.get("log_history", ()):
        if log.get("step") and log.get("epoch"):
            positions.append((log["step"], log["epoch"]))

    def fits(batches: int, step: int, epoch: float) -> bool:
        return math.isclose(_epoch_at(step, length, accumulate, batches), epoch, abs_tol=1e-9)

    counts = range((length - 1) * accumulate + 1, length * accumulate + 1)
    fitting = [count for count in counts if fits(count, step, epoch)]
    if fitting:
        run.prove(STATE, steps_per_epoch=length)
    if len(fitting) > 1:  # at an epoch's end, only what was logged on the way tells
        fitting = [count for count in fitting if all(fits(count, *one) for one in positions)]
    if len(fitting) == 1:
        run.prove(STATE, batches_per_epoch=fitting[0])


def _epoch_at(step: int, length: int, accumulate: int, batches: int) -> float:
    epochs, updates = divmod(step, length)
    return epochs + updates * accumulate / batches


def _schedule(
    arguments: Mapping[str, Any],
    total: int,
    group: StateDict,
    scheduler: StateDict | None,
    steps_per_epoch: EpochLength,
) -> Recipe | None:
    if scheduler is None or "lr_lambdas" not in scheduler:
        return None
    # Before version 5 a share had an argument of its own.
    warmup = arguments["warmup_steps"] or arguments.get("warmup_ratio") or 0
    is_share = warmup < 1 or not arguments["warmup_steps"]
    warmup = math.ceil(total * warmup) if is_share else int(warmup)
    name, keywords = arguments["lr_scheduler_type"], arguments.get("lr_scheduler_kwargs") or {}
    if isinstance(keywords, str):
        keywords = json.loads(keywords)
    if name.startswith("constant"):
        keywords = {}
    rate = group["initial_lr"]
    call = Expression(schedules.from_transformers, name, rate, warmup, total, **keywords)
    return Recipe([call], f"{_ARGUMENTS} and {STATE}")


def _advance(state: dict[str, Any], headway: Headway, questions: Questions) -> None:
    length = headway.steps_per_epoch
    if length is not None:
        batches = headway.batches_per_epoch or length * headway.accumulate
        state["epoch"] = _epoch_at(headway.now, length, headway.accumulate, batches)
    elif state["global_step"] and state.get("epoch"):  # without a length, a share of max_steps
        state["epoch"] += (headway.now - state["global_step"]) / state["max_steps"]
    state["global_step"] = headway.now
