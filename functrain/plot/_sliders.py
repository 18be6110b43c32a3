"""The arguments of an example call that the explorer lets its user change.

An example fits any run: its lengths are shares of the run's, and its rates shares of the run's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from functrain.interop.classes.expression import Expression


class RunScale(NamedTuple):
    length: int
    """How often the scheduler steps."""
    lr: float


@dataclass(frozen=True)
class Argument:
    """Stands for a value in a call. Arguments of one name have one value."""

    name: str

    def default(self, run: RunScale) -> object:
        raise NotImplementedError


@dataclass(frozen=True)
class Choice(Argument):
    options: tuple[str | bool, ...]

    def default(self, run: RunScale) -> str | bool:
        return self.options[0]


@dataclass(frozen=True)
class Milestones(Argument):
    shares: tuple[float, ...]

    def default(self, run: RunScale) -> list[int]:
        return [_share_of(run, share) for share in self.shares]


@dataclass(frozen=True)
class Slider(Argument):
    """A number that does not depend on the run. A typed one may lie beyond the slider's ends."""

    value: float
    least: float = 0
    most: float = 1
    step: float = 0.01

    def default(self, run: RunScale) -> float:
        return self.value

    def stops(self, run: RunScale) -> list[float]:
        """The values at which the slider can stand, in rising order."""
        count = round((self.most - self.least) / self.step)
        return [round(self.least + index * self.step, 10) for index in range(count + 1)]


@dataclass(frozen=True)
class Count(Slider):
    """A whole number, such as that of the cycles."""

    step: float = 1


@dataclass(frozen=True)
class Steps(Slider):
    """A number of the scheduler's steps. `value` is a share of the run."""

    least: float = 1

    def default(self, run: RunScale) -> int:
        return _share_of(run, self.value)

    def stops(self, run: RunScale) -> list[float]:
        even = np.linspace(1, run.length, 101)
        short = np.geomspace(1, max(run.length / 100, 1), 20)  # as a warm-up often is
        rounded = {round(_digits(steps, 2)) for steps in [*short, *even]}
        inside = {steps for steps in rounded if steps < run.length}
        return sorted({int(self.least), *inside, run.length})


@dataclass(frozen=True)
class Rate(Slider):
    """A rate. `value`, `least` and `most` are shares of the run's rate."""

    def default(self, run: RunScale) -> float:
        return _digits(self.value * run.lr, 12)

    def stops(self, run: RunScale) -> list[float]:
        return [_digits(share * run.lr, 12) for share in super().stops(run)]


@dataclass(frozen=True)
class Decay(Slider):
    """What each step multiplies the rate by. `value` is the share that is left after the run."""

    least: float = 0.01

    def default(self, run: RunScale) -> float:
        return _factor_per_step(self.value, run)

    def stops(self, run: RunScale) -> list[float]:
        return sorted({_factor_per_step(share, run) for share in super().stops(run)})


LR = Argument("lr")
"""Stands for the run's rate."""
LENGTH = Argument("length")
"""Stands for the run's length."""


def arguments_in(value: object) -> dict[str, Argument]:
    """The arguments of a call, by name, apart from the run's rate and length."""
    if isinstance(value, Argument) and value not in (LR, LENGTH):
        return {value.name: value}
    if isinstance(value, Expression):
        return arguments_in([*value.arguments, *value.keywords.values()])
    found = {}
    if isinstance(value, list):
        for item in value:
            found.update(arguments_in(item))
    return found


def call_for(example: Expression, run: RunScale, **chosen: object) -> Expression:
    """`example` with a value for each argument: the chosen one, or else one that fits `run`."""
    values = {name: argument.default(run) for name, argument in arguments_in(example).items()}
    values |= {LR.name: run.lr, LENGTH.name: run.length, **chosen}

    def fill(argument: object) -> object:
        if isinstance(argument, Argument):
            return values[argument.name]
        if isinstance(argument, Expression):
            return argument.map(fill)
        if isinstance(argument, list):
            return [fill(item) for item in argument]
        return argument

    return example.map(fill)


def _share_of(run: RunScale, share: float) -> int:
    return max(round(share * run.length), 1)


def _factor_per_step(share_left: float, run: RunScale) -> float:
    loss_per_step = -math.expm1(math.log(share_left) / run.length)
    return round(1 - _digits(loss_per_step, 2), 14)


def _digits(number: float, count: int) -> float:
    return float(f"{number:.{count}g}")
