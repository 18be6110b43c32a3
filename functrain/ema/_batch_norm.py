"""BatchNorm statistics that fit averaged weights."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.arithmetic import dtype_of, lerp, widen, working_dtype
from functrain._core.leaves import flatten, is_instance
from functrain._core.types import Arrays, PyTree

_Batch = TypeVar("_Batch")

_PROBE = 2.0**80  # so large that a batch's statistic vanishes beside it


def update_bn(
    forward: Callable[[PyTree, _Batch], PyTree], buffers: PyTree, batches: Iterable[_Batch]
) -> PyTree:
    """`buffers` with each running statistic replaced by its mean over `batches`, as in torch.

    Each layer's momentum is found from two runs on the first batch. Other buffers stay as they are.

    Args:
        forward: `forward(buffers, batch)` runs the model in training mode, and returns the new
            buffers.
        buffers: The model's running statistics, with any other buffers.
        batches: The data to take the statistics of. It is read once.

    >>> def forward(buffers, batch):
    ...     return {"mean": 0.75 * buffers["mean"] + 0.25 * batch.mean()}
    >>> update_bn(forward, {"mean": jnp.array(9.0)}, [jnp.ones(4), 2 * jnp.ones(4)])
    {'mean': Array(1.5, dtype=float32)}
    """
    leaves = flatten(buffers).floating()

    def run(batch: _Batch, names: Iterable[str] = (), fill: float = 0.0) -> Arrays:
        """The buffers after `batch`, with those in `names` set to `fill` before it."""
        start = {}
        for name in names:
            start[name] = jnp.full_like(leaves[name], fill, working_dtype(leaves[name]))
        after = leaves.match(forward(leaves.merge(start), batch), "the result of forward")
        return {name: widen(value) for name, value in after.items()}

    def find_momenta(batch: _Batch) -> dict[str, np.ndarray]:
        """For each running statistic, the share of a batch's own statistic that it takes in."""
        after = run(batch)
        changed = [name for name in leaves if not np.array_equal(leaves[name], after[name])]
        probed = run(batch, changed, _PROBE)
        momenta = {}
        for name in changed:
            kept = np.asarray(probed[name], np.float64) / _PROBE
            if np.all(kept < 1):
                # Seven decimals turn a float32 momentum back into the number that was written.
                momenta[name] = np.asarray(1 - np.round(kept, 7), probed[name].dtype)
        return momenta

    momenta = None
    means: Arrays = {}
    for count, batch in enumerate(batches, 1):
        if momenta is None:
            _refuse_bias_correction(forward, buffers, batch)
            momenta = find_momenta(batch)
        after = run(batch, momenta)
        for name, momentum in momenta.items():
            statistic = after[name] / momentum
            means[name] = lerp(means.get(name, statistic), statistic, 1 / count)
    if momenta is None:
        raise ValueError("batches is empty")
    return leaves.merge({name: mean.astype(dtype_of(leaves[name])) for name, mean in means.items()})


def _refuse_bias_correction(
    forward: Callable[[PyTree, _Batch], PyTree], buffers: PyTree, batch: _Batch
) -> None:
    """equinox's `mode="batch"` counts its batches, and divides its statistics by what follows."""
    counts = _equinox_counts(buffers)
    # equinox lets a state be used only once, so `forward` gets a new one with the same leaves.
    if counts and counts != _equinox_counts(forward(jax.tree.map(lambda x: x, buffers), batch)):
        raise ValueError(
            'update_bn cannot set the statistics of an equinox BatchNorm with mode="batch", which '
            "corrects their bias. Run the model over the batches from a fresh state instead."
        )


def _equinox_counts(buffers: PyTree) -> list[int]:
    def is_state(node: object) -> bool:
        return is_instance(node, "equinox.nn", "State")

    states = [node for node in jax.tree.leaves(buffers, is_leaf=is_state) if is_state(node)]
    leaves = jax.tree.leaves(states)
    return [int(np.max(leaf)) for leaf in leaves if jnp.issubdtype(dtype_of(leaf), jnp.integer)]
