"""Known porting mistakes, each as a change to the reference's inputs.

One is named only if the reference's optimizer, with that mistake made, takes the port's steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from functrain.parity._judging.rerun import error_along_weight, rerun_update, update_excess
from functrain.parity._measure import Explanation, best_factor, norm, wide
from functrain.parity._trace import Array, Options, State

# Each of these changes nothing while the one beside it is zero on both sides.
_NEEDS = {"decoupled_weight_decay": "weight_decay", "dampening": "momentum", "nesterov": "momentum"}


@dataclass(frozen=True)
class LeafStep:
    """One leaf at one step: the reference's inputs, and what the port made of them."""

    number: int
    options: Options
    weight: Array
    grad: Array | None
    state: State
    found: Array
    found_options: Options
    clip_factor: float
    backward_passes: int
    skipped: bool


class Suspect(NamedTuple):
    quantity: str | None
    """The quantity at fault, if it is not the one that showed the difference."""
    cause: str
    change: Callable[[LeafStep], LeafStep | None]
    """A step's inputs with the mistake made, or `None` if they cannot be known."""
    setting: str | None = None
    """The hyperparameter that it changes. Of several values that fit, the best is named."""


_USUAL: dict[str, Sequence[object]] = {
    "weight_decay": (0.0, 1e-4, 1e-2, 0.1),
    "eps": tuple(10.0**-n for n in range(3, 13)),
    "betas": ((0.9, 0.999), (0.9, 0.99), (0.9, 0.98), (0.9, 0.95), (0.5, 0.999), (0.95, 0.999)),
    "momentum": (0.0, 0.9, 0.95, 0.99),
    "dampening": (0.0,),
    "alpha": (0.9, 0.99),
    "initial_accumulator_value": (0.0, 0.1),
    **dict.fromkeys(("amsgrad", "nesterov", "centered", "maximize"), (False, True)),
}


def proven_mistake(history: Sequence[LeafStep], at: int) -> Explanation | None:
    """The simplest mistake that fits every step. `history[at]` is where the runs part."""
    unchanged = Suspect(None, "", lambda moment: moment)
    # If the kept elements show no difference, any suspect that changes nothing would pass.
    if math.isfinite(_misfit(unchanged, history)):
        return None
    best, least = None, math.inf
    for suspect in _suspects(history, at):
        if best is not None and (best.setting is None or suspect.setting != best.setting):
            continue
        misfit = _misfit(suspect, history)
        if misfit < least / 2:
            best, least = suspect, misfit
    return None if best is None else Explanation(best.cause, best.quantity)


def _misfit(suspect: Suspect, history: Sequence[LeafStep]) -> float:
    """How far the reference, with this mistake made, is from the port; infinite if too far."""
    state = (suspect.change(history[0]) or history[0]).state
    errors, size = [], 0.0
    for recorded in history:
        changed = suspect.change(recorded)
        moment = changed or recorded
        grad = None if moment.skipped else moment.grad
        try:
            weight, state = rerun_update(moment.options, moment.weight, grad, state)
        except ValueError:  # not a valid combination of options
            return math.inf
        if changed is None:
            continue
        last, size = size, norm(np.nan_to_num(wide(weight) - wide(moment.weight)))
        if update_excess(moment.options, moment.weight, weight, moment.found, max(size, last)) > 1:
            return math.inf
        errors.append(norm(np.nan_to_num(wide(weight) - wide(moment.found))))
    return sum(errors) if len(errors) >= min(2, len(history)) else math.inf


def _suspects(history: Sequence[LeafStep], at: int) -> Iterator[Suspect]:
    """The simplest first."""
    now = history[at]
    told = differing_settings(now.options, now.found_options)
    yield from _steps_not_taken(now)
    yield from _rates(history)
    yield from _lost_inputs(history[0], now)
    for key, value in told.items():
        yield _setting(key, value, now.options)
    yield from _other_rules(now.options["rule"])
    yield from _usual_settings(now.options)
    yield from _fitted(now)
    if len(told) > 1:
        causes = [setting_cause(key, value, now.options) for key, value in told.items()]
        yield Suspect(None, " and ".join(causes), _with(told))


def _steps_not_taken(now: LeafStep) -> Iterator[Suspect]:
    if now.skipped:
        cause = "the step is skipped there and taken here"
        yield Suspect("skip", cause, lambda moment: replace(moment, skipped=False))
    elif now.grad is None:
        cause = "a missing gradient is skipped there and taken as zeros here"
        yield Suspect("gradients", cause, _zeros_for_none)


def _rates(history: Sequence[LeafStep]) -> Iterator[Suspect]:
    rates = {moment.number: moment.options["lr"] for moment in history}

    def shifted(moment: LeafStep, by: int) -> LeafStep | None:
        rate = rates.get(moment.number - by)
        return None if rate is None else _with({"lr": rate})(moment)

    if len(set(rates.values())) > 1:
        yield Suspect("rate", "the rate is one step late here", partial(shifted, by=1))
        yield Suspect("rate", "the rate is one step early here", partial(shifted, by=-1))
        first = history[0].options["lr"]
        yield Suspect("rate", f"the rate stays at {first:.4g} here", _with({"lr": first}))


def _lost_inputs(first: LeafStep, now: LeafStep) -> Iterator[Suspect]:
    def stopped(moment: LeafStep) -> LeafStep:
        return replace(moment, grad=None) if moment.number >= now.number else moment

    def unclipped(moment: LeafStep) -> LeafStep:
        return _scaled(moment, 1 / moment.clip_factor)

    if np.array_equal(now.found, now.weight):
        yield Suspect(None, "it does not move here", stopped)
    if abs(now.clip_factor - 1) > 1e-3:
        cause = (
            f"gradients are multiplied by {now.clip_factor:.4g} after backward there, "
            "as by clipping, and not here"
        )
        yield Suspect("gradients", cause, unclipped)
    if first.state and first.number == now.number:
        cause = "the optimizer's state starts afresh here, and is in mid-run there"
        yield Suspect("initial optimizer state", cause, lambda moment: replace(moment, state={}))


def _other_rules(rule: str) -> Iterator[Suspect]:
    if rule == "adam":
        cause = "weight decay is decoupled here, and added to the gradient there"
        yield Suspect(None, cause, _with({"rule": "adamw", "decoupled_weight_decay": True}))
    if rule == "adamw":
        cause = "weight decay is added to the gradient here, and decoupled there"
        yield Suspect(None, cause, _with({"rule": "adam", "decoupled_weight_decay": False}))
        cause = "this is transformers' AdamW here, with eps before the bias correction"
        yield Suspect(None, cause, _with({"rule": "hf_adamw"}))


def _usual_settings(options: Options) -> Iterator[Suspect]:
    for key, values in _USUAL.items():
        if key not in options or (key == "eps" and isinstance(options[key], tuple)):
            continue
        for value in values:
            if not _is_same(value, options[key]):
                yield _setting(key, value, options)


def _fitted(now: LeafStep) -> Iterator[Suspect]:
    """Values that no list holds, from how the step depends on them."""

    def fit(key: str, unit: float) -> float:
        """The multiple of `unit` with which the step comes nearest to the port's."""
        without, _ = rerun_update({**now.options, key: 0.0}, now.weight, now.grad, now.state)
        with_unit, _ = rerun_update({**now.options, key: unit}, now.weight, now.grad, now.state)
        origin = wide(without)
        return best_factor([(wide(with_unit) - origin, wide(now.found) - origin)])

    if "weight_decay" in now.options:
        decay = float(f"{fit('weight_decay', 1.0):.2g}")
        if decay > 0:
            yield _setting("weight_decay", decay, now.options)
    rate = None if now.options.get("relative_step") else now.options["lr"]
    factor = 0.0 if rate is None else float(f"{fit('lr', rate):.4g}")
    if factor > 0:
        cause = f"the rate is {factor:g} times as large here"
        yield Suspect("rate", cause, partial(_with_rate_times, factor=factor))
    if now.backward_passes > 1:
        for factor in (now.backward_passes, 1 / now.backward_passes):
            cause = f"gradients reach the optimizer {factor:.3g} times as large here"
            yield Suspect("gradients", cause, partial(_scaled, factor=factor))


def _setting(key: str, value: object, options: Options) -> Suspect:
    quantity = "rate" if key == "lr" else None
    return Suspect(quantity, setting_cause(key, value, options), _with({key: value}), key)


def _with(changes: Options) -> Callable[[LeafStep], LeafStep]:
    return lambda moment: replace(moment, options={**moment.options, **changes})


def _with_rate_times(moment: LeafStep, factor: float) -> LeafStep:
    return _with({"lr": factor * moment.options["lr"]})(moment)


def _zeros_for_none(moment: LeafStep) -> LeafStep:
    return moment if moment.grad is not None else replace(moment, grad=np.zeros_like(moment.weight))


def _scaled(moment: LeafStep, factor: float) -> LeafStep:
    return moment if moment.grad is None else replace(moment, grad=wide(moment.grad) * factor)


def differing_settings(expected: Options, found: Options) -> dict[str, Any]:
    """The port's value of each hyperparameter that both have, and that differs."""
    differing = {}
    for key, value in found.items():
        if key == "rule" or key not in expected or _is_same(value, expected[key]):
            continue
        if key in _NEEDS and not expected.get(_NEEDS[key]) and not found.get(_NEEDS[key]):
            continue
        if key == "adjust_lr_fn" and {value, expected[key]} == {None, "original"}:
            continue
        differing[key] = value
    return differing


def _is_same(a: object, b: object) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        # `None` in a pair, as in Adafactor's eps, stands for a number that depends on the dtype.
        return all(x is None or y is None or _is_same(x, y) for x, y in zip(a, b, strict=False))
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
