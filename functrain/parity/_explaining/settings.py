"""Hyperparameters that differ between two runs, and the words for them."""

import math
from typing import Any

import numpy as np

from functrain.parity._measure import norm, wide
from functrain.parity._rerun import error_along_weight, update_excess
from functrain.parity._trace import Array, Options

# Each of these changes nothing while the one beside it is zero on both sides.
_NEEDS = {"decoupled_weight_decay": "weight_decay", "dampening": "momentum", "nesterov": "momentum"}


def differing_settings(expected: Options, found: Options) -> dict[str, Any]:
    """The port's value of each hyperparameter that both have, and that differs."""
    differing = {}
    for key, value in found.items():
        if key == "rule" or key not in expected or is_same(value, expected[key]):
            continue
        if key in _NEEDS and not expected.get(_NEEDS[key]) and not found.get(_NEEDS[key]):
            continue
        if key == "adjust_lr_fn" and {value, expected[key]} == {None, "original"}:
            continue
        differing[key] = value
    return differing


def is_same(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        # `None` in a pair, as in Adafactor's eps, stands for a number that depends on the dtype.
        return all(x is None or y is None or is_same(x, y) for x, y in zip(a, b, strict=False))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.isclose(a, b, rel_tol=1e-5)
    return a == b


def setting_cause(key: str, value: object, options: Options) -> str:
    label = "the rate" if key == "lr" else key.replace("_", " ")
    return f"{label} is {_text(value)} here and {_text(options[key])} there"


def decay_cause(options: Options, start: Array, expected: Array, found: Array) -> str | None:
    """Another decoupled decay, if that alone turns the reference's update into the port's."""
    if options.get("rule") not in ("muon", "adafactor") or not options["lr"]:
        return None
    share, _, _ = error_along_weight(start, expected, found)
    mended = (wide(expected) + share * wide(start)).astype(expected.dtype)
    if update_excess(options, start, mended, found, norm(wide(expected) - wide(start))) > 1:
        return None
    change = -share / options["lr"]
    decay = options["weight_decay"] + change
    if abs(decay) < 0.02 * abs(change):  # the fit is no finer
        decay = 0.0
    return setting_cause("weight_decay", float(f"{decay:.2g}"), options) if decay >= 0 else None


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    if not isinstance(value, float):
        return str(value)
    if 0 < value < 1e-3:
        return np.format_float_scientific(value, 3, trim="-", exp_digits=1)
    return f"{value:.6g}" if 0.999 < value < 1 else f"{value:.4g}"
