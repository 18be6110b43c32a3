"""A `.ckpt` of PyTorch Lightning, whose loops have counted every batch, update and epoch."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from functrain.interop._saved_parameters import updates_of
from functrain.interop.runs.questions import Question, Questions
from functrain.interop.runs.torch_run import Entry, Headway, TorchRun

_BATCHES, _EPOCHS = "epoch_loop.batch_progress", "epoch_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"
_FINETUNING, _AVERAGING = "internal_optimizer_metadata", "latest_update_step"
# The callbacks whose states we know, each by a key that only it has.
_HARMLESS_CALLBACKS = {"best_model_path", "wait_count", "time_elapsed"}


class _Loop:
    """The counts of the fit loop. Each has a `total`, and a `current` one for the epoch."""

    def __init__(self, run: TorchRun) -> None:
        self.saved: dict[str, Any] = run.tree["loops"]["fit_loop"]
        self.batches, self.epochs = self.saved[_BATCHES], self.saved[_EPOCHS]
        self.is_manual = bool(self.saved[_MANUAL]["total"]["completed"])
        automatic = self.saved[_AUTOMATIC]["optimizer"]
        self.steps = self.saved[_MANUAL] if self.is_manual else automatic["step"]
        self.windows = automatic["zero_grad"]
        self.earlier_epochs = max(int(self.epochs["total"]["started"]) - 1, 0)
        optimizers = run.all("optimizer")
        self.steps_per_update = len(optimizers)
        """`global_step` counts the steps of all optimizers together."""
        self.is_in_step = len({updates_of(one.value) for one in optimizers} - {None}) <= 1


def recognize(run: TorchRun) -> None:
    loops = run.tree.get("loops") if isinstance(run.tree, Mapping) else None
    if not isinstance(loops, Mapping) or _AUTOMATIC not in loops.get("fit_loop", ()):
        return
    run.description = "a Lightning checkpoint"
    run.mark("known", "epoch", "global_step", "loops", "averaging_state")
    run.mark("settings", "hyper_parameters", "datamodule_hyper_parameters")
    if "current_model_state" in run.tree:
        run.mark("average", "state_dict")  # the WeightAveraging callback puts it there
    _read_callbacks(run)
    if not run.all("optimizer"):
        return
    loop = _Loop(run)
    step = run.tree["global_step"] // loop.steps_per_update
    if loop.is_in_step:
        run.prove("global_step", step=step)
    run.prove("Lightning", autocast=True, advance_on_skip=True)
    run.doubts["max_grad_norm"] = Question("with the Trainer's gradient_clip_val, or None.")
    run.doubts["dtype"] = Question(
        "with the Trainer's precision: None for 32, jnp.bfloat16 for bf16-mixed, jnp.float16 for "
        "16-mixed.",
        "jnp.float16" if run.all("scaler") else "...",
    )
    if not loop.is_manual:
        _read_automatic_loop(run, loop, step)
    elif loop.is_in_step and step == loop.batches["total"]["processed"]:
        run.prove("loops", accumulate=1)
        _read_epochs(run, loop, step, loop.batches["current"]["processed"])
    run.advance = functools.partial(_advance, run, loop)


def _read_callbacks(run: TorchRun) -> None:
    """Each callback's state is one entry, whatever it holds."""
    inside = run.inside(["callbacks"])
    run.entries = [entry for entry in run.entries if entry not in inside]
    callbacks = run.tree.get("callbacks") or {}
    for name, state in callbacks.items():
        keys = set(state) if isinstance(state, Mapping) else set()
        is_known = keys in ({_FINETUNING}, {_AVERAGING}) or keys & _HARMLESS_CALLBACKS
        run.entries.append(
            Entry("known" if is_known else "unknown", ("callbacks", name), callbacks)
        )
        if keys == {_FINETUNING} and len(state[_FINETUNING]) == len(run.all("optimizer")):
            groups = [group for own in state[_FINETUNING].values() for group in own]
            run.prove(str(name), order=[name for group in groups for name in group["params"]])


def _read_automatic_loop(run: TorchRun, loop: _Loop, step: int) -> None:
    batches, updates = loop.batches["current"]["processed"], loop.steps["current"]["completed"]
    run.prove("Lightning", reduce="sum_over_k")
    run.doubts["batches_per_epoch"] = Question(
        "with the loader's length, since each epoch closes its last window."
    )
    _read_epochs(run, loop, step, updates)
    # Each window begins with a zero_grad, so these count an open one too.
    spans = [(batches, loop.windows["current"]["completed"])]
    if "batches_per_epoch" in run.facts:
        spans.append((run.facts["batches_per_epoch"].value, run.facts["steps_per_epoch"].value))
    fitting = []
    for length in range(1, max(count for count, _ in spans) + 1):
        is_counted = loop.batches["is_last_batch"] or batches // length == updates
        if is_counted and all(math.ceil(count / length) == windows for count, windows in spans):
            fitting.append(length)
    if len(fitting) == 1:
        run.prove("loops", accumulate=fitting[0])
    else:
        fit = f" Any from {fitting[0]} to {fitting[-1]} fits its counts." if fitting else ""
        run.doubts["accumulate"] = Question(f"with the Trainer's accumulate_grad_batches.{fit}")


def _read_epochs(run: TorchRun, loop: _Loop, step: int, updates: int) -> None:
    """`updates` are those of the current epoch."""
    batches, earlier = loop.batches["current"]["processed"], loop.earlier_epochs
    run.prove("loops", updates_into_epoch=updates)
    if loop.batches["is_last_batch"]:
        if updates and step % updates == 0:
            run.prove("loops", steps_per_epoch=updates, batches_per_epoch=batches)
        return
    # A run that max_steps has stopped in mid-epoch counts that epoch twice when it is resumed.
    earlier_batches, earlier_updates = loop.batches["total"]["processed"] - batches, step - updates
    if not earlier or earlier_batches % earlier or earlier_updates % earlier:
        return
    if earlier_batches // earlier > batches:
        run.prove(
            "loops",
            steps_per_epoch=earlier_updates // earlier,
            batches_per_epoch=earlier_batches // earlier,
        )


def _advance(run: TorchRun, loop: _Loop, headway: Headway, questions: Questions) -> None:
    now, length, each = headway.now, headway.steps_per_epoch, loop.steps_per_update
    if run.all("average"):
        counts = run.tree.get("averaging_state", {})
        if "n_averaged" in counts:
            counts["n_averaged"] = np.asarray(counts["n_averaged"] + headway.average_moves)
        for state in run.tree["callbacks"].values():
            if isinstance(state, dict) and _AVERAGING in state:
                state[_AVERAGING] = now * each
    if now * each == run.tree["global_step"] or run.inside(["loops"])[0].kind == "ignored":
        return
    if not loop.is_in_step:
        questions.ask_to_ignore("loops", "cannot be moved for optimizers that step unequally often")
        return
    if length is None:
        questions.ask("steps_per_epoch", "with the number of updates in an epoch.")
        return

    # Lightning clears the counts of an epoch when the next one starts.
    is_at_end = now % length == 0
    first_of_epoch = (now - 1) // length * length
    batches = headway.batches_at(now) - headway.batches_at(first_of_epoch)
    before = run.tree["global_step"] // each
    counted_twice = max(loop.earlier_epochs - max(before - 1, 0) // length, 0)
    epochs = now // length + counted_twice
    if loop.is_manual:
        _set(loop.steps, now * each, now * each)
    else:
        _set(loop.steps, now, now - first_of_epoch)
        _set(loop.windows, now, now - first_of_epoch)
    _set(loop.batches, headway.batches_at(now), batches)
    _set(loop.epochs, epochs, epochs)
    loop.batches["is_last_batch"] = is_at_end
    loop.saved["epoch_loop.state_dict"]["_batches_that_stepped"] = now if is_at_end else now - 1
    if not is_at_end:  # as from `on_train_batch_end`, where Lightning saves in mid-epoch
        for scope in ("total", "current"):
            loop.batches[scope]["completed"] -= 1
            loop.epochs[scope].update(ready=epochs + 1, started=epochs + 1)
    run.tree.update(global_step=now * each, epoch=epochs)


def _set(counts: dict[str, dict[str, int]], total: int, current: int) -> None:
    counts["total"] = dict.fromkeys(counts["total"], total)
    counts["current"] = dict.fromkeys(counts["current"], current)
