"""New values for all the layers of a model."""

import math
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from functrain._base import checks
from functrain._base.types import PyTree, Selector
from functrain._frameworks.layers import Kind, layer_kinds, modules
from functrain._numerics.arithmetic import dtype_of
from functrain._numerics.placement import placed_like
from functrain._trees.leaves import flatten, is_instance
from functrain.init._drawing import Initializer
from functrain.init._initializers import constant, default_bias, normal

_WEIGHTS = ("kernel", "weight", "embedding", "scale")


def init_weights(
    params: PyTree, key: jax.Array, *, std: float = 0.02, selector: Selector = "*"
) -> PyTree:
    """DPR's `init_weights`: BERT's initial values for the selected leaves.

    Linear and Embedding weights are drawn from `N(0, std**2)`, LayerNorm weights become 1, and
    the biases of both become 0. Other layers stay. A layer is known by its module's type (nnx,
    equinox), or else by its leaves: a `kernel` or `weight` with two axes, an `embedding`, or a
    `scale` or `weight` with one axis. A leaf's draw depends on `key` and its name alone.

    Args:
        params: The model, or its parameters.
        key: A JAX random key.
        std: The standard deviation of the weights that are drawn.
        selector: The leaves to set: a pattern of names, a list of them, or a predicate.

    >>> layer = {"kernel": jnp.ones((64, 64)), "bias": jnp.ones(64)}
    >>> layer = init_weights(layer, jax.random.key(0))
    >>> round(float(layer["kernel"].std()), 2), float(layer["bias"].sum())
    (0.02, 0.0)
    """
    drawn = normal(std=std)

    def choose(layer: str, kind: Kind, field: str) -> Initializer | None:
        if field == "bias":
            return constant(0) if kind in ("linear", "layer_norm") else None
        return {"linear": drawn, "embedding": drawn, "layer_norm": constant(1)}.get(kind)

    return _redrawn(params, key, selector, choose)


def reset_parameters(params: PyTree, key: jax.Array, *, selector: Selector = "*") -> PyTree:
    """PyTorch's default values for the selected leaves, like each layer's `reset_parameters()`.

    Weights and biases of Linear and Conv layers are uniform within `1 / sqrt(fan_in)`, an
    Embedding is standard normal, and norms get weight 1 and bias 0. Layers are known as in
    `init_weights`, so in a plain dict a `weight` with two axes counts as a Linear's.

    Args:
        params: The model, or its parameters.
        key: A JAX random key.
        selector: The leaves to set: a pattern of names, a list of them, or a predicate.

    >>> layer = {"kernel": jnp.ones((256, 64)), "bias": jnp.ones(64)}
    >>> round(float(reset_parameters(layer, jax.random.key(0))["kernel"].std()), 3)
    0.036
    """
    leaves, typed = flatten(params), modules(params)

    def choose(layer: str, kind: Kind, field: str) -> Initializer:
        if kind == "embedding":
            return normal()
        if kind in ("layer_norm", "norm"):
            return constant(0 if field == "bias" else 1)
        prefix = f"{layer}." if layer else ""
        weight = "kernel" if f"{prefix}kernel" in leaves else "weight"
        fan_in = _fan_in(kind, weight, np.shape(leaves[prefix + weight]), typed.get(layer))
        return default_bias(max(fan_in, 1))  # the weight has the same distribution

    return _redrawn(params, key, selector, choose)


def _fan_in(kind: Kind, field: str, shape: tuple[int, ...], module: Any) -> int:
    """As torch counts it, which for a transposed convolution is by its outputs."""
    if is_instance(module, "flax.nnx", "LinearGeneral"):
        return int(math.prod(module.in_features))
    transposed = kind == "conv_transpose" and not getattr(module, "transpose_kernel", False)
    if field == "kernel":
        return math.prod(shape[:-2]) * shape[-1 if transposed else -2]
    groups: int = getattr(module, "groups", 1)
    return math.prod(shape[2:]) * (shape[0] // groups if transposed else shape[1])


def _redrawn(
    params: PyTree,
    key: jax.Array,
    selector: Selector,
    choose: Callable[[str, Kind, str], Initializer | None],
) -> PyTree:
    checks.key(key)
    leaves, kinds = flatten(params).select(selector).floating(), layer_kinds(params)
    values = {}
    for name, leaf in leaves.items():
        layer, _, field = name.rpartition(".")
        if layer not in kinds or field not in (*_WEIGHTS, "bias"):
            continue
        draw = choose(layer, kinds[layer], field)
        if draw is not None:
            leaf_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
            values[name] = placed_like(draw(leaf_key, np.shape(leaf), dtype_of(leaf)), leaf)
    return leaves.merge(values)
