"""A `.ckpt` of PyTorch Lightning, whose loops have counted every batch, update and epoch."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from functrain.interop.runs.parts import Found
from functrain.interop.runs.report import Fact
from functrain.interop.runs.saved_run import Progress, SavedRun

_BATCHES, _EPOCHS = "epoch_loop.batch_progress", "epoch_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"


class LightningRun(SavedRun):
    description = "a Lightning checkpoint"
    step_is_exact = True

    @classmethod
    def is_one(cls, run: SavedRun) -> bool:
        loops = run.tree.get("loops") if isinstance(run.tree, Mapping) else None
        return isinstance(loops, Mapping) and _AUTOMATIC in loops.get("fit_loop", ())

    def find_models(self) -> list[tuple[str, Found]]:
        top = {found.key: found for found in self.parts if len(found.path) == 1}
        if "current_model_state" not in top:
            return [("", top["state_dict"])]
        # The WeightAveraging callback puts the average where the weights usually are.
        self.entry(["state_dict"])
        self.averages.append(top["state_dict"])
        return [("", top["current_model_state"])]

    def step(self) -> Fact:
        self.entry(["global_step"])
        self.entry(["loops"])
        return Fact(self.tree["global_step"] // self._steps_per_update, "global_step")

    def epochs_done(self) -> tuple[int, ...]:
        self.entry(["epoch"])
        return (self._earlier_epochs + self._loop[_BATCHES]["is_last_batch"],)

    def steps_per_epoch(self) -> Fact | None:
        total, current = self._optimizer_steps["total"], self._optimizer_steps["current"]
        if self._is_manual:  # its `current` count is never cleared
            batches = self._loop[_BATCHES]["total"]["processed"]
            steps, rest = divmod(total["completed"] * (self._batches_per_epoch or 0), batches)
            if rest or not steps:
                return None
        elif self._earlier_epochs:
            steps = (total["completed"] - current["completed"]) // self._earlier_epochs
        elif self._loop[_BATCHES]["is_last_batch"]:
            steps = current["completed"]
        else:
            return None
        return Fact(steps // self._steps_per_update, "loops")

    def trainer_options(self) -> dict[str, Fact]:
        updates, batches = self.step().value, self._loop[_BATCHES]["total"]["processed"]
        if self._batches_per_epoch is not None:
            length = self.steps_per_epoch()
            updates, batches = length.value if length else 0, self._batches_per_epoch
        if not updates:
            return {}
        # An epoch's last window may be short, so several lengths may fit.
        windows = [k for k in range(1, batches + 1) if math.ceil(batches / k) == updates]
        if batches % updates and len(windows) != 1:
            return {}
        return {"accumulate": Fact(windows[0], "loops")}

    def advance(self, progress: Progress) -> None:
        now, length, window = progress.now, progress.steps_per_epoch, progress.calls_per_update
        if length is None:
            warnings.warn(
                "the run is in its first epoch, whose length the file does not tell, so it stays "
                "there. If an epoch has ended since, pass steps_per_epoch=",
                stacklevel=3,
            )
            length = now + 1
        epochs, updates = divmod(now, length)
        batches_per_epoch = self._batches_per_epoch or length * window
        batches = updates * window
        total_batches = epochs * batches_per_epoch + batches
        at_epoch_end = updates == 0 and epochs > 0
        if at_epoch_end:  # Lightning clears the counts of an epoch when the next one starts
            updates, batches = length, batches_per_epoch

        each, loop = self._steps_per_update, self._loop
        if self._is_manual:
            _set(self._optimizer_steps, now * each, now * each)
        else:
            _set(self._optimizer_steps, now, updates)
            _set(loop[_AUTOMATIC]["optimizer"]["zero_grad"], now, updates)
        _set(loop[_BATCHES], total_batches, batches)
        _set(loop[_EPOCHS], epochs, epochs)
        loop[_BATCHES]["is_last_batch"] = at_epoch_end
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = now
        if not at_epoch_end:  # as from `on_train_batch_end`, where Lightning saves in mid-epoch
            loop["epoch_loop.state_dict"]["_batches_that_stepped"] -= 1
            for scope in ("total", "current"):
                loop[_BATCHES][scope]["completed"] -= 1
                loop[_EPOCHS][scope].update(ready=epochs + 1, started=epochs + 1)
        self.tree.update(global_step=now * each, epoch=epochs)
        if "averaging_state" in self.tree:
            counts = self.tree["averaging_state"]
            counts["n_averaged"] = np.asarray(counts["n_averaged"] + now - progress.before)

    @property
    def _loop(self) -> dict[str, Any]:
        loop: dict[str, Any] = self.tree["loops"]["fit_loop"]
        return loop

    @property
    def _is_manual(self) -> bool:
        return bool(self._loop[_MANUAL]["total"]["completed"])

    @property
    def _optimizer_steps(self) -> dict[str, dict[str, int]]:
        steps: dict[str, dict[str, int]] = self._loop[_AUTOMATIC]["optimizer"]["step"]
        return self._loop[_MANUAL] if self._is_manual else steps

    @property
    def _steps_per_update(self) -> int:
        """`global_step` counts the steps of all optimizers together."""
        return len(self.optimizers)

    @property
    def _earlier_epochs(self) -> int:
        """Those before the one that the `current` counts belong to."""
        return max(int(self._loop[_EPOCHS]["total"]["started"]) - 1, 0)

    @property
    def _batches_per_epoch(self) -> int | None:
        batches = self._loop[_BATCHES]
        total, current = int(batches["total"]["processed"]), int(batches["current"]["processed"])
        if self._earlier_epochs:
            return (total - current) // self._earlier_epochs
        return current if batches["is_last_batch"] else None


def _set(counts: dict[str, dict[str, int]], total: int, current: int) -> None:
    counts["total"] = dict.fromkeys(counts["total"], total)
    counts["current"] = dict.fromkeys(counts["current"], current)
