"""Which kind of layer a leaf belongs to: by its module's type, or else by names."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, TypeAlias

import jax
import numpy as np

from functrain._base.types import PyTree
from functrain._trees.leaves import flatten, is_box, is_instance, path_name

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
_OTHER_NORM_NAME = re.compile(r"(batch|group|instance|rms)_?norm|^bn_?\d*$", re.IGNORECASE)


def modules(tree: PyTree) -> dict[str, Any]:
    """The nnx and equinox modules in `tree`, by name."""
    return {
        path_name(path): node
        for path, node in _nodes(tree, ())
        if is_instance(node, "flax.nnx", "Module") or is_instance(node, "equinox", "Module")
    }


def layer_kinds(tree: PyTree) -> dict[str, Kind]:
    """The kind of each layer that can be told, by the name of the layer."""
    fields: dict[str, dict[str, Any]] = {}
    for name, leaf in flatten(tree).items():
        layer, _, field = name.rpartition(".")
        fields.setdefault(layer, {})[field] = leaf
    typed = modules(tree)
    kinds = {
        layer: _kind_of_module(typed[layer]) if layer in typed else _kind_of_names(layer, leaves)
        for layer, leaves in fields.items()
    }
    return {layer: kind for layer, kind in kinds.items() if kind}


def is_kernel(name: str) -> bool:
    """Whether the leaf is in flax's layout, `(*window, inputs, outputs)`."""
    return name.rpartition(".")[2] == "kernel"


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


def _kind_of_names(layer: str, leaves: Mapping[str, Any]) -> Kind | None:
    if "embedding" in leaves:
        return "embedding"
    weight = next((leaves[key] for key in ("kernel", "weight", "scale") if key in leaves), None)
    if weight is None or np.ndim(weight) == 0:
        return None
    if "scale" not in leaves and np.ndim(weight) > 1:
        if np.ndim(weight) == 2:
            return "linear"
        return "conv_transpose" if LINEN_CONV_TRANSPOSE.search(layer) else "conv"
    has_statistics = "mean" in leaves or "running_mean" in leaves
    is_other_norm = has_statistics or _OTHER_NORM_NAME.search(layer.rpartition(".")[2])
    return "norm" if is_other_norm else "layer_norm"
