"""The explorer's picture. After each zoom it computes its curves again, for the steps in view."""

import html
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from functrain._core.extras import require
from functrain._core.types import HostArray, Schedule
from functrain.plot._curves import Points, points_of, thinned
from functrain.plot._explorer.controls import Timeline

_LEAST_SPAN = 0.01  # of the rate: on a finer axis, rounding looks like a difference
_MOST_DOTS = 100
_GRID = {"gridcolor": "rgba(128, 128, 128, 0.2)", "zeroline": False}
_LAYOUT = {
    "template": "none",
    "height": 400,
    "margin": {"l": 75, "r": 20, "t": 30, "b": 80},
    "hovermode": "x unified",
    # The page shows through, and these greys read on a light theme and on a dark one.
    "paper_bgcolor": "rgba(0, 0, 0, 0)",
    "plot_bgcolor": "rgba(0, 0, 0, 0)",
    "font": {"color": "#808080"},
    "hoverlabel": {"bgcolor": "rgba(255, 255, 255, 0.9)", "font": {"color": "black"}},
    "showlegend": True,
    "legend": {"orientation": "h", "y": -0.16, "yanchor": "top"},
    # The last button would upload the picture to plotly's site.
    "modebar": {"remove": ["select", "lasso", "autoscale", "sendChartToCloud"]},
    "xaxis": {**_GRID, "exponentformat": "none", "separatethousands": True},
    # A drag picks steps, and the rate's axis follows what is drawn.
    "yaxis": {**_GRID, "title": {"text": "lr"}, "fixedrange": True, "tickformat": ".4~e"},
}


class Curve(NamedTuple):
    label: str
    rates: Schedule | HostArray
    """A schedule, or the rates of the first steps."""
    color: str
    dash: str = "solid"


class Position(NamedTuple):
    """Where a saved run stands."""

    step: int
    rates: list[float]


class Chart:
    def __init__(self, on_zoom: Callable[[], None]) -> None:
        require("anywidget", "explorer")  # plotly needs it, and does not install it
        self.widget = require("plotly.graph_objects", "explorer").FigureWidget(layout=_LAYOUT)
        self._on_zoom = on_zoom
        self.position: Position | None = None
        self._timeline = Timeline(0)
        self._window = range(0)
        self._computed: list[tuple[Curve, Points]] = []
        self._is_drawing = False
        self.widget.layout.xaxis.on_change(self._zoom, "range")
        self.widget.layout.xaxis.on_change(self._zoom_out, "autorange")

    def draw(self, curves: Sequence[Curve], timeline: Timeline, log: bool) -> list[str]:
        """Replace the picture. Returns what the user should know about it."""
        is_new_run = timeline[:2] != self._timeline[:2]
        window = range(timeline.steps) if is_new_run else self._window
        if is_new_run:
            self._computed = []
        drawn = [self._points(curve, window) for curve in curves]  # this may raise
        self._timeline, self._window = timeline, window
        self._computed = list(zip(curves, drawn, strict=True))

        traces = [self._trace(curve, points) for curve, points in zip(curves, drawn, strict=True)]
        rates = [points.values for points in drawn]
        if self.position is not None:
            traces.append(self._position_trace(self.position))
            if self.position.step in window:
                rates.append(np.array(self.position.rates))
        is_whole = len(window) == timeline.steps
        rate_range = _rate_range(np.concatenate([[], *rates]), log, is_whole)

        # Traces are kept and filled again, since a picture flickers when one is removed.
        while len(self.widget.data) < len(traces):
            self.widget.add_scatter()
        self._is_drawing = True
        try:
            with self.widget.batch_update():
                for index, trace in enumerate(self.widget.data):
                    trace.update(traces[index] if index < len(traces) else {"visible": False})
                self.widget.layout.yaxis.update(type="log" if log else "linear", range=rate_range)
                # plotly turns this off in the browser alone, where the user has zoomed.
                self.widget.layout.xaxis.autorange = is_whole
                self._lay_out_steps()
        finally:
            self._is_drawing = False
        # A page that is reloaded starts from the widget's stored state, which only this renews.
        self.widget._repr_mimebundle_()
        return _remarks(curves, drawn, log)

    def _points(self, curve: Curve, window: range) -> Points:
        for earlier, points in self._computed:
            if earlier.rates is curve.rates:  # such as a pin, while a slider moves
                return points
        if callable(curve.rates):
            return points_of(curve.rates, window.start, window.stop)
        steps, values = thinned(curve.rates[window.start : window.stop])
        return Points(window.start + steps, values)

    def _lay_out_steps(self) -> None:
        unit = self._timeline.steps_per_epoch or 1
        end = self._timeline.steps / unit
        name = "step" if self._timeline.steps_per_epoch is None else "epoch"
        self.widget.layout.xaxis.update(
            title={"text": name, "standoff": 6},
            hoverformat=",d" if unit == 1 else ",.2~f",
            # A double click goes back to these, whichever steps have been computed.
            autorangeoptions={"minallowed": 0, "maxallowed": end},
        )
        if self.position is not None:
            x = self.position.step / unit
            line = {"color": "grey", "dash": "dot", "width": 1}
            self.widget.layout.shapes = [
                {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line}
            ]

    def _trace(self, curve: Curve, points: Points) -> dict[str, Any]:
        # Lists, since plotly's widget asks for the truth value of what it is given.
        return {
            "visible": True,
            "name": _as_text(curve.label),
            "x": (points.steps / (self._timeline.steps_per_epoch or 1)).tolist(),
            "y": [rate if math.isfinite(rate) else None for rate in points.values.tolist()],
            "customdata": points.steps.tolist(),
            "hovertemplate": "%{y:.6~e} at step %{customdata:,d}",
            "mode": "lines+markers" if len(self._window) <= _MOST_DOTS else "lines",
            "line": {"color": curve.color, "dash": curve.dash, "simplify": False},
            "marker": {"color": curve.color, "size": 5},
        }

    def _position_trace(self, position: Position) -> dict[str, Any]:
        points = Points(np.full(len(position.rates), position.step), np.array(position.rates))
        trace = self._trace(Curve("the rate in the checkpoint", points.values, "crimson"), points)
        return trace | {"mode": "markers", "marker": {"color": "crimson", "size": 9}}

    def _zoom(self, _: object, limits: Sequence[float] | None) -> None:
        if self._is_drawing or limits is None:
            return
        steps, unit = self._timeline.steps, self._timeline.steps_per_epoch or 1
        start = min(max(math.floor(min(limits) * unit), 0), steps - 1)
        stop = min(max(math.ceil(max(limits) * unit), start) + 1, steps)
        self._look_at(range(start, stop))

    def _zoom_out(self, _: object, autorange: bool) -> None:
        if autorange and not self._is_drawing:
            self._look_at(range(self._timeline.steps))

    def _look_at(self, window: range) -> None:
        if window != self._window:
            self._window, self._computed = window, []
            self._on_zoom()


def _rate_range(rates: HostArray, log: bool, from_zero: bool) -> list[float]:
    shown = rates[np.isfinite(rates)]
    if log:
        shown = np.log10(shown[shown > 0])
    if not len(shown):
        return [0, 1]
    low, high = float(shown.min()), float(shown.max())
    if from_zero and not log:
        low = min(low, 0)
    least_span = _LEAST_SPAN if log else _LEAST_SPAN * abs(high)
    margin = max(0.05 * (high - low), (least_span - (high - low)) / 2) or 1e-9
    return [low - margin, high + margin]


def _remarks(curves: Sequence[Curve], drawn: Sequence[Points], log: bool) -> list[str]:
    remarks = []
    if any(points.is_sampled for points in drawn):
        remarks.append("So many steps are only sampled, and a spike may be missing. Zoom in.")
    if log and any(np.any(points.values <= 0) for points in drawn):
        remarks.append("The log scale leaves out the steps whose rate is 0.")
    for curve, points in zip(curves, drawn, strict=True):
        broken = points.steps[~np.isfinite(points.values)]
        if len(broken):
            remarks.append(f"The rate of {curve.label} is NaN or inf, as at step {broken[0]:,}.")
    return remarks


def _as_text(label: str) -> str:
    """plotly reads some HTML in a name, and LaTeX between dollar signs."""
    return html.escape(label, quote=False).replace("$", "&#36;")
