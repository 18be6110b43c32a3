"""Known porting mistakes, each as a change to the reference's inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from functrain.parity._measure import best_factor, wide
from functrain.parity._rerun import Options, State, updated
from functrain.parity._trace import Array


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
    change: Callable[[int, Moment], Moment | None]
    """A step's inputs with the mistake made, or `None` if they cannot be known."""
    setting: str | None = None
    """The hyperparameter that it changes. Of several values that fit, the best is named."""


_USUAL: dict[str, Sequence[Any]] = {
    "weight_decay": (0.0, 1e-4, 1e-2, 0.1),
    "eps": tuple(10.0**-n for n in range(3, 13)),
    "betas": ((0.9, 0.999), (0.9, 0.99), (0.9, 0.98), (0.9, 0.95), (0.5, 0.999), (0.95, 0.999)),
    "momentum": (0.0, 0.9, 0.95, 0.99),
    "dampening": (0.0,),
    "alpha": (0.9, 0.99),
    "initial_accumulator_value": (0.0, 0.1),
    **dict.fromkeys(("amsgrad", "nesterov", "centered", "maximize"), (False, True)),
}
_OTHER_RULES = {
    "adamw": {"adam": "added to the gradient here, and decoupled there"},
    "adam": {"adamw": "decoupled here, and added to the gradient there"},
}


def suspects(history: Sequence[Moment], at: int) -> Iterator[Suspect]:
    """The simplest first. `history[at]` is the step at which the runs part."""
    now = history[at]
    options, rule = now.options, now.options["rule"]
    if now.grad is None and not now.skipped:
        yield Suspect(
            "gradients", "a missing gradient is skipped there and taken as zeros here", _zeros
        )
    if now.skipped:
        yield Suspect(
            "skip",
            "the step is skipped there and taken here",
            lambda i, m: replace(m, skipped=False),
        )
    yield from _rates(history, at)
    if np.array_equal(now.found, now.weight):
        yield Suspect(
            None, "it does not move here", lambda i, m: replace(m, grad=None) if i >= at else m
        )
    if abs(now.clip_factor - 1) > 1e-3:
        cause = (
            f"gradients are multiplied by {now.clip_factor:.4g} after backward there, "
            "as by clipping, and not here"
        )
        yield Suspect("gradients", cause, lambda i, m: _scaled(m, 1 / m.clip_factor))

    told = {k: v for k, v in now.found_options.items() if k in options and not _same(v, options[k])}
    told.pop("rule", None)
    for key, value in told.items():
        yield _setting(key, value, options)
    for other, how in _OTHER_RULES.get(rule, {}).items():
        change = {"rule": other, "decoupled_weight_decay": other == "adamw"}
        yield Suspect(None, f"weight decay is {how}", _with(change))
    if rule == "adamw":
        cause = "this is transformers' AdamW here, with eps before the bias correction"
        yield Suspect(None, cause, _with({"rule": "hf_adamw"}))
    for key, values in _USUAL.items():
        for value in values if key in options and (rule, key) != ("adafactor", "eps") else ():
            if not _same(value, options[key]):
                yield _setting(key, value, options)
    yield from _fitted(now)
    if len(told) > 1:
        yield Suspect(
            None, " and ".join(_setting(*item, options).cause for item in told.items()), _with(told)
        )


def _rates(history: Sequence[Moment], at: int) -> Iterator[Suspect]:
    rates = {moment.number: moment.options["lr"] for moment in history}

    def shifted(by: int) -> Callable[[int, Moment], Moment | None]:
        def change(i: int, moment: Moment) -> Moment | None:
            rate = rates.get(moment.number - by)
            return None if rate is None else _with({"lr": rate})(i, moment)

        return change

    if len(set(rates.values())) > 1:
        yield Suspect("rate", "the rate is one step late here", shifted(1))
        yield Suspect("rate", "the rate is one step early here", shifted(-1))
        first = history[0].options["lr"]
        yield Suspect("rate", f"the rate stays at {first:.4g} here", _with({"lr": first}))


def _fitted(now: Moment) -> Iterator[Suspect]:
    """Values that no list holds, from how the step depends on them."""

    def fit(change: Callable[[float], Moment], low: float, high: float) -> float:
        ends = (change(value) for value in (low, high))
        a, b = (wide(updated(m.options, m.weight, m.grad, m.state)[0]) for m in ends)
        return float(f"{low + (high - low) * best_factor([(b - a, wide(now.found) - a)]):.4g}")

    options = now.options
    if "weight_decay" in options:
        decay = fit(lambda value: _with({"weight_decay": value})(0, now), 0.0, 1.0)
        if decay > 0:
            yield _setting("weight_decay", float(f"{decay:.2g}"), options)
    factor = fit(lambda value: _with({"lr": value * options["lr"]})(0, now), 0.0, 1.0)
    if factor > 0:
        cause = f"the rate is {factor:g} times as large here"
        yield Suspect("rate", cause, lambda i, m: _with({"lr": factor * m.options["lr"]})(i, m))
    if now.backward_passes > 1:
        yield _scaled_gradients(now.backward_passes)
        yield _scaled_gradients(1 / now.backward_passes)


def _scaled_gradients(factor: float) -> Suspect:
    cause = f"gradients reach the optimizer {factor:.3g} times as large here"
    return Suspect("gradients", cause, lambda i, moment: _scaled(moment, factor))


def _setting(key: str, value: Any, options: Options) -> Suspect:
    label = "the rate" if key == "lr" else key.replace("_", " ")
    cause = f"{label} is {_text(value)} here and {_text(options[key])} there"
    return Suspect("rate" if key == "lr" else None, cause, _with({key: value}), key)


def _with(changes: Options) -> Callable[[int, Moment], Moment]:
    return lambda i, moment: replace(moment, options={**moment.options, **changes})


def _zeros(i: int, moment: Moment) -> Moment:
    return moment if moment.grad is not None else replace(moment, grad=np.zeros_like(moment.weight))


def _scaled(moment: Moment, factor: float) -> Moment:
    return moment if moment.grad is None else replace(moment, grad=wide(moment.grad) * factor)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return all(map(_same, a, b))
    both_numbers = isinstance(a, int | float) and isinstance(b, int | float)
    return math.isclose(a, b, rel_tol=1e-5) if both_numbers else bool(a == b)


def _text(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_text, value))})"
    if not isinstance(value, float):
        return str(value)
    return (
        np.format_float_scientific(value, 3, trim="-", exp_digits=1)
        if 0 < value < 1e-3
        else f"{value:.4g}"
    )
