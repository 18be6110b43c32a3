"""The forward and backward passes of one step, over its microbatches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain import precision
from functrain._core import checks
from functrain._core.arithmetic import replace_if, select, widen, widest_float, working_dtype
from functrain._core.leaves import Leaves, flatten, is_array, path_name, quoted, refuse
from functrain._core.placement import filled_like
from functrain._core.tracing import scan
from functrain._core.types import Arrays, Flag, PyTree, Scalar
from functrain.train._settings import TrainerSettings
from functrain.train._state import TrainerState


class BackwardResult(NamedTuple):
    loss: jax.Array
    grads: Arrays
    """Still scaled."""
    buffers: PyTree
    aux: PyTree
    has_data: Flag
    """False if every weight was 0."""
    weight: Scalar = 1.0
    """The sum of the microbatches' weights, or 1 without `microbatch_weight`."""


class Microbatches:
    """`count` consecutive slices of every array's first axis. Scalars go to each unchanged."""

    def __init__(self, batch: PyTree, count: int) -> None:
        pairs, self._treedef = jax.tree_util.tree_flatten_with_path(batch)
        self._leaves = [leaf for _, leaf in pairs]
        sizes = {path_name(path): np.shape(leaf)[0] for path, leaf in pairs if np.ndim(leaf)}
        _check_sizes(sizes, count)
        self.stacked = [_stack(leaf, count) if np.ndim(leaf) else None for leaf in self._leaves]

    def assemble(self, pieces: list[jax.Array | None]) -> PyTree:
        """One microbatch, from one row of `stacked`."""
        pairs = zip(self._leaves, pieces, strict=True)
        leaves = [whole if piece is None else piece for whole, piece in pairs]
        return jax.tree.unflatten(self._treedef, leaves)

    def weights(self, weigh: Callable[[PyTree], Any]) -> jax.Array:
        def weigh_row(_: None, row: PyTree) -> tuple[None, jax.Array]:
            return None, weight_of(weigh, self.assemble(row))

        weights: jax.Array = scan(weigh_row, None, self.stacked)[1]
        return weights


@dataclass(frozen=True)
class Objective:
    """The user's loss, and how to call it."""

    settings: TrainerSettings

    @property
    def divisor(self) -> int:
        """Of the loss in the backward pass. A PyTorch script that accumulates divides by the
        window's length there, which decides at what scale float16 overflows."""
        if self.settings.reduce == "sum":
            return 1
        return self.settings.accumulate or 1

    def backward(self, state: TrainerState, trained: Leaves, batch: PyTree) -> BackwardResult:
        checks.function("loss_fn", self.settings.loss_fn)  # not before: apply_gradients needs none
        leaves = flatten(self._model_params(state.params)).only(trained)
        key = _key_of_call(state) if self.settings.has_key else None
        if self.settings.microbatches > 1:
            return self._many_passes(
                state, leaves, Microbatches(batch, self.settings.microbatches), key
            )
        if self.settings.microbatch_weight is None:
            return self._one_pass(state, leaves, batch, key, share=1.0, has_data=True)
        weight = weight_of(self.settings.microbatch_weight, batch)
        result = self._one_pass(state, leaves, batch, key, share=1.0, has_data=weight != 0)
        return result._replace(weight=weight)

    def at_other_weights(
        self, state: TrainerState, trained: Leaves, batch: PyTree, weights: Arrays
    ) -> tuple[jax.Array, Arrays]:
        """The loss and its gradients, on the same batch and with the same key."""
        backward = self.backward(state._replace(params=trained.merge(weights)), trained, batch)
        return backward.loss, backward.grads

    def _model_params(self, masters: PyTree) -> PyTree:
        """The weights as the loss gets them."""
        if self.settings.dtype is None or self.settings.autocast:
            return masters
        floating = flatten(masters).floating()
        dtypes = dict.fromkeys(floating, self.settings.dtype)
        if self.settings.keep_float32 is not None:
            for name, leaf in floating.select(self.settings.keep_float32, "keep_float32").items():
                dtypes[name] = working_dtype(leaf)
        return floating.merge(
            {name: jnp.asarray(leaf).astype(dtypes[name]) for name, leaf in floating.items()}
        )

    def _many_passes(
        self, state: TrainerState, leaves: Leaves, batches: Microbatches, key: jax.Array | None
    ) -> BackwardResult:
        weigh = self.settings.microbatch_weight
        weights = None if weigh is None else batches.weights(weigh)
        shares = None if weights is None else shares_of(weights)

        def add_microbatch(carry: tuple[Arrays, PyTree], row: PyTree) -> tuple[PyTree, PyTree]:
            sums, buffers = carry
            pieces, share, own_key = row
            if share is None:
                share, has_data = 1 / self.settings.microbatches, True
            else:
                has_data = share != 0
            batch = batches.assemble(pieces)
            one = self._one_pass(
                state._replace(buffers=buffers), leaves, batch, own_key, share, has_data
            )
            sums = {name: total + widen(one.grads[name]) for name, total in sums.items()}
            return (sums, one.buffers), (one.loss, one.aux)

        keys = None if key is None else jax.random.split(key, self.settings.microbatches)
        zeros = {name: filled_like(leaf) for name, leaf in leaves.items()}
        (grads, buffers), (losses, aux) = scan(
            add_microbatch, (zeros, state.buffers), (batches.stacked, shares, keys)
        )
        if weights is None or shares is None:
            return BackwardResult(losses.sum(), grads, buffers, aux, has_data=True)
        return BackwardResult(
            losses.sum(), grads, buffers, aux, jnp.any(shares != 0), weights.sum()
        )

    def _one_pass(
        self,
        state: TrainerState,
        leaves: Leaves,
        batch: PyTree,
        key: jax.Array | None,
        share: Scalar,
        has_data: Flag,
    ) -> BackwardResult:
        def forward(values: Arrays) -> tuple[jax.Array, PyTree, PyTree]:
            return self._call(leaves.merge(values), batch, key, state.buffers)

        run = forward
        if self.settings.autocast and self.settings.dtype is not None:
            run = precision.autocast(forward, self.settings.dtype)

        def scaled_loss(values: Arrays) -> tuple[jax.Array, PyTree]:
            loss, buffers, aux = run(values)
            if self.settings.autocast:  # which may hand back any result in half precision
                loss, buffers = widen(loss), conformed(buffers, state.buffers)
            loss = loss * jnp.asarray(share, loss.dtype)
            scaled = loss if self.divisor == 1 else loss / self.divisor
            if state.loss_scale is not None:
                scaled = state.loss_scale.scale(scaled)
            return scaled, (loss, buffers, aux)

        grads, (loss, buffers, aux) = jax.grad(scaled_loss, has_aux=True)(dict(leaves))
        # A mean over no tokens is NaN, and so are its gradients: select, since 0 * NaN is NaN.
        return BackwardResult(
            select(has_data, loss, 0),
            {name: select(has_data, grad, 0) for name, grad in grads.items()},
            replace_if(has_data, buffers, state.buffers),
            aux,
            has_data,
        )

    def _call(
        self, params: PyTree, batch: PyTree, key: jax.Array | None, buffers: PyTree
    ) -> tuple[jax.Array, PyTree, PyTree]:
        keywords, names = {}, ["loss"]
        if self.settings.has_key:
            keywords["key"] = key
        if self.settings.has_buffers:
            # New containers, since nnx layers write into the boxes that they are given.
            keywords["buffers"] = jax.tree.map(lambda leaf: leaf, buffers)
            names.append("buffers")
        if self.settings.has_aux:
            names.append("aux")
        result = self.settings.loss_fn(params, batch, **keywords)
        values = result if isinstance(result, tuple) and len(names) > 1 else (result,)
        if len(values) != len(names) or not _is_scalar_loss(values[0]):
            raise TypeError(
                f"with has_buffers={self.settings.has_buffers} and "
                f"has_aux={self.settings.has_aux}, loss_fn must "
                f"return {', '.join(names)}, where loss is a floating scalar; got {result!r}"
            )
        outputs = dict(zip(names, values, strict=True))
        if self.settings.has_buffers:
            buffers = conformed(outputs["buffers"], buffers)
        return widen(outputs["loss"]), buffers, outputs.get("aux")


def conformed(new: PyTree, buffers: PyTree) -> PyTree:
    """The values of `new` in the structure and dtypes of `buffers`."""
    leaves = flatten(buffers)
    values = leaves.match(new, "the new buffers")
    for name, leaf in leaves.items():
        if is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            values[name] = jnp.asarray(values[name], leaf.dtype)
    return leaves.build(values)


def _key_of_call(state: TrainerState) -> jax.Array:
    key = jax.random.fold_in(state.key, state.step)
    if state.window is None:
        return key
    return jax.random.fold_in(key, state.window.calls)


def _is_scalar_loss(value: Any) -> bool:
    if isinstance(value, float):
        return True
    return is_array(value) and value.shape == () and bool(jnp.issubdtype(value.dtype, jnp.floating))


def _check_sizes(sizes: dict[str, int], count: int) -> None:
    if not sizes:
        raise ValueError(f"the batch has no array to divide into microbatches={count}")
    first, size = next(iter(sizes.items()))
    problems = []
    for name, rows in sizes.items():
        if rows != size:
            problems.append(f"{quoted(name)} has {rows} rows, but {quoted(first)} has {size}")
        elif rows == 0 or rows % count:
            problems.append(f"{quoted(name)} has {rows} rows")
    refuse(f"the batch does not divide into microbatches={count}", problems)


def _stack(leaf: Any, count: int) -> jax.Array:
    shape = (count, leaf.shape[0] // count, *leaf.shape[1:])
    sharding = jax.typeof(leaf).sharding
    if not sharding.mesh.explicit_axes:
        return jnp.reshape(leaf, shape)
    # Each microbatch is split as the batch was.
    return jnp.reshape(leaf, shape, out_sharding=sharding.update(spec=jax.P(None, *sharding.spec)))


def weight_of(weigh: Callable[[PyTree], Any], batch: PyTree) -> jax.Array:
    weight = jnp.asarray(weigh(batch), widest_float())
    if weight.shape != ():
        raise ValueError(f"microbatch_weight must return a scalar, got shape {weight.shape}")
    return weight


def shares_of(weights: jax.Array) -> jax.Array:
    total = jnp.sum(weights)
    return weights / jnp.where(total == 0, 1, total)
