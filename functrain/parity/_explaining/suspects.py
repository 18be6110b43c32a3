"""Known porting mistakes, each as a change to the reference's inputs.

One is named only if the reference's optimizer, with that mistake made, takes the port's steps.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from functrain.parity._explaining.settings import differing_settings, is_same, setting_cause
from functrain.parity._measure import Explanation, best_factor, norm, wide
from functrain.parity._rerun import update_excess, updated
from functrain.parity._trace import Array, Options, State


@dataclass(frozen=True)
class Moment:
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
    change: Callable[[Moment], Moment | None]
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


def proven_mistake(history: Sequence[Moment], at: int) -> Explanation | None:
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


def _misfit(suspect: Suspect, history: Sequence[Moment]) -> float:
    """How far the reference, with this mistake made, is from the port; infinite if too far."""
    state = (suspect.change(history[0]) or history[0]).state
    errors, size = [], 0.0
    for recorded in history:
        changed = suspect.change(recorded)
        moment = changed or recorded
        grad = None if moment.skipped else moment.grad
        try:
            weight, state = updated(moment.options, moment.weight, grad, state)
        except ValueError:  # not a valid combination of options
            return math.inf
        if changed is None:
            continue
        last, size = size, norm(np.nan_to_num(wide(weight) - wide(moment.weight)))
        if update_excess(moment.options, moment.weight, weight, moment.found, max(size, last)) > 1:
            return math.inf
        errors.append(norm(np.nan_to_num(wide(weight) - wide(moment.found))))
    return sum(errors) if len(errors) >= min(2, len(history)) else math.inf


def _suspects(history: Sequence[Moment], at: int) -> Iterator[Suspect]:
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


def _steps_not_taken(now: Moment) -> Iterator[Suspect]:
    if now.skipped:
        cause = "the step is skipped there and taken here"
        yield Suspect("skip", cause, lambda moment: replace(moment, skipped=False))
    elif now.grad is None:
        cause = "a missing gradient is skipped there and taken as zeros here"
        yield Suspect("gradients", cause, _zeros_for_none)


def _rates(history: Sequence[Moment]) -> Iterator[Suspect]:
    rates = {moment.number: moment.options["lr"] for moment in history}

    def shifted(moment: Moment, by: int) -> Moment | None:
        rate = rates.get(moment.number - by)
        return None if rate is None else _with({"lr": rate})(moment)

    if len(set(rates.values())) > 1:
        yield Suspect("rate", "the rate is one step late here", partial(shifted, by=1))
        yield Suspect("rate", "the rate is one step early here", partial(shifted, by=-1))
        first = history[0].options["lr"]
        yield Suspect("rate", f"the rate stays at {first:.4g} here", _with({"lr": first}))


def _lost_inputs(first: Moment, now: Moment) -> Iterator[Suspect]:
    def stopped(moment: Moment) -> Moment:
        return replace(moment, grad=None) if moment.number >= now.number else moment

    def unclipped(moment: Moment) -> Moment:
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
            if not is_same(value, options[key]):
                yield _setting(key, value, options)


def _fitted(now: Moment) -> Iterator[Suspect]:
    """Values that no list holds, from how the step depends on them."""

    def fit(key: str, unit: float) -> float:
        """The multiple of `unit` with which the step comes nearest to the port's."""
        without, _ = updated({**now.options, key: 0.0}, now.weight, now.grad, now.state)
        with_unit, _ = updated({**now.options, key: unit}, now.weight, now.grad, now.state)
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


def _with(changes: Options) -> Callable[[Moment], Moment]:
    return lambda moment: replace(moment, options={**moment.options, **changes})


def _with_rate_times(moment: Moment, factor: float) -> Moment:
    return _with({"lr": factor * moment.options["lr"]})(moment)


def _zeros_for_none(moment: Moment) -> Moment:
    return moment if moment.grad is not None else replace(moment, grad=np.zeros_like(moment.weight))


def _scaled(moment: Moment, factor: float) -> Moment:
    return moment if moment.grad is None else replace(moment, grad=wide(moment.grad) * factor)
