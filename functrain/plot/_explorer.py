"""Sliders for every schedule, in a notebook."""

import importlib.util
import io
import sys
from typing import Any

from functrain._base.extras import require
from functrain._base.types import Schedule
from functrain._torch_classes.expression import Expression
from functrain._torch_classes.schedulers import STEP_SCHEDULES
from functrain._torch_classes.sliders import STEPS, Slider, sliders_in, with_numbers
from functrain.plot._counterpart import has_torch_class, torch_scheduler
from functrain.plot._schedules import schedules

_LABELS = {"description_width": "9em"}
_WIDTH = "360px"


def explorer() -> Any:
    """An ipywidgets panel: pick a schedule, move its sliders, pin curves, and copy the code.

    Where torch is installed and has that scheduler, its curve can be laid over. It needs the
    `notebooks` extra.

    >>> explorer()  # doctest: +SKIP
    """
    return _Explorer(require("ipywidgets", "notebooks")).panel


class _Explorer:
    def __init__(self, widgets: Any) -> None:
        self._widgets = widgets
        self._pinned: dict[str, Schedule] = {}
        self._sliders: dict[str, Any] = {}
        self._name = widgets.Dropdown(
            options=list(STEP_SCHEDULES), description="schedule", style=_LABELS
        )
        self._lr = widgets.FloatLogSlider(
            1e-3, min=-6, max=0, step=0.1, description="lr", style=_LABELS, continuous_update=False
        )
        self._log = widgets.Checkbox(description="log scale", indent=False)
        self._torch = widgets.Checkbox(description="lay PyTorch's over it", indent=False)
        pin, clear = widgets.Button(description="Pin"), widgets.Button(description="Clear pins")
        self._slider_box = widgets.VBox()
        self._image = widgets.Image(format="png", layout={"max_width": "100%"})
        self._code = widgets.Textarea(
            description="code", rows=2, layout={"width": "95%"}, style=_LABELS
        )
        controls = [
            self._name,
            self._lr,
            self._slider_box,
            self._log,
            self._torch,
            widgets.HBox([pin, clear]),
        ]
        for control in (self._name, self._lr):
            control.layout.width = _WIDTH
        side_by_side = widgets.HBox(
            [widgets.VBox(controls), widgets.Box([self._image])], layout={"flex_flow": "row wrap"}
        )
        self.panel = widgets.VBox([side_by_side, self._code])

        self._name.observe(self._choose, "value")
        for control in (self._lr, self._log, self._torch):
            control.observe(self._draw, "value")
        pin.on_click(self._pin)
        clear.on_click(self._clear)
        self._choose()

    def _choose(self, *_: object) -> None:
        example = STEP_SCHEDULES[self._name.value].example
        self._sliders = {name: self._slider(spec) for name, spec in sliders_in(example).items()}
        self._slider_box.children = list(self._sliders.values())
        self._torch.disabled = (
            not has_torch_class(example) or importlib.util.find_spec("torch") is None
        )
        self._draw()

    def _slider(self, spec: Slider) -> Any:
        if spec.step == 1:
            kind, readout_format = self._widgets.IntSlider, "d"
        else:
            kind, readout_format = self._widgets.FloatSlider, ".4g"
        slider = kind(
            spec.value,
            min=spec.least,
            max=spec.most,
            step=spec.step,
            description=spec.name,
            style=_LABELS,
            layout={"width": _WIDTH},
            continuous_update=False,
            readout_format=readout_format,
        )
        slider.observe(self._draw, "value")
        return slider

    def _rate(self) -> float:
        return float(f"{self._lr.value:.2g}")

    def _call(self) -> Expression:
        positions = {name: slider.value for name, slider in self._sliders.items()}
        positions["lr"] = self._rate()
        return with_numbers(STEP_SCHEDULES[self._name.value].example, positions)

    def _pin(self, _: object) -> None:
        label = self._code.value.replace("schedules.", "")
        self._pinned[f"pinned: {label}"] = self._call().build()
        self._draw()

    def _clear(self, _: object) -> None:
        self._pinned.clear()
        self._draw()

    def _draw(self, *_: object) -> None:
        call = self._call()
        self._code.value = call.source(width=sys.maxsize)
        overlaid = self._torch.value and not self._torch.disabled
        # Not pyplot's figure, which a notebook would show a second time.
        size = 6.4, 4 + 0.4 * len(self._pinned)
        figure = require("matplotlib.figure", "plot").Figure(size, layout="constrained")
        schedules(
            {self._name.value: call.build(), **self._pinned},
            STEPS,
            log=self._log.value,
            scheduler=torch_scheduler(call, self._rate()) if overlaid else None,
            ax=figure.subplots(),
        )
        if self._pinned:  # their long labels would cover the curves
            figure.axes[0].legend(fontsize="small", loc="lower left", bbox_to_anchor=(0, 1))
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=90, bbox_inches="tight")
        self._image.value = picture.getvalue()
