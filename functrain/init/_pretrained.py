"""Copying or tying the layers of a pretrained model."""

import jax.numpy as jnp

from functrain._core.leaves import flatten, refuse, shown
from functrain._core.numerics import dtype_of
from functrain._core.placement import placed_like
from functrain._core.selectors import near_names
from functrain._core.types import PyTree, Selector
from functrain.tree import drop_tied


def copy_pretrained(params: PyTree, pretrained: PyTree, *, selector: Selector = "*") -> PyTree:
    """`params` with a copy of each selected floating leaf that `pretrained` has under that name.

    TransformerCVAE's `init_para_frompretrained`: the models may differ in depth. Each copy takes
    the dtype and the sharding of the leaf that it replaces.

    >>> copy_pretrained({"h": [0.0, 0.0]}, {"h": [7.0]})
    {'h': [Array(7., dtype=float32), 0.0]}
    """
    leaves, source = flatten(params).select(selector).floating(), flatten(pretrained).floating()
    shared = leaves.only(source)
    if not shared:
        raise ValueError(
            "pretrained has none of the selected leaves, such as "
            f"{shown(first := next(iter(leaves), ''))}. {near_names(first, source)}"
        )
    found = shared.match(shared.build(source), "pretrained")
    return leaves.merge(
        {n: placed_like(jnp.array(found[n], dtype_of(leaf)), leaf) for n, leaf in shared.items()}
    )


def tie_pretrained(
    params: PyTree, alias: str, source: str, *, selector: Selector = "*"
) -> tuple[PyTree, dict[str, str]]:
    """Tie each selected leaf under the branch `alias` to its namesake under the branch `source`.

    TransformerCVAE's `init_para_frompretrained` with `share_para=True`. Returns `params` with the
    tied leaves stored once, and the `{alias: source}` map to give `tree.tie` inside the loss.

    >>> tie_pretrained({"enc": {"wte": 0.0, "z": 0.0}, "dec": {"wte": 7.0}}, "enc", "dec")
    ({'dec': {'wte': 7.0}, 'enc': {'wte': None, 'z': 0.0}}, {'enc.wte': 'dec.wte'})
    """
    leaves = flatten(params).floating()
    refuse(
        "cannot tie",
        [
            f"{argument}={branch!r} is no branch of params. {near_names(branch, leaves)}"
            for argument, branch in (("alias", alias), ("source", source))
            if not any(name.startswith(f"{branch}.") for name in leaves)
        ],
    )
    ties = {
        name: namesake
        for name in leaves.select(selector)
        if name.startswith(f"{alias}.") and (namesake := source + name[len(alias) :]) in leaves
    }
    if not ties:
        raise ValueError(f"no selected leaf under {alias!r} has a namesake under {source!r}")
    return drop_tied(params, ties), ties
