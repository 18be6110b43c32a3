"""BatchNorm statistics that fit averaged weights."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from functrain._core.leaves import flatten
from functrain._core.numerics import dtype_of, lerp, widen, working_dtype
from functrain._core.types import Arrays, PyTree

_PROBE = 2.0**80  # so large that a batch's statistic vanishes beside it


def update_bn(
    forward: Callable[[PyTree, Any], PyTree], buffers: PyTree, batches: Iterable[Any]
) -> PyTree:
    """`buffers` with each running statistic replaced by its mean over `batches`, as in torch.

    `forward(buffers, batch)` runs the model in training mode and returns the new buffers. Each
    layer's momentum is found from two runs on the first batch. Other buffers stay as they are.

    >>> def forward(buffers, batch):
    ...     return {"mean": 0.75 * buffers["mean"] + 0.25 * batch.mean()}
    >>> update_bn(forward, {"mean": jnp.array(9.0)}, [jnp.ones(4), 2 * jnp.ones(4)])
    {'mean': Array(1.5, dtype=float32)}
    """
    leaves = flatten(buffers).floating()

    def run(fill: float, names: Iterable[str], batch: Any) -> Arrays:
        start = {n: jnp.full_like(leaves[n], fill, working_dtype(leaves[n])) for n in names}
        after = leaves.match(forward(leaves.merge(start), batch), "the result of forward")
        return {name: widen(value) for name, value in after.items()}

    means: Arrays | None = None
    for count, batch in enumerate(batches, 1):
        if means is None:
            changed = run(0.0, (), batch)
            running = [n for n, old in leaves.items() if not np.array_equal(old, changed[n])]
            # Seven decimals turn a float32 momentum back into the number that was written.
            kept = {n: np.float64(x) / _PROBE for n, x in run(_PROBE, running, batch).items()}
            shares = {n: 1 - np.round(kept[n], 7) for n in running if np.all(kept[n] < 1)}
            means = {name: jnp.zeros_like(changed[name]) for name in shares}
        after = run(0.0, shares, batch)
        for name, share in shares.items():
            means[name] = lerp(
                means[name], after[name] / share.astype(after[name].dtype), 1 / count
            )
    if means is None:
        raise ValueError("batches is empty")
    return leaves.merge({name: mean.astype(dtype_of(leaves[name])) for name, mean in means.items()})
