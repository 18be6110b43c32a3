"""Averaged weights, in both directions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from functrain._core.types import HostArray, PyTree, Shape
from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain.interop._matching import check_state_dict
from functrain.interop._weights import export_weights, import_strictly, import_weights


def import_ema(
    state_dict: Mapping[str, Any],
    like: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
    order: Sequence[str] | None = None,
) -> PyTree:
    """`import_weights` for an average.

    Args:
        state_dict: That of a copy of the model, of torch's `AveragedModel`, or of diffusers'
            `EMAModel`. The last holds the parameters alone, as a list without names.
        like: The tree to fill.
        mapping: As for `import_weights`.
        ties: As for `import_weights`.
        order: For an `EMAModel`, torch's names in the order of `model.parameters()`. It is not
            needed if no two tensors have the same shape. Leaves that it does not name, such as
            buffers, stay as they are in `like`.

    >>> import_ema({"n_averaged": 3, "module.bias": np.ones(1)}, {"bias": jnp.zeros(1)})
    {'bias': Array([1.], dtype=float32)}
    """
    check_state_dict(state_dict)
    if isinstance(state_dict.get("shadow_params"), list | tuple):
        return _import_list(state_dict["shadow_params"], like, mapping, ties, order)
    weights = dict(state_dict)
    if "n_averaged" in weights and not Translation(like, mapping, ties).is_known("n_averaged"):
        del weights["n_averaged"]
    return import_weights(weights, like, mapping, ties=ties)


def export_ema(
    average: PyTree,
    mapping: NameMapping | None = None,
    *,
    ties: Mapping[str, str] | None = None,
    n_averaged: int | None = None,
) -> dict[str, HostArray]:
    """`export_weights` for an average.

    Args:
        average: The averaged weights.
        mapping: As for `export_weights`.
        ties: As for `export_weights`.
        n_averaged: If given, the result is the `state_dict` of an `AveragedModel` with this count.

    >>> list(export_ema({"bias": jnp.zeros(1)}, n_averaged=3))
    ['n_averaged', 'module.bias']
    """
    weights = export_weights(average, mapping, ties=ties)
    if n_averaged is None:
        return weights
    wrapped = {f"module.{name}": value for name, value in weights.items()}
    return {"n_averaged": np.array(n_averaged, np.int64), **wrapped}


_ASK_FOR_ORDER = "Pass order=[name for name, _ in model.named_parameters()], from the torch model."


def _import_list(
    tensors: Sequence[Any],
    like: PyTree,
    mapping: NameMapping | None,
    ties: Mapping[str, str] | None,
    order: Sequence[str] | None,
) -> PyTree:
    translation = Translation(like, mapping, ties)
    if order is None:
        order = _order_by_shapes([tuple(tensor.shape) for tensor in tensors], translation)
    if isinstance(order, str):
        raise TypeError(f"order must be a list of torch's parameter names, got {order!r}")
    if len(order) != len(tensors):
        raise ValueError(f"order has {len(order)} names, but shadow_params has {len(tensors)}")
    named = dict(zip(order, tensors, strict=True))
    if len(named) < len(order):
        repeated = next(name for name in order if order.count(name) > 1)
        raise ValueError(f"order names {repeated!r} twice")
    return import_strictly(named, translation, needs_every_leaf=False)


def _order_by_shapes(shapes: Sequence[Shape], translation: Translation) -> list[str]:
    """The only order in which the tensors can have these shapes."""
    by_shape: dict[Shape, list[str]] = {}
    for link in translation.links_of(translation.without_aliases(translation.links)):
        if link.packing.lacks_sizes:
            raise ValueError(
                f"shadow_params has no names, so the parts of {link.our_label} cannot be found "
                f"in it. {_ASK_FOR_ORDER}"
            )
        for name in link.first_names:
            if name.rpartition(".")[2] not in ("running_mean", "running_var"):
                by_shape.setdefault(translation.tensor_shape(name), []).append(name)
    for names in by_shape.values():
        if len(names) > 1:
            raise ValueError(
                f"shadow_params has no names, and {names[0]!r} and {names[1]!r} have the same "
                f"shape, so either could come first. {_ASK_FOR_ORDER}"
            )
    if sorted(shapes) != sorted(by_shape):
        raise ValueError(
            f"shadow_params has no names, and its {len(shapes)} tensors do not have the shapes of "
            f"the {len(by_shape)} that are here. {_ASK_FOR_ORDER}"
        )
    return [by_shape[shape][0] for shape in shapes]
