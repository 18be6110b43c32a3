"""Naming, selecting, counting, casting and tying leaves."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from functrain._base import checks
from functrain._base.types import PyTree, Selector
from functrain._trees.leaves import flatten, is_array, refuse
from functrain._trees.selectors import near_names
from functrain._trees.ties import check_ties, put_back


def named_leaves(t: PyTree) -> dict[str, Any]:
    """The leaves of `t` by name, like torch's `named_parameters()`.

    >>> named_leaves({"layers": [{"bias": 0.5}]})
    {'layers.0.bias': 0.5}
    """
    return dict(flatten(t))


def mask(t: PyTree, selector: Selector) -> PyTree:
    """`t` with a bool for each leaf, usable as an optax mask or as an optimizer's `active`.

    >>> mask({"dense": {"bias": 0.0, "kernel": 1.0}}, "*.bias")
    {'dense': {'bias': True, 'kernel': False}}
    """
    leaves = flatten(t)
    chosen = leaves.select(selector)
    # Bare bools in place of boxes: such a mask fits the boxed tree and the unboxed one.
    return leaves.source.treedef.unflatten(
        name in chosen if name in leaves else None for name in leaves.source.names
    )


def count(t: PyTree, selector: Selector = "*") -> int:
    """The number of elements in the selected leaves, like `sum(p.numel() for p in ...)`.

    >>> count({"bias": jnp.zeros(3), "kernel": jnp.zeros((2, 3))})
    9
    """
    chosen = flatten(t).select(selector)
    floating = chosen.floating()
    return sum(math.prod(np.shape(x)) for n, x in chosen.items() if is_array(x) or n in floating)


def cast(t: PyTree, dtype: DTypeLike) -> PyTree:
    """`t` with its floating leaves in `dtype`, like torch's `module.to(dtype)`.

    >>> cast({"ids": jnp.arange(2), "w": jnp.ones(2)}, jnp.bfloat16)
    {'ids': Array([0, 1], dtype=int32), 'w': Array([1, 1], dtype=bfloat16)}
    """
    dtype = checks.floating_dtype("dtype", dtype)
    floating = flatten(t).floating()
    return floating.merge({name: jnp.asarray(x).astype(dtype) for name, x in floating.items()})


def tie(t: PyTree, ties: Mapping[str, str]) -> PyTree:
    """`t` with each source of the `{alias: source}` map put in its alias's place too.

    Call it inside the loss, on a tree that stores each tied weight once. The gradients of all uses
    then sum, as for a `Parameter` that two torch modules share.

    >>> tie({"embed": {"weight": 2.0}}, {"head.weight": "embed.weight"})
    {'embed': {'weight': 2.0}, 'head': {'weight': 2.0}}
    """
    return put_back(t, ties)


def drop_tied(t: PyTree, ties: Mapping[str, str]) -> PyTree:
    """`t` with `None` for each alias of the `{alias: source}` map: the tree to train and store.

    >>> drop_tied({"embed": 2.0, "head": 2.0}, {"head": "embed"})
    {'embed': 2.0, 'head': None}
    """
    leaves = flatten(t)
    check_ties(leaves, ties)
    problems = []
    for alias, source in ties.items():
        if alias not in leaves.source.names:
            problems.append(f"there is no leaf {alias!r}. {near_names(alias, leaves)}")
        elif alias in leaves and np.shape(leaves[alias]) != np.shape(leaves[source]):
            shapes = (f"{name!r} has shape {np.shape(leaves[name])}" for name in (alias, source))
            problems.append(" but ".join(shapes))
    refuse("ties do not fit the tree", problems)
    return leaves.build(leaves.without(ties))
