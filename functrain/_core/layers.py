"""Which kind of layer a leaf belongs to: by its module's type, or else by names."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from functrain._core.leaves import is_box, is_instance, path_name
from functrain._core.types import PyTree, Shape

Kind: TypeAlias = Literal["linear", "conv", "conv_transpose", "embedding", "layer_norm", "norm"]

# Subclasses come before their parents.
_CLASS_KINDS: tuple[tuple[Kind, tuple[str, ...]], ...] = (
    ("conv_transpose", ("ConvTranspose",)),
    ("conv", ("Conv",)),
    ("linear", ("Linear", "LinearGeneral")),
    ("embedding", ("Embed", "Embedding")),
    ("layer_norm", ("LayerNorm",)),
    ("norm", ("BatchNorm", "GroupNorm", "InstanceNorm", "RMSNorm")),
)
LINEN_CONV_TRANSPOSE = re.compile(r"(^|\.)ConvTranspose_\d+$")
_ATTENTION = ("query", "key", "value", "out")
_OTHER_NORM_NAME = re.compile(r"(batch|group|instance|rms)_?norm|^bn_?\d*$", re.IGNORECASE)


def modules(tree: PyTree) -> dict[str, Any]:
    """The nnx and equinox modules in `tree`, by name."""
    return {
        path_name(path): node
        for path, node in _nodes(tree, ())
        if is_instance(node, "flax.nnx", "Module") or is_instance(node, "equinox", "Module")
    }


def layer_kind(layer: str, fields: Collection[str], rank: int, module: Any) -> Kind | None:
    """By the type of the layer's module, or else by its fields and the rank of torch's weight."""
    if module is not None:
        return _kind_of_module(module)
    if "embedding" in fields:
        return "embedding"
    if rank == 0:
        return None
    if "scale" not in fields and rank == 2:
        return "linear"
    if "scale" not in fields and rank > 2:
        return "conv_transpose" if LINEN_CONV_TRANSPOSE.search(layer) else "conv"
    has_statistics = "mean" in fields or "running_mean" in fields
    is_other_norm = has_statistics or _OTHER_NORM_NAME.search(layer.rpartition(".")[2])
    return "norm" if is_other_norm else "layer_norm"


def is_known_layer(module: Any) -> bool:
    return _kind_of_module(module) is not None


def is_kernel(name: str) -> bool:
    """Whether the leaf is in flax's layout, `(*window, inputs, outputs)`."""
    return name.rpartition(".")[2] == "kernel"


def input_axes(layer: str, leaves: Mapping[str, Any], module: Any, stacked: int = 0) -> int | None:
    """For a Linear with an axis for the heads, how many axes of its kernel are inputs.

    It is `None` for any other layer. The first `stacked` axes of each leaf do not count.
    """
    if is_instance(module, "flax.nnx", "LinearGeneral"):
        return len(module.in_features) + len(module.batch_axis)
    kernel, bias = (_shape_of(layer, field, leaves)[stacked:] for field in ("kernel", "bias"))
    if len(kernel) < 3 or _kind_of_module(module) is not None:
        return None
    parent, _, child = layer.rpartition(".")
    if child in _ATTENTION and _is_flax_attention(parent, leaves, stacked):
        return 2 if child == "out" else 1
    inputs = len(kernel) - len(bias)
    if len(bias) > 1 and inputs > 0 and kernel[inputs:] == bias and not _is_stack(kernel, bias):
        return inputs
    return None


def stacked_axes(layer: str, leaves: Mapping[str, Any], module: Any) -> int:
    """How many leading axes of the layer's leaves count layers, as far as that can be told.

    A module knows the axes of one layer. Without it, only a bias gives a stack away.
    """
    weight = _shape_of(layer, "kernel", leaves) or _shape_of(layer, "weight", leaves)
    kind = _kind_of_module(module)
    if is_instance(module, "flax.nnx", "LinearGeneral"):
        own_axes = len(module.batch_axis) + len(module.in_features) + len(module.out_features)
    elif kind == "linear":
        own_axes = 2
    elif kind in ("conv", "conv_transpose"):
        own_axes = 2 + np.size(module.kernel_size)
    else:
        return _stacked_axes_by_names(layer, leaves)
    return max(len(weight) - own_axes, 0)


def _stacked_axes_by_names(layer: str, leaves: Mapping[str, Any]) -> int:
    kernel, bias = (_shape_of(layer, field, leaves) for field in ("kernel", "bias"))
    parent, _, child = layer.rpartition(".")
    if child in _ATTENTION and len(kernel) >= 3:
        stacked = len(kernel) - 3
        if _is_flax_attention(parent, leaves, stacked):
            return stacked
    return len(bias) - 1 if _is_stack(kernel, bias) else 0


def _is_stack(kernel: Shape, bias: Shape) -> bool:
    return 1 < len(bias) < len(kernel) and bias == (*kernel[: len(bias) - 1], kernel[-1])


def _is_flax_attention(name: str, leaves: Mapping[str, Any], stacked: int) -> bool:
    """Three kernels of `(features, heads, size)`, and `out` of `(heads, size, features)`."""
    prefix = f"{name}." if name else ""
    kernels = [_shape_of(prefix + child, "kernel", leaves)[stacked:] for child in _ATTENTION]
    if any(len(kernel) != 3 for kernel in kernels):
        return False
    query, _, value, out = kernels
    out_bias = _shape_of(f"{prefix}out", "bias", leaves)[stacked:]
    return out[:2] == (query[1], value[2]) and len(out_bias) < 2


def _shape_of(layer: str, field: str, leaves: Mapping[str, Any]) -> Shape:
    """The empty shape if the layer has no such leaf."""
    shape: Shape = np.shape(leaves.get(f"{layer}.{field}" if layer else field, 0))
    return shape


def _nodes(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    yield path, node
    if is_box(node):
        return
    children, _ = jax.tree_util.tree_flatten_with_path(node, is_leaf=lambda x: x is not node)
    for key, child in children:
        if key:
            yield from _nodes(child, path + key)


def _kind_of_module(module: Any) -> Kind | None:
    for kind, classes in _CLASS_KINDS:
        if any(is_instance(module, p, c) for p in ("flax.nnx", "equinox.nn") for c in classes):
            return kind
    return None
