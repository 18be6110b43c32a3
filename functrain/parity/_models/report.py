"""What a comparison of two models found, as text and as a picture."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from functrain._core.extras import require
from functrain._core.tables import aligned
from functrain.parity._models.jax_program import Line
from functrain.parity._report import Report

_ROWS_BEFORE, _ROWS_AFTER, _MOST_ROWS = 6, 3, 24
_MOST_TICKS = 20
_LONGEST_NAME = 26
_LARGEST_ERROR = 1e3


class Layer(NamedTuple):
    """One of torch's values.

    Attributes:
        name: The module whose own code computes it.
        value: Which of its values this is, such as `"output"`.
        error: That of the nearest JAX value. None if no JAX value has its size.
        line: Where JAX computes that value, as `(file, number)`.
        gradient_error: That of its gradient, or else the worst of its module's weights' gradients.
    """

    name: str
    value: str
    shape: tuple[int, ...]
    error: float | None
    tolerance: float
    line: Line | None
    gradient_error: float | None = None

    @property
    def agrees(self) -> bool:
        return self.error is not None and self.error <= self.tolerance


@dataclass(frozen=True, repr=False)
class ModelReport(Report):
    """The first torch module whose result a JAX model does not reproduce, or that there is none.

    Attributes:
        name: The module's name in `named_modules()`, so `""` for the model's own code. None if the
            models agree or their inputs differ.
        quantity: `"inputs"`, `"activations"`, `"buffers"` or `"gradients"`. It is `"weights"` for a
            trained weight that could not be compared, and `"draws"` for a draw that JAX lacks.
        cause: A cause that the numbers show, if there is one.
        line: Where JAX computes the nearest value, as `(file, number)`.
        error_before: The error of the values that the module starts from. For gradients, that of
            the gradient that it receives.
        error_after: The error of its result.
        tolerance: What that error was allowed to be. If the models agree, the outputs' tolerance.
        layers: Each of torch's values, in the order in which it was computed, with its `name`,
            `shape`, `error`, `tolerance`, `line` and `gradient_error`.
        first: The position in `layers` of the value that shows the fault.
    """

    _headline: str = ""
    _subject: str = ""
    line: Line | None = None
    error_before: float | None = None
    error_after: float | None = None
    tolerance: float | None = None
    layers: tuple[Layer, ...] = ()
    first: int | None = None

    def table(self) -> str:
        """Every layer's error, its tolerance and its line of JAX."""
        return "\n".join(self._table(list(range(len(self.layers)))))

    def plot(self, ax: Any = None) -> Any:
        """Draw the error against the depth, and return the axes.

        Args:
            ax: The matplotlib axes to _draw on. By default, those of a new figure.
        """
        if ax is None:
            pyplot = require("matplotlib.pyplot", "plot")
            ax = pyplot.subplots(figsize=(8, 4.8), layout="constrained")[1]
        _draw(self, ax)
        return ax

    def _verdict(self) -> list[str]:
        lines = [self._headline]
        if not self.ok:
            lines += self._fault()
        return lines + [f"  {row}" for row in self._table(self._shown())]

    def _fault(self) -> list[str]:
        lines = [f"  torch: {self._subject}"]
        if self.line is not None:
            lines.append(f"  JAX:   {self.line}: {self.line.code}".rstrip(": "))
        if self.error_after is not None:
            before = "" if self.error_before is None else f"{self.error_before:.1e} before, "
            after = f"{self.error_after:.1e} here (tolerance {self.tolerance:.1e})"
            lines.append(f"  error: {before}{after}")
        if self.expected is not None:
            lines.append(f"  worst: {self.expected:.8g} in torch, {self.found:.8g} in JAX")
        lines.append(f"  cause: {self.cause or 'none of the known ones fits'}")
        return lines

    def _shown(self) -> list[int]:
        """The layers around the fault, or else those of the outer modules."""
        everything = list(range(len(self.layers)))
        if self.first is not None:
            return everything[max(self.first - _ROWS_BEFORE, 0) : self.first + _ROWS_AFTER + 1]
        shown = everything
        depth = max((layer.name.count(".") for layer in self.layers), default=0)
        while len(shown) > _MOST_ROWS and depth > 0:
            shown = [at for at in shown if self.layers[at].name.count(".") < depth]
            depth -= 1
        return shown[-_MOST_ROWS:]

    def _table(self, positions: list[int]) -> list[str]:
        rows = [["", "module", "value", "shape", "error", "tolerance", "gradient", "JAX"]]
        for position in positions:
            layer = self.layers[position]
            rows.append(
                [
                    ">" if position == self.first else "",
                    layer.name or "(model)",
                    layer.value,
                    "x".join(map(str, layer.shape)),
                    _number(layer.error),
                    _number(layer.tolerance),
                    _number(layer.gradient_error),
                    "" if layer.line is None else layer.line.short,
                ]
            )
        lines = aligned(rows, right=(3, 4, 5, 6))
        if len(positions) < len(self.layers):
            lines.append(f"  ({len(positions)} of {len(self.layers)} rows; table() has them all)")
        return lines


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


def _draw(report: ModelReport, ax: Any) -> None:
    _draw_errors(report, ax)
    if report.first is not None:
        label = f"first difference: {report.name or report.layers[report.first].value}"
        ax.axvline(report.first, color="grey", linestyle=":", label=label)
    _name_modules(report, ax)
    ax.set(yscale="log", ylabel="relative error")
    legend = ax.legend(
        fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False
    )
    for text in [*legend.get_texts(), ax.xaxis.label]:
        text.set_parse_math(False)  # a module's name is no formula


def _draw_errors(report: ModelReport, ax: Any) -> None:
    agreeing, differing, gradients, unmatched = {}, {}, {}, []
    for depth, layer in enumerate(report.layers):
        if layer.error is None or not math.isfinite(layer.error):
            unmatched.append(depth)
        elif layer.agrees:
            agreeing[depth] = layer.error
        else:
            differing[depth] = layer.error
        if layer.gradient_error is not None:
            gradients[depth] = layer.gradient_error
    errors = [*agreeing.values(), *differing.values(), *gradients.values()]
    # A log scale has no place for an error of 0.
    lowest = min((error for error in errors if 0 < error < 1), default=1e-8) / 2

    def dots(by_depth: dict[int, float], label: str, **style: Any) -> None:
        shown = []
        for error in by_depth.values():
            shown.append(max(error, lowest) if error < _LARGEST_ERROR else _LARGEST_ERROR)
        if shown:
            ax.plot(list(by_depth), shown, label=label, linestyle="", **style)

    tolerances = [layer.tolerance or math.nan for layer in report.layers]
    ax.plot(tolerances, color="black", linewidth=0.8, label="tolerance of the values")
    dots(agreeing, "values that agree", color="C0", marker=".")
    dots(differing, "values that differ", color="C3", marker=".")
    dots(gradients, "gradients", color="C2", marker="x", markersize=4)
    if unmatched:
        ax.set_ymargin(0.15)
        ax.plot(
            unmatched,
            [0.96] * len(unmatched),
            "^",
            color="grey",
            markersize=4,
            transform=ax.get_xaxis_transform(),
            label="no JAX value is near",
        )


def _name_modules(report: ModelReport, ax: Any) -> None:
    """Ticks at some of the modules, with the faulty one among them."""
    layers = report.layers
    every = math.ceil(len(layers) / _MOST_TICKS) or 1
    ticks = range((report.first or 0) % every, len(layers), every)
    parent = _common_parent([layer.name for layer in layers if layer.name])
    names = []
    for depth in ticks:
        name = layers[depth].name.removeprefix(f"{parent}.") or layers[depth].value
        if len(name) > _LONGEST_NAME:
            name = f"…{name[1 - _LONGEST_NAME :]}"
        names.append(name)
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "size": "x-small"}
    ax.set_xticks(ticks, names, minor=False, parse_math=False, **style)
    ax.set_xlabel(
        f"torch's modules in {parent}, in order" if parent else "torch's modules, in order"
    )


def _common_parent(names: list[str]) -> str:
    parent = names[0].rpartition(".")[0] if names else ""
    while parent and not all(name.startswith(f"{parent}.") for name in names):
        parent = parent.rpartition(".")[0]
    return parent
