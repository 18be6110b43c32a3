"""`explorer`."""

import html
import itertools
import math
import warnings
from collections.abc import Callable, Iterable

import numpy as np

from functrain import schedules
from functrain._core import checks
from functrain._core.typed_numbers import read_whole
from functrain._core.types import Schedule
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.sources import read_run
from functrain.plot._curves import rates_at
from functrain.plot._explorer import counterpart
from functrain.plot._explorer.catalog import EXAMPLES
from functrain.plot._explorer.chart import Chart, Curve
from functrain.plot._explorer.controls import (
    ArgumentControl,
    RunControls,
    Timeline,
    Widget,
    control,
    row,
    show_if,
    widgets,
)
from functrain.plot._explorer.start import Checkpoint, Start, Written, from_checkpoint, peak_of
from functrain.plot._sliders import RunScale, arguments_in, call_for

_OWN = "your run"
_EPOCHS = 100
_WARMUPS = ("warmup_steps", "num_warmup_steps", "warmup_t")
_TORCH_STEPS = 100_000  # torch takes them one by one, in about a second
_LONGEST_TABLE = 5_000_000
_CHOSEN_COLOR = "#1f77b4"
_OTHER_COLORS = ("#ff7f0e", "#2ca02c", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#17becf")
_HINT = "Drag across the picture to zoom, and double-click it to see the whole run."


def explorer(
    checkpoint: Checkpoint | None = None,
    *,
    lr: float | None = None,
    total_steps: int | None = None,
    steps_per_epoch: int | None = None,
    schedule: Schedule | None = None,
) -> Widget:
    """An ipywidgets panel that draws any schedule over your run, and gives its code to copy.

    The picture shows values under the pointer, and zooms. You can pin curves, and lay PyTorch's
    curve over the chosen one. It needs the `explorer` extra.

    Args:
        checkpoint: A PyTorch run, as for `interop.import_run`. The panel starts with that run's
            schedule, length and rate, and marks the step at which it stands.
        lr: The rate to start with.
        total_steps: The number of updates to start with.
        steps_per_epoch: How many updates make an epoch. With it, the panel counts in epochs.
        schedule: Your run's schedule, if there is no checkpoint or the file does not hold it.

    >>> explorer(lr=3e-4, total_steps=600_000)  # doctest: +SKIP
    >>> explorer("out/checkpoint-500")  # doctest: +SKIP
    """
    if steps_per_epoch is not None:
        steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, at_least=1)
    if total_steps is not None:
        total_steps = checks.integer("total_steps", total_steps, at_least=1)
    if schedule is not None:
        checks.function("schedule", schedule)
    run = None if checkpoint is None else read_run(checkpoint, needs_names=False)

    def start_for(epoch: int | None) -> Start:
        if run is not None:
            start = from_checkpoint(run, epoch, needs_length=total_steps is None)
        else:
            start = Start(total_steps=_EPOCHS * epoch, steps_per_epoch=epoch) if epoch else Start()
        start.total_steps = total_steps or start.total_steps
        if schedule is not None:
            start.own = [Written(_OWN, schedule, "# the schedule that you passed")]
            start.lr = peak_of(schedule, start.total_steps) or start.lr
        elif run is not None and not start.own:
            start.notes.append("If you have it as a function of the step, pass it as schedule=.")
        if lr is not None:
            start.lr = float(checks.number("lr", lr, above=0))
        return start

    return _Explorer(start_for(steps_per_epoch), None if run is None else start_for).panel


class _Explorer:
    def __init__(self, start: Start, read_again: Callable[[int | None], Start] | None) -> None:
        """`read_again` reads a checkpoint for another length of an epoch."""
        self._start, self._read_again, self._epoch = start, read_again, start.steps_per_epoch
        self._timeline = Timeline(start.total_steps)
        self._chosen: Written | None = None
        self._comparison: counterpart.Comparison | None = None
        self._torch_steps = _TORCH_STEPS
        self._pins: list[Written] = []
        self._controls_of: dict[str, dict[str, ArgumentControl]] = {}
        self._arguments: dict[str, ArgumentControl] = {}
        self._warmup = ""
        self._errors: list[str] = []
        self._notes: list[str] = []

        names = [_OWN, *EXAMPLES] if start.own or read_again else list(EXAMPLES)
        self._run = RunControls(self._update)
        self._run.fill(start.lr, start.total_steps, start.steps_per_epoch)
        self._name = control("Dropdown", "schedule", self._choose, width=445, options=names)
        self._argument_row = row()
        self._log = control("Checkbox", "log scale", self._draw, width=100, indent=False)
        self._torch = control("Checkbox", "PyTorch's curve", self._update, width=140, indent=False)
        self._step = control("Text", "rate at step", self._draw)
        self._pin_button = widgets().Button(description="Pin")
        self._pin_button.on_click(self._pin)
        self._clear_button = widgets().Button(description="Clear pins")
        self._clear_button.on_click(self._clear_pins)
        self._more_button = widgets().Button(
            description="Compare more steps", layout={"width": "max-content"}
        )
        self._more_button.on_click(self._compare_more)
        self._chart = Chart(self._draw)
        self._problems, self._remarks, self._code = (widgets().HTML() for _ in range(3))
        self.panel = widgets().VBox(
            [
                self._run.widget,
                self._name,
                self._argument_row,
                self._problems,
                self._chart.widget,
                row(self._log, self._torch, self._pin_button, self._clear_button, self._step),
                self._remarks,
                self._more_button,
                self._code,
            ],
            layout={"max_width": "780px"},
        )
        self._choose()

    def _choose(self) -> None:
        name = self._name.value
        # A typed warm-up belongs to the run, whatever a library calls it.
        for box in self._warmup_boxes():
            self._warmup = box.value
        if name not in self._controls_of:
            arguments = arguments_in(EXAMPLES.get(name))
            self._controls_of[name] = {
                key: ArgumentControl(argument, self._update) for key, argument in arguments.items()
            }
        self._arguments = self._controls_of[name]
        self._argument_row.children = [one.widget for one in self._arguments.values()]
        self._run.lock_lr(name == _OWN)
        for box in self._warmup_boxes():
            box.value = self._warmup
        self._update()

    def _warmup_boxes(self) -> list[Widget]:
        return [one.box for name, one in self._arguments.items() if name in _WARMUPS]

    def _update(self, torch_steps: int | None = None) -> None:
        """Make the schedule that the controls describe, and draw it."""
        self._chosen, self._comparison, self._errors, self._notes = None, None, [], []
        self._torch_steps = torch_steps or _TORCH_STEPS
        # What a widget's callback raises or warns of never reaches the notebook's page.
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                self._follow_epoch()
                self._timeline = self._run.timeline()
                if self._name.value != _OWN:
                    self._chosen = self._read_chosen()
            self._notes += [str(warning.message) for warning in caught]
            if self._torch.value:
                self._notes.append(self._compare())
        except Exception as error:
            self._chosen, self._errors = None, [_message(error)]
        self._draw()

    def _follow_epoch(self) -> None:
        epoch = self._run.steps_per_epoch()
        if self._read_again is not None and epoch != self._epoch:
            start = self._start = self._read_again(epoch)
            self._epoch = start.steps_per_epoch
            self._run.fill(start.lr, start.total_steps, start.steps_per_epoch)

    def _read_chosen(self) -> Written:
        name, steps_per_tick = self._name.value, self._timeline.steps_per_tick
        run = RunScale(math.ceil(self._timeline.steps / steps_per_tick), self._run.lr())
        if name == "multiplicative_lr" and run.length > _LONGEST_TABLE:
            raise ValueError(
                f"{name} calls its function for each step, so the explorer draws it for at most "
                f"{_LONGEST_TABLE:,} steps"
            )
        values = {key: one.value_for(run) for key, one in self._arguments.items()}
        if any(values.get(key, 0) > run.length for key in _WARMUPS):
            self._notes.append("The warm-up is longer than the run, so it does not end.")
        call = call_for(EXAMPLES[name], run, **values)
        if steps_per_tick > 1:
            call = Expression(schedules.per_epoch, call, steps_per_epoch=steps_per_tick)
        return Written(name, call.build(), call.source(), call)

    def _compare(self) -> str:
        written = self._chosen or next(iter(self._start.own), None)
        if written is None or written.call is None:
            return "There is no PyTorch curve, since your run's own scheduler is not at hand."
        try:
            self._comparison = counterpart.compare(
                written.call, written.schedule, self._timeline.steps, self._torch_steps
            )
        except counterpart.NoCounterpart as reason:
            return f"There is no PyTorch curve. {reason}"
        return self._comparison.words

    def _draw(self) -> None:
        errors, remarks = list(self._errors), []
        self._chart.position = self._start.position
        try:
            remarks = self._chart.draw(self._curves(), self._timeline, self._log.value)
        except Exception as error:
            self._chosen, self._comparison = None, None
            errors.append(_message(error))
            self._chart.draw([], self._timeline, self._log.value)
        try:
            remarks += self._rates_at_step()
        except Exception as error:
            errors.append(_message(error))

        red = "color: var(--jp-error-color1, crimson); font-weight: bold"
        self._problems.value = _paragraphs(errors, red)
        self._remarks.value = _paragraphs([*self._start.notes, *self._notes, *remarks] or [_HINT])
        self._code.value = _code(self._shown(), is_named=bool(self._pins or self._start.own))
        self._pin_button.disabled = self._chosen is None
        self._clear_button.disabled = not self._pins
        show_if(self._more_button, self._comparison is not None and self._comparison.can_go_on)

    def _shown(self) -> list[Written]:
        chosen = [] if self._chosen is None else [self._chosen]
        return [*chosen, *self._start.own, *self._pins]

    def _curves(self) -> list[Curve]:
        curves = []
        others = [*self._start.own, *self._pins]
        for written, color in zip(others, itertools.cycle(_OTHER_COLORS)):
            curves.append(Curve(written.label, written.schedule, color))
        if self._chosen is not None:
            curves.append(Curve(self._chosen.label, self._chosen.schedule, _CHOSEN_COLOR))
        if self._comparison is not None:
            curves.append(Curve("PyTorch", self._comparison.rates, "#d62728", dash="dot"))
        return curves

    def _rates_at_step(self) -> list[str]:
        if not self._step.value.strip():
            return []
        step = read_whole("the step", self._step.value)
        if not 0 <= step < self._timeline.steps:
            raise ValueError(f"the run has steps 0 to {self._timeline.steps - 1:,}, got {step:,}")
        lines = []
        for written in self._shown():
            (rate,) = rates_at(written.schedule, np.array([step]))
            lines.append(f"At step {step:,}, the rate of {written.label} is {rate:.7g}.")
        return lines

    def _pin(self, _: object) -> None:
        if self._chosen is None:
            return
        written = self._chosen
        if all(pin.source != written.source for pin in self._pins):
            label = f"pin {len(self._pins) + 1}: {written.label}"
            self._pins.append(written._replace(label=label))
        self._draw()

    def _clear_pins(self, _: object) -> None:
        self._pins.clear()
        self._draw()

    def _compare_more(self, _: object) -> None:
        self._more_button.disabled = True  # until torch has taken its steps
        self._update(10 * self._torch_steps)
        self._more_button.disabled = False


def _message(error: Exception) -> str:
    if isinstance(error, ValueError | TypeError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def _paragraphs(texts: Iterable[str], style: str = "") -> str:
    return "".join(
        f'<div style="line-height: 1.5; {style}">{html.escape(text)}</div>' for text in texts
    )


def _code(shown: list[Written], is_named: bool) -> str:
    """Blocks that cannot be edited, and that one click selects."""
    blocks = []
    for written in shown:
        source = f"# {written.label}\n{written.source}" if is_named else written.source
        style = (
            "user-select: all; line-height: 1.4; margin: 4px 0; padding: 6px; "
            "white-space: pre-wrap; background: var(--jp-layout-color2, #eee)"
        )
        blocks.append(f'<pre style="{style}">{html.escape(source)}</pre>')
    return "".join(blocks)
