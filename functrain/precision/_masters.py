"""Master weights, leaf by leaf."""

from typing import Literal

import jax.numpy as jnp

from functrain._core import checks
from functrain._core.arithmetic import dtype_of, working_dtype
from functrain._core.leaves import flatten
from functrain._core.placement import copy, filled_like, widened_copy
from functrain._core.types import PyTree


def to_master(params: PyTree) -> PyTree:
    """A copy of `params` with its floating leaves in at least float32.

    It never shares a buffer with `params`.

    Args:
        params: The model's weights, in any dtypes.

    >>> to_master({"w": jnp.ones(2, jnp.float16)})
    {'w': Array([1., 1.], dtype=float32)}
    """
    return widened_copy(params)


def to_model(master: PyTree, like: PyTree) -> PyTree:
    """`like` with the values of `master`, each rounded to the dtype of the leaf of the same name.

    Where `master` holds `None`, as for a frozen leaf, the leaf of `like` stays.

    Args:
        master: The float32 weights.
        like: The model's weights, which give the structure and the dtypes.

    >>> to_model({"w": jnp.array([0.1])}, {"w": jnp.zeros(1, jnp.bfloat16)})
    {'w': Array([0.100098], dtype=bfloat16)}
    """
    leaves = flatten(like).floating()
    masters = leaves.match(master, "master", none_ok=True)
    return leaves.merge({name: copy(m, dtype_of(leaves[name])) for name, m in masters.items()})


def master_grads(
    grads: PyTree, like: PyTree, missing: Literal["zeros", "error"] = "zeros"
) -> PyTree:
    """A gradient in at least float32 for each floating leaf of `like`, and `None` for the others.

    Args:
        grads: The model's gradients, in any dtypes.
        like: The weights that they belong to.
        missing: With `"zeros"`, a `None` gradient becomes zeros, so decay and momentum still act
            on its leaf. With `"error"`, it is refused.

    >>> master_grads({"w": None}, {"w": jnp.ones(2, jnp.float16)})
    {'w': Array([0., 0.], dtype=float32)}
    """
    checks.one_of("missing", missing, ("zeros", "error"))
    leaves = flatten(like).floating()
    given = leaves.match(grads, "grads", none_ok=missing == "zeros")
    widened = {}
    for name, leaf in leaves.items():
        if name in given:
            widened[name] = jnp.asarray(given[name], working_dtype(leaf))
        else:
            widened[name] = filled_like(leaf)
    return leaves.build(widened)
