"""A `lightning.Trainer` with its module. A twin of the Trainer runs the module's own set-up."""

import contextlib
import copy
import importlib
import inspect
import logging
import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DistributedSampler, SequentialSampler

from functrain import ema
from functrain._core.types import PyTree
from functrain._io.files import local_copy
from functrain._take_over import hooks
from functrain._take_over.borrowing import attributes_restored, borrowed
from functrain._take_over.loading import Loader
from functrain._take_over.programs.program import (
    Program,
    Stop,
    Watcher,
    WithoutProgress,
    refuse_progress,
    split_loss,
)
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.sources.live import read_live

_DTYPES = {"32-true": None, "bf16-mixed": "bfloat16", "16-mixed": "float16"}
_HARMLESS_CALLBACKS = [
    "Checkpoint",
    "DeviceStatsMonitor",
    "EarlyStopping",
    "LearningRateMonitor",
    "ModelSummary",
    "ProgressBar",
    "ThroughputMonitor",
    "Timer",
]
_OF_THE_LOOP = [
    "backward",
    "configure_callbacks",
    "configure_gradient_clipping",
    "lr_scheduler_step",
    "optimizer_step",
    "optimizer_zero_grad",
    "transfer_batch_to_device",
]
_EVENTS = [
    "on_after_backward",
    "on_before_backward",
    "on_before_optimizer_step",
    "on_before_zero_grad",
    "on_fit_start",
    "on_train_batch_end",
    "on_train_batch_start",
    "on_train_epoch_end",
    "on_train_epoch_start",
    "on_train_start",
    "on_validation_end",
    "on_validation_epoch_end",
    "on_validation_epoch_start",
    "on_validation_start",
]
_MOVING = ("global_step", "current_epoch", "optimizers", "strategy", "lr_scheduler_configs")


class _NoIndex:
    """Stands in for `batch_idx`."""

    def _refuse(self, *other: object) -> Any:
        refuse_progress("batch_idx")

    __index__ = __bool__ = __float__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __mod__ = __truediv__ = _refuse


class LightningProgram(Program):
    def __init__(
        self,
        trainer: Any,
        checkpoint: Any,
        answers: Mapping[str, Any],
        *,
        module: Any,
        loader: Any = None,
    ) -> None:
        self._trainer, self.module, self.checkpoint = trainer, module, checkpoint
        stock = next(kind for kind in reversed(type(trainer).__mro__) if kind.__name__ == "Trainer")
        self._lightning = importlib.import_module(stock.__module__.partition(".trainer")[0])
        if not module.automatic_optimization:
            raise ValueError(
                "cannot take over manual optimization, whose training_step makes the update "
                "itself. Pass the module as a script's, with loss= and optimizer=."
            )
        if trainer.precision not in _DTYPES:
            raise ValueError(f"cannot take over precision={trainer.precision!r}, only {[*_DTYPES]}")
        if isinstance(loader, self._lightning.LightningDataModule):
            loader.prepare_data(), loader.setup("fit")
            loader = loader.train_dataloader()
        self.processes = trainer.num_devices * trainer.num_nodes
        self.seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        loader = module.train_dataloader() if loader is None else loader
        self.loader = Loader(loader, self.processes, self._for_rank)
        if not self.loader.length:
            raise ValueError("loader must have a length, and at least one batch")
        with borrowed(module), self._begun() as twin:
            self._read(twin)
        self.live.to_confirm |= self._to_confirm()

    def _read(self, twin: Any) -> None:
        trainer, window = self._trainer, self._trainer.accumulate_grad_batches
        if twin.estimated_stepping_batches in (-1, math.inf):
            raise ValueError("the Trainer must have an end: give it max_epochs or max_steps")
        self.total_steps = int(twin.estimated_stepping_batches)
        length = self.batches_per_epoch = twin.num_training_batches
        config, *others = twin.lr_scheduler_configs or [None]
        scaler = getattr(twin.precision_plugin, "scaler", None)
        self.live = read_live(self.module, twin.optimizers[0], config and config.scheduler, scaler)
        self.live.prove(
            "the Trainer",
            max_grad_norm=trainer.gradient_clip_val or None,
            dtype=_DTYPES[trainer.precision],
            autocast=True,
            advance_on_skip=True,
            total_steps=self.total_steps,
        )
        if self.checkpoint is None:
            self.live.prove("the Trainer", step=0)
        updates = math.ceil(length / window)
        self.answers = {
            "accumulate": window,
            "batches_per_epoch": length,
            "steps_per_epoch": updates,
            "reduce": "sum_over_k",
        }
        if config is not None and config.interval == "epoch":
            self.answers["scheduler_every"] = config.frequency * updates
        elif config is not None:
            self.answers["scheduler_every"] = config.frequency
            # Lightning counts these steps by batches, from each epoch's start.
            if config.frequency > 1 and (window > 1 or length % config.frequency):
                self.live.to_confirm["frequency"] = "makes the scheduler step unevenly"
        if others:
            self.live.to_confirm["lr_schedulers"] = "are several, and JAX would run the first"
        if trainer.gradient_clip_val and trainer.gradient_clip_algorithm == "value":
            self.live.to_confirm["gradient_clip_algorithm"] = "is by value, and JAX clips the norm"
        for callback in filter(self._is_plain_average, trainer.callbacks):
            decay = round(float(callback._kwargs["avg_fn"](1.0, 0.0, 1)), 12)
            call = Expression(ema.decay_schedule, decay, every=callback.update_every_n_steps)
            self.live.prove(type(callback).__name__, ema_decay=call)

    def _is_plain_average(self, callback: Any) -> bool:
        if type(callback) is not getattr(self._lightning.callbacks, "EMAWeightAveraging", None):
            return False
        is_late = callback.update_starting_at_step or callback.update_starting_at_epoch is not None
        return bool(callback._use_buffers and callback.update_every_n_steps > 0 and not is_late)

    def _to_confirm(self) -> dict[str, str]:
        base, effects = self._lightning.LightningModule, {}
        for name in hooks.overridden(self.module, base, _OF_THE_LOOP):
            effects[name] = "is overridden by the module, and JAX would not run that"
        for name in hooks.overridden(self.module, base, _EVENTS):
            if hooks.may_change_the_run(getattr(self.module, name)):
                effects[name] = "is a hook of the module that may change the run"
        for callback in self._changing_callbacks():
            if not self._is_plain_average(callback):
                effects[type(callback).__name__] = "is a callback that may change the run"
        return effects

    def _changing_callbacks(self) -> list[Any]:
        changing, stock = [], self._lightning.callbacks
        harmless = tuple(getattr(stock, name) for name in _HARMLESS_CALLBACKS)
        for callback in self._trainer.callbacks:
            # Of a subclass of a harmless callback, only its own hooks count.
            parents = [
                one for one in type(callback).__mro__ if one.__module__.startswith(stock.__name__)
            ]
            base = parents[0] if isinstance(callback, harmless) else stock.Callback
            own = [getattr(callback, name) for name in hooks.overridden(callback, base, _EVENTS)]
            if any(map(hooks.may_change_the_run, own)):
                changing.append(callback)
        return changing

    def _for_rank(self, batch_sampler: Any, rank: int) -> Any:
        """As Lightning replaces a loader's sampler."""
        sampler = batch_sampler.sampler
        if isinstance(sampler, DistributedSampler):
            sampler.rank = rank
        else:
            shuffles = not isinstance(sampler, SequentialSampler)
            batch_sampler.sampler = DistributedSampler(
                sampler.data_source, self.processes, rank, shuffles, self.seed
            )
        return batch_sampler

    @contextlib.contextmanager
    def _fitted(self, callbacks: list[Any], checkpoint: Any = None) -> Iterator[Any]:
        """A twin of the Trainer on one device that logs and saves nothing, once it has stopped."""
        trainer, logger = self._trainer, logging.getLogger(self._lightning.__name__)
        with contextlib.ExitStack() as stack:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            stack.enter_context(attributes_restored(*callbacks))
            with warnings.catch_warnings(), contextlib.suppress(Stop):
                warnings.simplefilter("ignore")  # they are about this twin and its loader
                twin = self._lightning.Trainer(
                    accelerator=trainer.accelerator,
                    devices=1,
                    plugins=[copy.deepcopy(trainer.precision_plugin)],
                    max_epochs=trainer.max_epochs,
                    max_steps=trainer.max_steps,
                    limit_train_batches=trainer.limit_train_batches,
                    limit_val_batches=0,
                    accumulate_grad_batches=trainer.accumulate_grad_batches,
                    gradient_clip_val=trainer.gradient_clip_val,
                    gradient_clip_algorithm=trainer.gradient_clip_algorithm,
                    callbacks=callbacks,
                    default_root_dir=stack.enter_context(tempfile.TemporaryDirectory()),
                    logger=False,
                    enable_checkpointing=False,
                    enable_progress_bar=False,
                    enable_model_summary=False,
                )
                # Only its length counts, since the loop is given our batches.
                loader = torch.utils.data.DataLoader(range(self.loader.length or 0))
                file = checkpoint and stack.enter_context(local_copy(checkpoint))
                twin.fit(self.module, loader, ckpt_path=file)
            yield twin

    def _begun(self, save_to: Path | None = None) -> contextlib.AbstractContextManager[Any]:
        class Stopper(self._lightning.Callback):  # type: ignore[misc, name-defined]
            def on_train_start(self, trainer: Any, module: Any) -> None:
                if save_to is not None:
                    trainer.save_checkpoint(save_to)
                raise Stop

        averages = filter(self._is_plain_average, self._trainer.callbacks) if save_to else ()
        return self._fitted([Stopper(), *averages])

    @contextlib.contextmanager
    def as_in_training(self) -> Iterator[None]:
        self.module._trainer = WithoutProgress(self._trainer, "the Trainer", _MOVING)
        yield

    def loss(self, batch: PyTree) -> tuple[Any, dict[str, Any]]:
        module, logged = self.module, {}

        def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
            if isinstance(value, torch.Tensor | int | float):
                logged[name] = torch.as_tensor(value).detach().float().mean()

        def log_dict(values: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            for name, value in values.items():
                log(name, value)

        vars(module).update(log=log, log_dict=log_dict)
        return self._training_step(module.training_step, batch, _NoIndex()), logged

    def _training_step(self, training_step: Any, batch: PyTree, index: Any) -> Any:
        batch = self.module.on_before_batch_transfer(batch, 0)
        batch = self.module.on_after_batch_transfer(batch, 0)
        takes_index = len(inspect.signature(training_step).parameters) > 1
        return split_loss(training_step(batch, index) if takes_index else training_step(batch))[0]

    def run_original(self, watcher: Watcher, folder: Path) -> None:
        module, callbacks = self.module, self._changing_callbacks()
        average = next(filter(self._is_plain_average, callbacks), None)

        class Reporter(self._lightning.Callback):  # type: ignore[misc, name-defined]
            def on_train_start(self, trainer: Any, module: Any) -> None:
                watcher.begin(trainer.optimizers)

            def on_after_backward(self, trainer: Any, module: Any) -> None:
                watcher.after_backward()

        training_step, on_batch_end = module.training_step, module.on_train_batch_end
        transfers = module.on_before_batch_transfer, module.on_after_batch_transfer

        def on_our_batch(stand_in: Any, index: int = 0) -> Any:
            def original(batch: PyTree) -> Any:
                with attributes_restored(module):
                    module.on_before_batch_transfer, module.on_after_batch_transfer = transfers
                    return self._training_step(training_step, batch, index)

            return watcher.loss(watcher.next_batch(), original)

        def after_batch(*arguments: Any) -> None:
            on_batch_end(*arguments)  # the module's hook comes after those of the callbacks
            if not module.trainer.fit_loop._should_accumulate():
                watcher.after_update(average and average._average_model.module)

        # The average is a copy of the module, so these are set after it is made.
        class Installer(self._lightning.Callback):  # type: ignore[misc, name-defined]
            def on_train_start(self, trainer: Any, module: Any) -> None:
                module.training_step, module.on_train_batch_end = on_our_batch, after_batch
                module.on_before_batch_transfer = module.on_after_batch_transfer = _unchanged

        with self._fitted([Reporter(), Installer(), *callbacks], self.checkpoint):
            pass

    def save_start(self, folder: Path) -> Path:
        with borrowed(self.module), self._begun(folder / "start.ckpt"):
            return folder / "start.ckpt"


def _unchanged(batch: Any, dataloader_idx: int) -> Any:
    return batch
