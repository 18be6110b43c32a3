"""From a live program to its converted loss, its trainer and its state."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import torch
from jax.sharding import Mesh

from functrain import devices, models
from functrain._core.leaves import flatten, is_instance
from functrain._core.selectors import LeafNames
from functrain._core.types import PyTree
from functrain._take_over.batches import Feed
from functrain._take_over.borrowing import borrowed, gradients
from functrain._take_over.programs.program import Program
from functrain.interop.runs.importing import carry_out
from functrain.interop.runs.options import TRAINER_DEFAULTS, trainer_options
from functrain.interop.runs.plan import Plan
from functrain.interop.runs.sources import RunPath, read_run
from functrain.interop.runs.sources.live import with_live_facts
from functrain.train import Trainer, TrainerState

_SET_HERE = {"has_key", "has_buffers", "has_aux", "microbatches", "keep_float32", "autocast"}
_FACTS = {"ignore", "rule", "schedule", "scheduler_every", "step"}
_FACTS |= TRAINER_DEFAULTS.keys() - _SET_HERE


def read_program(
    program: Any, checkpoint: RunPath | None, parts: Mapping[str, Any], answers: Mapping[str, Any]
) -> Program:
    if unknown := answers.keys() - _FACTS:
        raise TypeError(f"take_over does not take {', '.join(sorted(unknown))}")
    kind: Any
    if is_instance(program, "transformers.trainer", "Trainer"):
        from functrain._take_over.programs.transformers import TransformersProgram as kind
    elif any(is_instance(program, name, "Trainer") for name in ("lightning", "pytorch_lightning")):
        from functrain._take_over.programs.lightning import LightningProgram as kind
    elif isinstance(program, torch.nn.Module):
        from functrain._take_over.programs.script import ScriptProgram as kind
    else:
        raise TypeError(
            "program must be a transformers.Trainer, a lightning.Trainer or a torch module, got a "
            f"{type(program).__name__}"
        )
    try:
        inspect.signature(kind).bind(program, checkpoint, answers, **parts)
    except TypeError as error:
        raise TypeError(f"take_over of a {type(program).__name__}: {error}") from None
    read: Program = kind(program, checkpoint, answers, **parts)
    return read


class _Loss(torch.nn.Module):  # type: ignore[misc]
    """The program's loss as a module, whose weights have the names that they have in the model."""

    def __init__(self, program: Program) -> None:
        super().__init__()
        module = program.module
        self._parameters, self._buffers = module._parameters, module._buffers
        self._modules, self._program = module._modules, program

    def forward(self, batch: PyTree) -> tuple[Any, dict[str, Any]]:
        self._program.module.training = self.training
        return self._program.loss(batch)


def start(
    program: Program, answers: Mapping[str, Any], mesh: Mesh | None, seed: int | None, check: bool
) -> tuple[Feed, models.Model, Trainer, TrainerState, str]:
    run = program.live
    if program.checkpoint is not None:
        run = with_live_facts(read_run(program.checkpoint, program.module), program.live)
    plan = program.plan = Plan(run, program.answers | dict(answers))
    feed = Feed(program, plan, mesh, seed)
    # The questions come before the conversion, which takes a while.
    plan.check_entries()
    plan.group_calls()
    trainer_options(plan, plan.value("order"))
    step = plan.step(is_needed=True)
    plan.questions.raise_if_any()

    example = feed.begin_at(step)
    model, unreached = _converted(program, example, check)
    like, buffers = model.params, model.buffers
    if mesh is not None:
        like = devices.shard(like, mesh, axis=feed.axis)
        buffers = devices.replicate(buffers, mesh)
    factor = program.loss_factor

    def loss_fn(params: PyTree, batch: PyTree, key: jax.Array, buffers: PyTree) -> Any:
        (loss, logged), buffers = model.apply(params, buffers, (batch,), train=True, key=key)
        return loss * factor, buffers, logged

    frozen = flatten(like).select(plan.answers.get("frozen") or (), "frozen")
    plan.answers |= {
        "frozen": LeafNames([*unreached, *frozen]),
        "key": jax.random.key(feed.seed),
        "buffers": buffers,
        "has_aux": True,
        "microbatches": program.processes,
        "autocast": plan.value("dtype") is not None,
    }
    trainer, state = carry_out(plan, loss_fn, like, None, model.ties, program.module)
    model.params, model.buffers = copy.copy(state.params), copy.copy(state.buffers)
    for name in ("has_aux", "frozen", "microbatches", "autocast"):
        plan.facts.pop(name, None)
    return feed, model, trainer, state, plan.report()


def _converted(program: Program, example: PyTree, check: bool) -> tuple[models.Model, list[str]]:
    """The loss in JAX, and the parameters that get no gradient, which torch does not even decay."""
    module = program.module
    with borrowed(module), program.as_in_training():
        reached = gradients(module, lambda: program.loss(example)[0], with_values=False)[1]
    with borrowed(module), program.as_in_training():
        for tensor in program.half_masters():
            tensor.data = tensor.data.float()
        loss = type(f"{type(module).__name__}Loss", (_Loss,), {})(program)
        model = models.from_torch(loss, (example,), check=check)
    return model, [name for name in model.params if name not in reached]
