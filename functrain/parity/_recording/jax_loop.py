"""Recording a JAX loop."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import jax
import numpy as np
import optax

from functrain._base import checks
from functrain._base.types import PyTree, Selector
from functrain._numerics.arithmetic import dtype_of, widen
from functrain._stages.optimizer import as_stage, trained_leaves
from functrain._stages.stage import parts
from functrain._storage.files import StrPath
from functrain._trees.leaves import flatten
from functrain.parity._optimizer_state import options_of, slots_of
from functrain.parity._recording.writer import DEFAULT_BUDGET, Writer
from functrain.parity._trace import Array, Step
from functrain.train import Trainer, TrainerState


class JaxRecorder:
    """What `record_jax` yields. Use `step` with a trainer, and `add` in a loop of your own."""

    def __init__(self, writer: Writer, leaves: Selector) -> None:
        self._writer, self._leaves, self._started = writer, leaves, False

    def step(
        self, trainer: Trainer, state: TrainerState, batch: PyTree
    ) -> tuple[TrainerState, dict[str, Any]]:
        """`trainer.step(state, batch)`, jitted and recorded. It keeps the first average only."""
        after, metrics, grads = _step_with_gradients(trainer, state, batch)
        several = isinstance(trainer._updater.ema_decay, tuple)
        self.add(
            (state.params, after.params),
            grads,
            loss=metrics["loss"],
            optimizer=trainer.optimizer,
            opt_state=(state.opt_state, after.opt_state),
            ema=None
            if state.ema is None
            else tuple(s.ema[0] if several else s.ema for s in (state, after)),
            loss_scale=None if state.loss_scale is None else metrics["loss_scale"],
            skipped=metrics["skipped"],
            dtype=trainer._objective.dtype,
        )
        return after, metrics

    def add(
        self,
        params: tuple[PyTree, PyTree],
        grads: PyTree,
        *,
        loss: Any = None,
        optimizer: optax.GradientTransformation | None = None,
        opt_state: tuple[Any, Any] | None = None,
        ema: tuple[PyTree, PyTree] | None = None,
        loss_scale: Any = None,
        skipped: Any = False,
        dtype: Any = None,
    ) -> None:
        """Record one update. `params`, `opt_state` and `ema` are pairs: before it, and after.

        `grads` are unscaled and accumulated, and clipped or not. With one of functrain's
        optimizers and its `opt_state`, the rate and the moments are kept too. `dtype` is that of
        the forward pass, if it is narrower than the weights'.
        """
        for name, pair in (("params", params), ("opt_state", opt_state), ("ema", ema)):
            if pair is not None and (type(pair) is not tuple or len(pair) != 2):
                raise TypeError(
                    f"{name} must be a pair (before, after), got a {type(pair).__name__}"
                )
        if (optimizer is None) != (opt_state is None):
            raise ValueError("give both optimizer and opt_state, or neither")
        floating = flatten(params[0]).floating()
        chosen = floating.select(self._leaves, "leaves")
        if not self._started:
            copies = 2 + 2 * (optimizer is not None) + (ema is not None)
            size = sum(np.size(leaf) * dtype_of(leaf).itemsize for leaf in chosen.values())
            self._writer.start("jax", {n: np.shape(x) for n, x in floating.items()}, copies * size)
            self._started = True

        def arrays(tree: PyTree, what: str, none_ok: bool = False) -> dict[str, Array]:
            found = chosen.match(tree, what, none_ok=none_ok)
            return {name: np.array(x, dtype_of(x)) for name, x in found.items()}

        if self._writer.wanted:
            given = arrays(grads, "grads", none_ok=True)
            dtypes = (
                [x.dtype for x in given.values()]
                if dtype is None
                else [checks.floating_dtype("dtype", dtype)]
            )
            step = Step(
                self._writer.number,
                grads={name: given.get(name) for name in chosen},
                weights_before=arrays(params[0], "params"),
                weights=arrays(params[1], "params after the step"),
                loss=None if loss is None else float(loss),
                loss_scale=None if loss_scale is None else float(loss_scale),
                skipped=bool(skipped),
                precision=min(dtypes, key=lambda d: d.itemsize, default=np.dtype("float32")).name,
            )
            if ema is not None:
                step.ema_before, step.ema = (arrays(one, "ema") for one in ema)
            if opt_state is not None:
                _add_optimizer(step, optimizer, opt_state, params[0])
            self._writer.write(step)
        self._writer.number += 1


def _add_optimizer(step: Step, optimizer: Any, states: tuple[Any, Any], params: PyTree) -> None:
    stage = as_stage(optimizer, "optimizer")
    trained = trained_leaves(stage, params)
    if any(part.window > 1 for part in parts(stage, states[0], trained)):
        raise ValueError(
            "a trace has one step for each update, so it cannot follow optim.accumulate. Use the "
            "trainer's microbatches, or add each window's gradients without an optimizer."
        )
    step.state_before, step.state = (
        slots_of(optimizer, one, params, step.weights) for one in states
    )
    options = options_of(optimizer, states[0], params)
    step.options = {name: options[name] for name in step.weights if name in options}


def _unjitted_step(trainer: Trainer, state: TrainerState, batch: PyTree) -> tuple[Any, Any, PyTree]:
    after, metrics, grads = trainer._step_and_gradients(state, batch)
    grads = (
        jax.tree.map(widen, grads) if state.loss_scale is None else state.loss_scale.unscale(grads)
    )
    return after, metrics, flatten(state.params).build(grads)


_step_with_gradients = jax.jit(_unjitted_step, static_argnums=0)


@contextlib.contextmanager
def record_jax(
    path: StrPath,
    *,
    steps: int | Container[int] | None = None,
    leaves: Selector = "*",
    first_step: int = 0,
    max_bytes: int = DEFAULT_BUDGET,
    overwrite: bool = False,
) -> Iterator[JaxRecorder]:
    """Write a trace of a JAX loop to the folder `path`. The options are those of `record_torch`.

    >>> from functrain import make_trainer, optim
    >>> trainer = make_trainer(lambda w, x: w * x, optim.sgd(0.1))
    >>> with record_jax(getfixture("tmp_path")) as recorder:
    ...     state, metrics = recorder.step(trainer, trainer.init(jnp.ones(())), 2.0)
    """
    yield JaxRecorder(Writer(path, steps, first_step, max_bytes, overwrite), leaves)
