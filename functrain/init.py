"""Initial weights: DPR's initialisation, pretrained layers, and seeding."""

import random
import sys
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks
from functrain._core.layers import layer_kinds
from functrain._core.leaves import flatten, refuse, shown
from functrain._core.numerics import dtype_of, working_dtype
from functrain._core.placement import placed_like
from functrain._core.selectors import near_names
from functrain._core.types import PyTree, Selector
from functrain.tree import drop_tied

__all__ = ["copy_pretrained", "init_weights", "seed_everything", "tie_pretrained"]


def seed_everything(seed: int) -> jax.Array:
    """Seed Python, numpy and, if it is already imported, torch. Returns a JAX key for `seed`.

    >>> key = seed_everything(0)
    """
    seed = checks.integer("seed", seed)
    checks.number("seed", seed, below=2**32)
    random.seed(seed)
    np.random.seed(seed)
    if (torch := sys.modules.get("torch")) is not None:
        torch.manual_seed(seed)  # covers every accelerator too
    return jax.random.key(seed)


def init_weights(
    params: PyTree, key: jax.Array, *, std: float = 0.02, selector: Selector = "*"
) -> PyTree:
    """DPR's `init_weights`: BERT's initial values for the selected leaves.

    Linear and Embedding weights are drawn from `N(0, std**2)`, LayerNorm weights become 1, and
    the biases of both become 0. Other layers stay. A layer is known by its module's type (nnx,
    equinox), or else by its leaves: a `kernel` or `weight` with two axes, an `embedding`, or a
    `scale` or `weight` with one axis. A leaf's draw depends on `key` and its name alone.

    >>> layer = {"kernel": jnp.ones((64, 64)), "bias": jnp.ones(64)}
    >>> layer = init_weights(layer, jax.random.key(0))
    >>> round(float(layer["kernel"].std()), 2), float(layer["bias"].sum())
    (0.02, 0.0)
    """
    if not hasattr(key, "dtype"):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}")
    std = checks.number("std", std, at_least=0)
    leaves = flatten(params).select(selector).floating()
    kinds = layer_kinds(params)
    values = {}
    for name, leaf in leaves.items():
        layer, _, field = name.rpartition(".")
        kind = kinds.get(layer)
        if kind in ("linear", "layer_norm") and field == "bias":
            values[name] = jnp.zeros_like(leaf)
        elif kind == "layer_norm" and field in ("scale", "weight"):
            values[name] = jnp.ones_like(leaf)
        elif kind in ("linear", "embedding") and field in ("kernel", "weight", "embedding"):
            leaf_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
            drawn = std * jax.random.normal(leaf_key, np.shape(leaf), working_dtype(leaf))
            values[name] = placed_like(drawn.astype(dtype_of(leaf)), leaf)
    return leaves.merge(values)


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
