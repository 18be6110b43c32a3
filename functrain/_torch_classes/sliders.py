"""The numbers of an example call that the explorer lets its user change."""

from collections.abc import Mapping
from dataclasses import dataclass

from functrain._torch_classes.expression import Expression

STEPS = 1000
"""How long a run the examples are written for."""


@dataclass(frozen=True)
class Slider:
    """Stands for a number in a call. Sliders of one name move together."""

    name: str
    value: float
    least: float
    most: float
    step: float


LR = Slider("lr", 1.0, 1e-6, 1.0, 0.1)


@dataclass(frozen=True)
class TimesLR:
    """Stands for a multiple of the base rate."""

    factor: float | Slider


def steps(name: str, value: int, least: int = 1) -> Slider:
    return Slider(name, value, least, STEPS, 1)


def fraction(name: str, value: float, least: float = 0.01, most: float = 1) -> Slider:
    return Slider(name, value, least, most, 0.01)


def sliders_in(value: object) -> dict[str, Slider]:
    """The sliders of a call or of an argument, by name, apart from the base rate's."""
    if isinstance(value, Slider) and value is not LR:
        return {value.name: value}
    if isinstance(value, TimesLR):
        return sliders_in(value.factor)
    if isinstance(value, Expression):
        return sliders_in([*value.arguments, *value.keywords.values()])
    found = {}
    if isinstance(value, list):
        for item in value:
            found.update(sliders_in(item))
    return found


def with_numbers(example: Expression, positions: Mapping[str, float]) -> Expression:
    """`example` with a number for each slider: the one in `positions`, or else its own."""

    def fill(argument: object) -> object:
        if isinstance(argument, Slider):
            return _position(argument, positions)
        if isinstance(argument, TimesLR):
            return _rounded(_position(LR, positions) * _position(argument.factor, positions))
        if isinstance(argument, Expression):
            return argument.map(fill)
        if isinstance(argument, list):
            return [fill(item) for item in argument]
        return argument

    return example.map(fill)


def _position(number: float | Slider, positions: Mapping[str, float]) -> float:
    if isinstance(number, Slider):
        return _rounded(positions.get(number.name, number.value))
    return number


def _rounded(number: float) -> float:
    """0.3 for 0.30000000000000004, which is what a slider gives."""
    return number if isinstance(number, int) else float(f"{number:.6g}")
