"""The boxes and sliders in which the user describes a run and a schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT
from functrain._core.extras import require
from functrain._core.typed_numbers import read_number, read_whole, read_wholes
from functrain.plot._sliders import (
    Argument,
    Choice,
    Count,
    Milestones,
    RunScale,
    Slider,
    Steps,
)

Widget: TypeAlias = Any
OnChange: TypeAlias = Callable[[], None]

_MOST_CYCLES = 10_000  # some schedules make a table with a row for each


def widgets() -> Any:
    return require("ipywidgets", "explorer")


def control(kind: str, name: str, on_change: OnChange, width: int = 250, **options: Any) -> Widget:
    """A labelled widget of ipywidgets' class `kind`."""
    if kind == "Text":
        options["continuous_update"] = False  # 6e5 must not be read as 6 on the way
    style, layout = {"description_width": "135px"}, {"width": f"{width}px", "max_width": "98%"}
    made = getattr(widgets(), kind)(description=name, style=style, layout=layout, **options)
    made.observe(lambda _: on_change(), "value")
    return made


def row(*children: Widget) -> Widget:
    return widgets().Box(children, layout={"flex_flow": "row wrap"})


def show_if(widget: Widget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"


class Timeline(NamedTuple):
    steps: int
    steps_per_epoch: int | None = None
    """None if the user counts in steps."""
    steps_per_tick: int = 1
    """How many updates make one step of the scheduler."""


class RunControls:
    """The run's length and rate, which stay when the schedule or the unit changes."""

    def __init__(self, on_change: OnChange) -> None:
        self._on_change, self._is_filling = on_change, False
        self._length = control("Text", "total_steps", self._change)
        self._lr = control("Text", "lr", self._change)
        self._unit = control("Dropdown", "count in", self._change, options=["steps", "epochs"])
        self._epoch = control("Text", "steps_per_epoch", self._change, placeholder="not known")
        self._tick = control(
            "Dropdown", "scheduler.step()", self._change, options=["every step", "every epoch"]
        )
        self.widget = row(self._length, self._lr, self._unit, self._epoch, self._tick)

    def fill(self, lr: float, total_steps: int, steps_per_epoch: int | None) -> None:
        self._is_filling = True
        self._length.description, self._length.value = "total_steps", str(total_steps)
        self._lr.value = repr(lr)
        self._epoch.value = str(steps_per_epoch or "")
        self._tick.value = "every epoch" if steps_per_epoch else "every step"
        self._unit.value = "epochs" if steps_per_epoch else "steps"
        self._is_filling = False

    def steps_per_epoch(self) -> int | None:
        return _positive(self._epoch) if self._epoch.value.strip() else None

    def timeline(self) -> Timeline:
        self._convert_length()
        tick = self._known_epoch() if self._tick.value == "every epoch" else 1
        shown = self._known_epoch() if self._unit.value == "epochs" else None
        return Timeline(self._steps(), shown, tick)

    def lr(self) -> float:
        return float(checks.number("lr", read_number("lr", self._lr.value), above=0))

    def lock_lr(self, is_locked: bool) -> None:
        self._lr.disabled = is_locked

    def _change(self) -> None:
        if not self._is_filling:
            self._on_change()

    def _known_epoch(self) -> int:
        epoch = self.steps_per_epoch()
        if epoch is None:
            raise ValueError("type steps_per_epoch, to count in epochs")
        return epoch

    def _steps(self) -> int:
        if self._length.description == "epochs":
            epochs = checks.number("epochs", read_number("epochs", self._length.value), above=0)
            steps = max(round(float(epochs) * self._known_epoch()), 1)
        else:
            steps = _positive(self._length)
        if steps > COUNT_LIMIT:
            raise ValueError(f"a run has at most {COUNT_LIMIT:,} steps, got {steps:,}")
        return steps

    def _convert_length(self) -> None:
        """Show the same length in the chosen unit, once the boxes allow that."""
        in_epochs = self._unit.value == "epochs"
        if in_epochs != (self._length.description == "epochs"):
            length = self._steps() / (self._known_epoch() if in_epochs else 1)
            was_filling, self._is_filling = self._is_filling, True
            self._length.description = "epochs" if in_epochs else "total_steps"
            self._length.value = f"{length:.12g}"
            self._is_filling = was_filling


def _positive(box: Widget) -> int:
    return checks.integer(box.description, read_whole(box.description, box.value), at_least=1)


class ArgumentControl:
    """One argument of a schedule. While its box is empty, its value follows the run."""

    def __init__(self, argument: Argument, on_change: OnChange) -> None:
        self._argument, self._on_change = argument, on_change
        self._stops: list[float] = []
        self._slider = None
        self._is_following = False  # whether the slider is being moved to a typed value
        if isinstance(argument, Choice):
            self.box = control("Dropdown", argument.name, on_change, options=argument.options)
        elif isinstance(argument, Milestones):
            self.box = control("Text", argument.name, on_change, width=374)
        else:
            self.box = control("Text", argument.name, on_change)
            self._slider = widgets().IntSlider(
                readout=False, continuous_update=False, layout={"width": "120px"}
            )
            self._slider.observe(self._slide, "value")
        self.widget = widgets().HBox([self.box, self._slider] if self._slider else [self.box])

    def value_for(self, run: RunScale) -> Any:
        argument = self._argument
        if isinstance(argument, Choice):
            return self.box.value
        value = argument.default(run)
        self.box.placeholder = str(value).strip("[]")
        if isinstance(argument, Slider):
            self._stops = argument.stops(run)
        if self.box.value.strip():
            value = self._typed()
        if isinstance(value, int | float):
            self._follow(value)
        return value

    def _typed(self) -> float | list[int]:
        name, text = self._argument.name, self.box.value
        if isinstance(self._argument, Milestones):
            return read_wholes(name, text)
        if isinstance(self._argument, Steps):
            return read_whole(name, text)
        if isinstance(self._argument, Count):
            return int(checks.number(name, read_whole(name, text), at_most=_MOST_CYCLES))
        return read_number(name, text)

    def _follow(self, value: float) -> None:
        assert self._slider is not None
        self._is_following = True
        self._slider.max = len(self._stops) - 1
        self._slider.value = int(np.abs(np.array(self._stops) - value).argmin())
        self._is_following = False

    def _slide(self, change: dict[str, Any]) -> None:
        if self._stops and not self._is_following:
            self.box.value = str(self._stops[change["new"]])
