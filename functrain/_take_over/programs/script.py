"""A script: its module, with its loss in torch. Its loop is the usual one."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import torch

from functrain import interop
from functrain._core import checks
from functrain._core.types import PyTree
from functrain._take_over.borrowing import borrowed_optimizers
from functrain._take_over.loading import Loader
from functrain._take_over.programs.program import Program, Watcher, split_loss
from functrain.interop.runs.members import is_unstepped
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.sources.live import read_live


class ScriptProgram(Program):
    def __init__(
        self,
        module: Any,
        checkpoint: RunPath | None,
        answers: Mapping[str, Any],
        *,
        loss: Callable[[Any, Any], Any],
        loader: Any,
        epochs: int,
        optimizer: Any,
        scheduler: Any = None,
        scaler: Any = None,
    ) -> None:
        self.module, self.checkpoint, self._loss = module, checkpoint, loss
        self._optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
        self._schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler]
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self.live = read_live(module, optimizer, scheduler, self._scaler)
        if len(self._optimizers) > 1 and scheduler is None:
            self._schedulers *= len(self._optimizers)

        self.processes = getattr(getattr(loader, "sampler", None), "num_replicas", 1)
        self.loader = Loader(loader, self.processes, _for_rank)
        if not self.loader.length:
            raise ValueError("loader must have a length, and at least one batch")
        length = self.batches_per_epoch = self.loader.length
        window = answers.get("accumulate")
        window = 1 if window in (None, ...) else checks.integer("accumulate", window, at_least=1)
        epochs = checks.integer("epochs", epochs, at_least=1)
        self.answers = {"batches_per_epoch": length}
        if answers.get("batches_per_epoch", length) is None:  # windows run on across epochs
            self.total_steps = epochs * length // window
        else:
            self.answers["steps_per_epoch"] = math.ceil(length / window)
            self.total_steps = epochs * math.ceil(length / window)
        self.live.prove("the script", total_steps=self.total_steps, autocast=True)
        has_state = any(one.value["state"] for one in self.live.all("optimizer"))
        if checkpoint is None and not has_state and is_unstepped(self.live):
            self.live.prove("the live objects", step=0)
        # A schedule that is as long as the run shows what it counts.
        lengths = {_length_of(one) for one in self._schedulers if one is not None}
        if lengths == {self.total_steps}:
            self.live.prove("the scheduler's length", scheduler_every=1)
        elif lengths == {epochs} and "steps_per_epoch" in self.answers:
            self.live.prove(
                "the scheduler's length", scheduler_every=self.answers["steps_per_epoch"]
            )

    def loss(self, batch: PyTree) -> tuple[Any, dict[str, Any]]:
        return split_loss(self._loss(self.module, batch))

    @contextlib.contextmanager
    def as_in_training(self) -> Iterator[None]:
        if not self.module.training:
            self.module.train()
        yield

    def run_original(self, watcher: Watcher, folder: Path) -> None:
        plan = self.plan
        scaler = copy.deepcopy(self._scaler) or torch.amp.GradScaler("cpu", enabled=False)
        with borrowed_optimizers(self._optimizers, self._schedulers), self.as_in_training():
            if self.checkpoint is not None:
                self._load(self.checkpoint, scaler)
            watcher.begin(self._optimizers)
            for step in range(plan.step(is_needed=True), self.total_steps):
                self.module.zero_grad()
                self._backward(watcher, scaler, step)
                for optimizer in self._optimizers:
                    scaler.unscale_(optimizer)
                if plan.value("max_grad_norm") is not None:
                    limit = plan.value("max_grad_norm")
                    torch.nn.utils.clip_grad_norm_(self.module.parameters(), limit)
                for optimizer in self._optimizers:
                    scaler.step(optimizer)
                scale = scaler.get_scale()
                scaler.update()
                if scaler.get_scale() >= scale or plan.value("advance_on_skip") is not False:
                    self._step_schedulers(step)
                watcher.after_update()

    def _backward(self, watcher: Watcher, scaler: Any, step: int) -> None:
        plan = self.plan
        length = size = plan.value("accumulate") or 1
        if plan.value("batches_per_epoch") is not None:
            done = step % self.answers["steps_per_epoch"] * length
            size = min(length, plan.value("batches_per_epoch") - done)
        divisor = {"sum": 1, "sum_over_k": length}.get(plan.value("reduce"), size)
        dtype = plan.value("dtype") and getattr(torch, jnp.dtype(plan.value("dtype")).name)
        device = next(self.module.parameters()).device
        for _ in range(size):
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                loss = watcher.loss(watcher.next_batch(), lambda batch: self.loss(batch)[0])
            scaler.scale(loss / divisor).backward()
            watcher.after_backward()

    def _step_schedulers(self, step: int) -> None:
        for scheduler, clock in zip(self._schedulers, self.plan.clocks, strict=True):
            if scheduler is not None and hasattr(scheduler, "base_values"):  # timm's
                scheduler.step_update(step + 1)
                scheduler.step((step + 1) // self.answers["steps_per_epoch"])
            elif scheduler is not None and clock.tick_length is not None:
                length = Fraction(clock.tick_length)
                for _ in range((step + 1) // length - step // length):
                    scheduler.step()

    def _load(self, checkpoint: RunPath, scaler: Any) -> None:
        """The module has its weights already."""
        saved = read_run(checkpoint, needs_names=False)
        entries = saved.all("optimizer"), saved.all("scheduler"), saved.all("scaler")
        parts = self._optimizers, filter(None, self._schedulers), [scaler]
        for own, its_entries in zip(parts, entries, strict=True):
            for part, entry in zip(own, its_entries, strict=False):
                part.load_state_dict(interop.to_torch(entry.value))

    def save_start(self, folder: Path) -> Path:
        saved = {"model": self.module.state_dict(), "step": self.plan.step(is_needed=True)}
        for name, parts in (("optimizer", self._optimizers), ("scheduler", self._schedulers)):
            states = [part.state_dict() for part in parts if part is not None]
            if states:
                saved[name] = states[0] if len(parts) == 1 else states
        if self._scaler is not None:
            saved["scaler"] = self._scaler.state_dict()
        torch.save(saved, folder / "start.pt")
        return folder / "start.pt"


def _for_rank(batch_sampler: Any, rank: int) -> Any:
    batch_sampler.sampler.rank = rank
    return batch_sampler


def _length_of(scheduler: Any) -> int | None:
    settings = dict(vars(scheduler))
    for function in settings.get("lr_lambdas", ()):
        if isinstance(function, functools.partial):
            settings |= function.keywords
    names = ("T_max", "total_steps", "num_training_steps")
    return next((settings[name] for name in names if name in settings), None)
