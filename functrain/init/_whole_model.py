"""New values for all the layers of a model."""

import math
import zlib
from collections.abc import Callable

import jax
import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import dtype_of
from functrain._core.leaves import flatten
from functrain._core.placement import placed_like
from functrain._core.types import PyTree, Selector
from functrain._mapping.entries import NameMapping
from functrain.init._drawing import Initializer
from functrain.init._initializers import constant, default_bias, normal, uniform
from functrain.init._roles import Role, Roles


def init_weights(
    params: PyTree,
    key: jax.Array,
    *,
    std: float = 0.02,
    selector: Selector = "*",
    mapping: NameMapping | None = None,
) -> PyTree:
    """BERT's initial values for the selected leaves.

    Linear and Embedding weights are drawn from `N(0, std**2)`, LayerNorm weights become 1, and
    the biases of both become 0. Other layers stay. A layer is known by its module's type (nnx,
    equinox), or else by its leaves: a `kernel` or `weight` with two axes, an `embedding`, or a
    `scale` or `weight` with one axis. A leaf's draw depends on `key` and its name alone.

    Args:
        params: The model, or its parameters.
        key: A JAX random key.
        std: The standard deviation of the weights that are drawn.
        selector: The leaves to set: a pattern of names, a list of them, or a predicate.
        mapping: As for `interop.import_weights`. With it, a layer is known by torch's tensors,
            also where leaves are stacked, joined or split. Entries for other leaves are ignored.

    >>> layer = {"kernel": jnp.ones((64, 64)), "bias": jnp.ones(64)}
    >>> layer = init_weights(layer, jax.random.key(0))
    >>> round(float(layer["kernel"].std()), 2), float(layer["bias"].sum())
    (0.02, 0.0)
    """
    drawn = normal(std=std)

    def choose(role: Role) -> Initializer | None:
        if role.is_bias:
            return constant(0) if role.kind in ("linear", "layer_norm") else None
        return {"linear": drawn, "embedding": drawn, "layer_norm": constant(1)}.get(role.kind)

    return _redrawn(params, key, selector, mapping, choose)


def reset_parameters(
    params: PyTree, key: jax.Array, *, selector: Selector = "*", mapping: NameMapping | None = None
) -> PyTree:
    """PyTorch's default values for the selected leaves, like each layer's `reset_parameters()`.

    Weights and biases of Linear and Conv layers are uniform within `1 / sqrt(fan_in)`, an
    Embedding is standard normal, and norms get weight 1 and bias 0. Layers are known as in
    `init_weights`, so in a plain dict a `weight` with two axes counts as a Linear's. Leaves
    that `mapping` pairs with those of `nn.MultiheadAttention` get that class's own defaults.

    Args:
        params: The model, or its parameters.
        key: A JAX random key.
        selector: The leaves to set: a pattern of names, a list of them, or a predicate.
        mapping: As for `interop.import_weights`. With it, a layer is known by torch's tensors,
            also where leaves are stacked, joined or split. Entries for other leaves are ignored.

    >>> layer = {"kernel": jnp.ones((256, 64)), "bias": jnp.ones(64)}
    >>> round(float(reset_parameters(layer, jax.random.key(0))["kernel"].std()), 3)
    0.036
    """
    return _redrawn(params, key, selector, mapping, _default)


def _default(role: Role) -> Initializer:
    if role.kind == "embedding":
        return normal()
    if role.kind in ("layer_norm", "norm"):
        return constant(0 if role.is_bias else 1)
    if role.in_multihead_attention and role.is_bias:
        return constant(0)
    if role.is_attention_input:
        bound = math.sqrt(6 / sum(role.weight.checked_packing().part_shapes()[0]))  # Xavier's
        return uniform(-bound, bound)
    return default_bias(max(role.fan_in(), 1))  # the weight has the same distribution


def _redrawn(
    params: PyTree,
    key: jax.Array,
    selector: Selector,
    mapping: NameMapping | None,
    choose: Callable[[Role], Initializer | None],
) -> PyTree:
    checks.key(key)
    leaves, roles = flatten(params).select(selector).floating(), Roles(params, mapping)
    values = {}
    for name, leaf in leaves.items():
        role = roles.of(name)
        draw = None if role is None else choose(role)
        if draw is not None:
            leaf_key = jax.random.fold_in(key, zlib.crc32(name.encode()))
            values[name] = placed_like(draw(leaf_key, np.shape(leaf), dtype_of(leaf)), leaf)
    return leaves.merge(values)
