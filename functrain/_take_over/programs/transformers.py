"""A `transformers.Trainer`. Its own code makes the optimizer, the batches and the loss."""

import contextlib
import copy
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.data_loader import BatchSamplerShard

from functrain._core.types import PyTree
from functrain._io.files import any_path, local_copy
from functrain._take_over import hooks
from functrain._take_over.borrowing import attributes_restored, borrowed, borrowed_optimizers
from functrain._take_over.loading import Loader, length_of
from functrain._take_over.programs.program import Program, Stop, Watcher, WithoutProgress
from functrain.interop.classes.live import unwrapped
from functrain.interop.runs.sources import training_arguments
from functrain.interop.runs.sources.live import read_live

_ITEMS = "num_items_in_batch"
# The parts of the loop that run in JAX, and so cannot be a subclass's.
_OF_THE_LOOP = ["training_step", "_run_epoch", "_inner_training_loop", "_clip_grad_norm"]
_TRACED = ("label_smoothing_factor", "neftune_noise_alpha")
_EVENTS = [name for name in vars(transformers.TrainerCallback) if name.startswith("on_")]


class TransformersProgram(Program):
    def __init__(self, trainer: Any, checkpoint: Any, answers: Mapping[str, Any]) -> None:
        arguments = trainer.args
        if arguments.world_size > 1 or arguments.n_gpu > 1:
            raise ValueError(
                "build the Trainer in one process with one device, as with use_cpu=True, and pass "
                "mesh=. A checkpoint of several processes goes on with their batches."
            )
        self._trainer, self.module, self.checkpoint = trainer, trainer.model, checkpoint
        self.seed, self._ignored = arguments.seed, answers["ignore"]
        if checkpoint is not None:
            self.processes = len(list(any_path(checkpoint).glob("rng_state_*.pth"))) or 1
        own_loader = self._twin().get_train_dataloader()
        self.loader = Loader(own_loader, self.processes, self._for_rank)
        self.batches_per_epoch = length_of(own_loader) and self.loader.length
        with borrowed(self.module), self._begun() as twin:
            scaler, optimizer = twin.accelerator.scaler, unwrapped(twin.optimizer)
            self.live = read_live(self.module, optimizer, twin.lr_scheduler, scaler)
            self.total_steps = twin.state.max_steps
        self._read_arguments(bool(optimizer.param_groups[0].get("fused")))
        self.live.to_confirm = self._to_confirm()

    def _read_arguments(self, is_fused: bool) -> None:
        trainer, arguments = self._trainer, self._trainer.args
        precision = {"bf16": "bfloat16", "fp16": "float16"}.get(trainer.accelerator.mixed_precision)
        self.live.prove(
            "the Trainer",
            max_grad_norm=max(arguments.max_grad_norm or 0, 0) or None,
            dtype=precision,
            autocast=True,
            total_steps=self.total_steps,
            # accelerate lets the scheduler wait on a skip, but does not see a fused optimizer's.
            advance_on_skip=is_fused or trainer.accelerator.scaler is None,
        )
        if self.checkpoint is None:
            self.live.prove("the Trainer", step=0)
        (first,) = self.prepare([next(self.loader.batches(0, 0, 0))])
        is_counted = _ITEMS in first and trainer.model_accepts_loss_kwargs
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = is_counted or trainer.compute_loss_func is not None
        if self.processes > 1 and _ITEMS in first:
            if not arguments.average_tokens_across_devices:
                raise ValueError("cannot follow several processes that each count their own tokens")
            self.loss_factor = self.processes  # as `compute_loss` undoes the mean over them
        self.answers = {
            "accumulate": arguments.gradient_accumulation_steps,
            "batches_per_epoch": self.batches_per_epoch,
            "reduce": "sum" if is_scaled else "mean",
            "scheduler_every": 1,
        }

    def _to_confirm(self) -> dict[str, str]:
        trainer = self._trainer
        effects = training_arguments.to_confirm(vars(trainer.args))
        for name in _TRACED:
            effects.pop(name, None)
        for name in hooks.overridden(trainer, transformers.Trainer, _OF_THE_LOOP):
            effects[name] = f"is overridden by {type(trainer).__name__}, and JAX would not run that"
        for callback in self._changing_callbacks():
            effects[type(callback).__name__] = "is a callback that may change the run"
        return effects

    def _changing_callbacks(self) -> list[Any]:
        changing = []
        for callback in self._trainer.callback_handler.callbacks:
            events = hooks.overridden(callback, transformers.TrainerCallback, _EVENTS)
            is_stock = type(callback).__module__.startswith("transformers.")
            own = [getattr(callback, event) for event in events if hasattr(callback, event)]
            if not is_stock and any(map(hooks.may_change_the_run, own)):
                changing.append(callback)
        return changing

    def _for_rank(self, batch_sampler: Any, rank: int) -> Any:
        accelerator = self._trainer.accelerator
        return BatchSamplerShard(
            batch_sampler, self.processes, rank, accelerator.split_batches, accelerator.even_batches
        )

    def _twin(self, callbacks: list[Any] | None = None) -> Any:
        """A copy of the Trainer that shares its model and its data, and no state of the loop."""
        twin = copy.copy(self._trainer)
        twin.args, twin.model_init = copy.copy(twin.args), None
        twin.args.push_to_hub = twin.args.save_only_model = twin.args.eval_on_start = False
        twin.args.auto_find_batch_size = False
        twin.model_wrapped, twin.control = twin.model, transformers.TrainerControl()
        twin.callback_handler = copy.copy(twin.callback_handler)
        twin.callback_handler.callbacks = callbacks or []
        accelerator = twin.accelerator = copy.copy(twin.accelerator)
        accelerator.scaler = copy.deepcopy(accelerator.scaler)
        for name in ("_models", "_optimizers", "_schedulers", "_dataloaders"):
            setattr(accelerator, name, [])
        if twin.optimizer is not None:
            twin.optimizer = unwrapped(twin.optimizer)
        return twin

    def _train(self, twin: Any, checkpoint: Any) -> None:
        if self.processes > 1:  # only its length counts
            rows = [{"index": 0}] * (self.batches_per_epoch or 0)
            twin.get_train_dataloader = lambda: torch.utils.data.DataLoader(rows)
        with contextlib.ExitStack() as stack, contextlib.suppress(Stop):
            folder = checkpoint and str(stack.enter_context(local_copy(checkpoint)))
            # Not the subclass's `train`, which may load or save around the loop.
            transformers.Trainer.train(twin, folder)

    @contextlib.contextmanager
    def _begun(self) -> Iterator[Any]:
        """A twin that stands just before its first step, on a borrowed module."""

        class Stopper(transformers.TrainerCallback):  # type: ignore[misc]
            def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
                raise Stop

        twin = self._twin([Stopper(), *self._trainer.callback_handler.callbacks])
        with borrowed_optimizers([twin.optimizer], [twin.lr_scheduler]):
            self._train(twin, None)
            yield twin

    @contextlib.contextmanager
    def as_in_training(self) -> Iterator[None]:
        with self._begun() as twin:
            # accelerate has wrapped it in torch's autocast, whose place JAX's takes.
            self.module.forward = vars(self.module).get("_original_forward", self.module.forward)
            self.module.train()
            twin.state = WithoutProgress(
                twin.state, "the Trainer's state", ("global_step", "epoch")
            )
            self._tracing = twin
            yield

    def prepare(self, window: list[Any]) -> list[Any]:
        _, items = self._trainer.get_batch_samples(iter(window), len(window), torch.device("cpu"))
        return [dict(batch) | ({} if items is None else {_ITEMS: items}) for batch in window]

    def loss(self, batch: PyTree) -> tuple[Any, dict[str, Any]]:
        return _compute_loss(self._tracing, self._tracing.compute_loss, batch), {}

    def run_original(self, watcher: Watcher, folder: Path) -> None:
        class Reporter(transformers.TrainerCallback):  # type: ignore[misc]
            def on_train_begin(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
                watcher.begin([optimizer])

            def on_step_end(self, *args: Any, **kwargs: Any) -> None:
                watcher.after_update()

        callbacks = self._changing_callbacks()
        twin = self._twin([*callbacks, Reporter()])
        twin.args.output_dir = str(folder)
        twin.args.restore_callback_states_from_checkpoint = False
        training_step, compute_loss = twin.training_step, twin.compute_loss

        def on_our_batch(model: Any, inputs: Any, items: Any = None) -> Any:
            own = dict(inputs) | ({} if items is None else {_ITEMS: items})
            batch = watcher.next_batch(own if self.processes == 1 else None)
            items = batch.pop(_ITEMS, None)
            loss = training_step(model, batch, items)
            watcher.after_backward()
            return loss

        def watched_loss(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            items = {} if num_items_in_batch is None else {_ITEMS: num_items_in_batch}
            original = functools.partial(_compute_loss, twin, compute_loss)
            return watcher.loss(dict(inputs) | items, original)

        twin.training_step, twin.compute_loss = on_our_batch, watched_loss
        optimizers = borrowed_optimizers([twin.optimizer], [twin.lr_scheduler])
        with optimizers, attributes_restored(*callbacks):
            self._train(twin, self.checkpoint)

    def save_start(self, folder: Path) -> Path:
        with borrowed(self.module), self._begun() as twin:
            twin._get_output_dir = lambda trial: str(folder)
            twin._save_checkpoint(self.module, None)
        return folder / "checkpoint-0"


def _compute_loss(trainer: Any, compute_loss: Any, batch: PyTree) -> Any:
    inputs = dict(batch)
    items = inputs.pop(_ITEMS, None)
    return compute_loss(trainer.model, trainer._prepare_inputs(inputs), num_items_in_batch=items)
