"""ELIAS's two bundles."""

from typing import Any, Literal, TypeAlias

import numpy as np

from functrain import optim as _optim
from functrain._core import checks
from functrain._core.types import Scalar, Selector
from functrain._mapping.entries import NameMapping
from functrain.bundles._by_tensors import ByTensors
from functrain.schedules import linear_warmup_decay

_RuleName: TypeAlias = Literal["adamw", "adam", "sgd"]
_ENCODER_PREFIXES = ("tf.", "WL_transform.", "bottleneck.")


def base(
    optim: _RuleName,
    lr: Scalar,
    total_steps: float,
    warmup: float = 0.1,
    *,
    weight_decay: Scalar = 0.01,
    no_decay: Selector | None = None,
    num_devices: int = 1,
    mapping: NameMapping | None = None,
) -> _optim.Optimizer:
    """ELIAS's `BaseOptimizerBundle`: one optimizer under a linear warm-up and decay.

    The peak rate is `lr * num_devices`, reached after `int(warmup * total_steps)` updates. Unless
    `no_decay` replaces the rule, a leaf does not decay if its name contains `bias`, `layernorm`
    or `layer_norm`, in any case, or if its shape is `(1,)`.

    Args:
        optim: The rule: `"adamw"`, `"adam"` or `"sgd"`.
        lr: The peak rate for one device.
        total_steps: The number of updates after which the rate is 0.
        warmup: The share of `total_steps` over which the rate rises.
        weight_decay: The rule's weight decay.
        no_decay: Selects the leaves that do not decay.
        num_devices: The rate is multiplied by it.
        mapping: The model's mapping, as for `interop.export_weights`. With it, the names and
            shapes that count are those of torch's tensors.

    >>> opt = base("adamw", 1e-4, total_steps=10_000)
    """
    checks.one_of("optim", optim, ("adamw", "adam", "sgd"))
    checks.number("total_steps", total_steps, above=0)
    checks.number("warmup", warmup, at_least=0, at_most=1)
    peak = checks.number("lr", lr, at_least=0) * checks.integer(
        "num_devices", num_devices, at_least=1
    )
    if no_decay is None:
        no_decay = ByTensors(mapping).selector(_is_bias_norm_or_single)
    optimizer: _optim.Optimizer = getattr(_optim, optim)(
        linear_warmup_decay(peak, int(warmup * total_steps), total_steps),
        weight_decay=weight_decay,
        no_decay=no_decay,
    )
    return optimizer


def elias(
    optim: _RuleName,
    lr: Scalar,
    lr_tf: Scalar,
    lr_wl: Scalar,
    num_labels: int,
    accumulation_steps: int,
    total_steps: float,
    warmup: float = 0.1,
    *,
    weight_decay: Scalar = 0.01,
    no_decay: Selector | None = None,
    num_devices: int = 1,
    mapping: NameMapping | None = None,
) -> _optim.Optimizer:
    """ELIAS's `EliasOptimizerBundle`: three groups, each a `base` bundle of its own.

    - `tf`, at `lr_tf`: names that start with `tf.`, `WL_transform.` or `bottleneck.`.
    - `wl`, at `lr_wl`: leaves with an axis within 1 of `num_labels`, and `A_nz_vals`.
    - `other`, at `lr`: the rest.

    `tf` steps on every call. The others sum their gradients and step on calls 0, k, 2k and so on,
    for `k = accumulation_steps`, with schedules over `total_steps / k`. A leading `params.` in a
    name, as linen has it, is ignored. Leaves of shape `(1,)` do decay here.

    Args:
        optim: The rule of each group: `"adamw"`, `"adam"` or `"sgd"`.
        lr: The peak rate of `other`, for one device.
        lr_tf: That of `tf`.
        lr_wl: That of `wl`.
        num_labels: The number of labels, by which the leaves of `wl` are known.
        accumulation_steps: The number of calls whose gradients `wl` and `other` sum.
        total_steps: The number of calls after which the rates are 0.
        warmup: The share of `total_steps` over which the rates rise.
        weight_decay: The rule's weight decay.
        no_decay: Selects the leaves that do not decay.
        num_devices: The rates are multiplied by it.
        mapping: As for `base`.

    >>> opt = elias("adamw", 0.01, 1e-4, 0.01, 670_091, accumulation_steps=10, total_steps=50_000)
    """
    for name, rate in (("lr_tf", lr_tf), ("lr_wl", lr_wl)):
        checks.number(name, rate, at_least=0)
    checks.number("total_steps", total_steps, above=0)
    labels = checks.integer("num_labels", num_labels, at_least=1)
    window = checks.integer("accumulation_steps", accumulation_steps, at_least=1)

    by_tensors = ByTensors(mapping)
    if no_decay is None:
        no_decay = by_tensors.selector(_is_bias_or_norm)

    def is_tf(name: str, leaf: Any) -> bool:
        return name.removeprefix("params.").startswith(_ENCODER_PREFIXES)

    def is_wl(name: str, leaf: Any) -> bool:
        has_label_axis = any(abs(size - labels) <= 1 for size in np.shape(leaf))
        return has_label_axis or name.removeprefix("params.").startswith("A_nz_vals")

    def is_other(name: str, leaf: Any) -> bool:
        return not (is_tf(name, leaf) or is_wl(name, leaf))

    def group(rate: Scalar, every: int) -> _optim.Optimizer:
        optimizer = base(
            optim,
            rate,
            total_steps / every,
            warmup,
            weight_decay=weight_decay,
            no_decay=no_decay,
            num_devices=num_devices,
        )
        return _optim.accumulate(optimizer, every, reduce="sum", first=1)

    return _optim.groups(
        {
            "tf": (by_tensors.selector(is_tf), group(lr_tf, 1)),
            "wl": (by_tensors.selector(is_wl), group(lr_wl, window)),
            "other": (by_tensors.selector(is_other), group(lr, window)),
        }
    )


def _is_bias_or_norm(name: str, leaf: Any) -> bool:
    return any(word in name.lower() for word in ("bias", "layernorm", "layer_norm"))


def _is_bias_norm_or_single(name: str, leaf: Any) -> bool:
    return _is_bias_or_norm(name, leaf) or np.shape(leaf) == (1,)
