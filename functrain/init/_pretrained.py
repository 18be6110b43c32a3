"""Copying or tying the layers of a pretrained model."""

import jax.numpy as jnp

from functrain._core.arithmetic import dtype_of
from functrain._core.leaves import flatten, quoted, refuse
from functrain._core.placement import placed_like
from functrain._core.selectors import near_names
from functrain._core.types import PyTree, Selector
from functrain.tree import drop_tied


def copy_pretrained(params: PyTree, pretrained: PyTree, *, selector: Selector = "*") -> PyTree:
    """`params` with a copy of each selected floating leaf that `pretrained` has under that name.

    The models may differ in depth. Each copy takes the dtype and the sharding of the leaf that it
    replaces.

    Args:
        params: The model to fill.
        pretrained: A tree, or a flat dict of names, with the values to copy.
        selector: The leaves to copy: a pattern of names, a list of them, or a predicate.

    >>> copy_pretrained({"h": [0.0, 0.0]}, {"h": [7.0]})
    {'h': [Array(7., dtype=float32), 0.0]}
    """
    leaves = flatten(params).select(selector).floating()
    source = flatten(pretrained).floating()
    shared = leaves.only(source)
    if not shared:
        first = next(iter(leaves), "")
        raise ValueError(
            f"pretrained has none of the selected leaves, such as {quoted(first)}. "
            f"{near_names(first, source)}"
        )
    found = shared.match(shared.build(source), "pretrained")
    copies = {}
    for name, leaf in shared.items():
        copies[name] = placed_like(jnp.array(found[name], dtype_of(leaf)), leaf)
    return leaves.merge(copies)


def tie_pretrained(
    params: PyTree, alias: str, source: str, *, selector: Selector = "*"
) -> tuple[PyTree, dict[str, str]]:
    """Tie each selected leaf under the branch `alias` to its namesake under the branch `source`.

    Returns `params` with the tied leaves stored once, and the `{alias: source}` map to give
    `tree.tie` inside the loss.

    Args:
        params: The model that holds both branches.
        alias: The name of the branch whose leaves are dropped.
        source: The name of the branch whose leaves stand in for them.
        selector: The leaves to tie: a pattern of names, a list of them, or a predicate.

    >>> tie_pretrained({"enc": {"wte": 0.0, "z": 0.0}, "dec": {"wte": 7.0}}, "enc", "dec")
    ({'dec': {'wte': 7.0}, 'enc': {'wte': None, 'z': 0.0}}, {'enc.wte': 'dec.wte'})
    """
    leaves = flatten(params).floating()
    problems = []
    for argument, branch in (("alias", alias), ("source", source)):
        if not any(name.startswith(f"{branch}.") for name in leaves):
            hint = near_names(branch, leaves)
            problems.append(f"{argument}={branch!r} is no branch of params. {hint}")
    refuse("cannot tie", problems)

    ties = {}
    for name in leaves.select(selector):
        namesake = source + name.removeprefix(alias)
        if name.startswith(f"{alias}.") and namesake in leaves:
            ties[name] = namesake
    if not ties:
        raise ValueError(f"no selected leaf under {alias!r} has a namesake under {source!r}")
    return drop_tied(params, ties), ties
