"""The forward and backward passes of one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain import tree
from functrain._base import checks
from functrain._base.types import Arrays, Flag, PyTree, Scalar
from functrain._numerics.arithmetic import replace_if, select, widen
from functrain._numerics.placement import filled_like
from functrain._trees.leaves import Leaves, flatten, is_array
from functrain._xla.tracing import scan
from functrain.train._microbatches import Microbatches, shares_of, weight_of
from functrain.train._state import TrainerState


class Backward(NamedTuple):
    loss: jax.Array
    grads: Arrays
    """Still scaled."""
    buffers: PyTree
    aux: PyTree
    has_data: Flag
    """False if every weight was 0."""


@dataclass(frozen=True)
class Objective:
    """The user's loss, and how to call it."""

    loss_fn: Callable[..., Any]
    dtype: np.dtype[Any] | None
    microbatches: int
    has_key: bool
    has_buffers: bool
    has_aux: bool
    weigh: Callable[[PyTree], Any] | None

    def backward(self, state: TrainerState, trained: Leaves, batch: PyTree) -> Backward:
        checks.function("loss_fn", self.loss_fn)  # not before: apply_gradients needs none
        model = state.params if self.dtype is None else tree.cast(state.params, self.dtype)
        leaves = flatten(model).only(trained)
        key = jax.random.fold_in(state.key, state.step) if self.has_key else None
        if self.microbatches > 1:
            return self._accumulated(state, leaves, Microbatches(batch, self.microbatches), key)
        if self.weigh is None:
            return self._one_pass(state, leaves, batch, key, 1.0, True)
        return self._one_pass(state, leaves, batch, key, 1.0, weight_of(self.weigh, batch) != 0)

    def _accumulated(
        self, state: TrainerState, leaves: Leaves, batches: Microbatches, key: Any
    ) -> Backward:
        shares, weigh = None, self.weigh
        if weigh is not None:
            _, weights = scan(
                lambda _, row: (None, weight_of(weigh, batches.assemble(row))),
                None,
                batches.stacked,
            )
            shares = shares_of(weights)

        def add(carry: tuple[Arrays, PyTree], row: Any) -> tuple[Any, Any]:
            (sums, buffers), (pieces, share, own_key) = carry, row
            share, has_data = (
                (1 / self.microbatches, True) if share is None else (share, share != 0)
            )
            batch = batches.assemble(pieces)
            one = self._one_pass(
                state._replace(buffers=buffers), leaves, batch, own_key, share, has_data
            )
            sums = {name: total + widen(one.grads[name]) for name, total in sums.items()}
            return (sums, one.buffers), (one.loss, one.aux)

        keys = None if key is None else jax.random.split(key, self.microbatches)
        start = {name: filled_like(leaf) for name, leaf in leaves.items()}, state.buffers
        (grads, buffers), (losses, aux) = scan(add, start, (batches.stacked, shares, keys))
        return Backward(losses.sum(), grads, buffers, aux, shares is None or jnp.any(shares != 0))

    def _one_pass(
        self,
        state: TrainerState,
        leaves: Leaves,
        batch: PyTree,
        key: Any,
        share: Scalar,
        has_data: Flag,
    ) -> Backward:
        def scaled_loss(values: Arrays) -> tuple[jax.Array, Any]:
            loss, buffers, aux = self._call(leaves.merge(values), batch, key, state.buffers)
            loss = loss * jnp.asarray(share, loss.dtype)
            scaled = loss if state.loss_scale is None else state.loss_scale.scale(loss)
            return scaled, (loss, buffers, aux)

        grads, (loss, buffers, aux) = jax.grad(scaled_loss, has_aux=True)(dict(leaves))
        # A mean over no tokens is NaN, and so are its gradients: select, since 0 * NaN is NaN.
        return Backward(
            select(has_data, loss, 0),
            {name: select(has_data, grad, 0) for name, grad in grads.items()},
            replace_if(has_data, buffers, state.buffers),
            aux,
            has_data,
        )

    def _call(
        self, params: PyTree, batch: PyTree, key: Any, buffers: PyTree
    ) -> tuple[jax.Array, PyTree, PyTree]:
        keywords = {"key": key} if self.has_key else {}
        if self.has_buffers:
            # New containers, since nnx layers write into the boxes that they are given.
            keywords["buffers"] = jax.tree.map(lambda leaf: leaf, buffers)
        result = self.loss_fn(params, batch, **keywords)
        names = ["loss"] + ["buffers"] * self.has_buffers + ["aux"] * self.has_aux
        values = result if isinstance(result, tuple) and len(names) > 1 else (result,)
        if len(values) != len(names) or not _is_scalar_loss(values[0]):
            raise TypeError(
                f"with has_buffers={self.has_buffers} and has_aux={self.has_aux}, loss_fn must "
                f"return {', '.join(names)}, where loss is a floating scalar; got {result!r}"
            )
        outputs = dict(zip(names, values, strict=True))
        if self.has_buffers:
            buffers = conformed(outputs["buffers"], buffers)
        return widen(outputs["loss"]), buffers, outputs.get("aux")


def conformed(new: PyTree, buffers: PyTree) -> PyTree:
    """The values of `new` in the structure and dtypes of `buffers`."""
    leaves = flatten(buffers)
    values = leaves.match(new, "the new buffers")
    numeric = (
        name
        for name, leaf in leaves.items()
        if is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    )
    return leaves.build(values | {n: jnp.asarray(values[n], leaves[n].dtype) for n in numeric})


def _is_scalar_loss(value: Any) -> bool:
    if isinstance(value, float):
        return True
    return is_array(value) and value.shape == () and bool(jnp.issubdtype(value.dtype, jnp.floating))
