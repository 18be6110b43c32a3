"""Naming, selecting, counting, casting and tying leaves."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from functrain._core import checks
from functrain._core.leaves import flatten, is_array, refuse
from functrain._core.selectors import near_names
from functrain._core.ties import check_ties, put_back
from functrain._core.types import PyTree, Selector


def named_leaves(t: PyTree) -> dict[str, Any]:
    """The leaves of `t` by name, like torch's `named_parameters()`.

    Args:
        t: Any pytree. Its `None`s are left out, and flax's boxes are opened.

    >>> named_leaves({"layers": [{"bias": 0.5}]})
    {'layers.0.bias': 0.5}
    """
    return dict(flatten(t))


def mask(t: PyTree, selector: Selector) -> PyTree:
    """`t` with a bool for each leaf, usable as an optax mask or as an optimizer's `active`.

    Args:
        t: The tree whose structure the mask has.
        selector: A glob of leaf names, a list of globs, or a function `(name, leaf) -> bool`. Its
            leaves are true.

    >>> mask({"dense": {"bias": 0.0, "kernel": 1.0}}, "*.bias")
    {'dense': {'bias': True, 'kernel': False}}
    """
    leaves = flatten(t)
    selected = leaves.select(selector)
    # Bare bools in place of boxes: such a mask fits the boxed tree and the unboxed one.
    flags: list[bool | None] = []
    for name in leaves.source.names:
        if name in leaves:
            flags.append(name in selected)
        else:
            flags.append(None)
    return jax.tree.unflatten(leaves.source.treedef, flags)


def count(t: PyTree, selector: Selector = "*") -> int:
    """The number of elements in the selected leaves, like `sum(p.numel() for p in ...)`.

    Args:
        t: Any pytree. Arrays and floating leaves count, and other values do not.
        selector: A glob of leaf names, a list of globs, or a function `(name, leaf) -> bool`.

    >>> count({"bias": jnp.zeros(3), "kernel": jnp.zeros((2, 3))})
    9
    """
    selected = flatten(t).select(selector)
    floating = selected.floating()
    total = 0
    for name, leaf in selected.items():
        if is_array(leaf) or name in floating:
            total += math.prod(np.shape(leaf))
    return total


def cast(t: PyTree, dtype: DTypeLike) -> PyTree:
    """`t` with its floating leaves in `dtype`, like torch's `module.to(dtype)`.

    Args:
        t: Any pytree. Leaves that are not floating stay as they are.
        dtype: A floating dtype, such as `jnp.bfloat16`.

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

    Args:
        t: A tree in which each alias is `None` or absent.
        ties: For each alias's name, the name of the leaf whose value it shares.

    >>> tie({"embed": {"weight": 2.0}}, {"head.weight": "embed.weight"})
    {'embed': {'weight': 2.0}, 'head': {'weight': 2.0}}
    """
    return put_back(t, ties)


def drop_tied(t: PyTree, ties: Mapping[str, str]) -> PyTree:
    """`t` with `None` for each alias of the `{alias: source}` map: the tree to train and store.

    Args:
        t: A tree with both the aliases and their sources, which must have the same shapes.
        ties: For each alias's name, the name of the leaf whose value it shares.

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
            problems.append(
                f"{alias!r} has shape {np.shape(leaves[alias])} but "
                f"{source!r} has shape {np.shape(leaves[source])}"
            )
    refuse("ties do not fit the tree", problems)
    return leaves.build(leaves.without(ties))
