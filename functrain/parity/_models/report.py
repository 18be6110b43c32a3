"""What a comparison of two models found: in words, as a table and as a picture."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from functrain._core.extras import require
from functrain._core.selectors import listed
from functrain._core.tables import aligned
from functrain.parity._models.ends import Finding, Outputs
from functrain.parity._models.gradients import Gradients
from functrain.parity._models.jax_program import Line, Operation, origin_of_nans
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.torch_recording import TorchValue, position_of
from functrain.parity._models.weights import Weights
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
            ax: The matplotlib axes to draw on. By default, those of a new figure.
        """
        if ax is None:
            pyplot = require("matplotlib.pyplot", "plot")
            ax = pyplot.subplots(figsize=(8, 4.8), layout="constrained")[1]
        _draw_errors(self, ax)
        if self.first is not None:
            label = f"first difference: {self.name or self.layers[self.first].value}"
            ax.axvline(self.first, color="grey", linestyle=":", label=label)
        _name_modules(self, ax)
        ax.set(yscale="log", ylabel="relative error")
        above = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "ncols": 2, "frameon": False}
        for text in [*ax.legend(fontsize="small", **above).get_texts(), ax.xaxis.label]:
            text.set_parse_math(False)  # a module's name is no formula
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
            mark, shape = ">" * (position == self.first), "x".join(map(str, layer.shape))
            errors = map(_number, (layer.error, layer.tolerance, layer.gradient_error))
            line = "" if layer.line is None else layer.line.short
            rows.append([mark, layer.name or "(model)", layer.value, shape, *errors, line])
        lines = aligned(rows, right=(3, 4, 5, 6))
        if len(positions) < len(self.layers):
            lines.append(f"  ({len(positions)} of {len(self.layers)} rows; table() has them all)")
        return lines


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"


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
        at_the_top = {"transform": ax.get_xaxis_transform(), "color": "grey", "markersize": 4}
        ax.plot(unmatched, [0.96] * len(unmatched), "^", label="no JAX value is near", **at_the_top)


def _name_modules(report: ModelReport, ax: Any) -> None:
    """Ticks at some of the modules, with the faulty one among them."""
    layers = report.layers
    every = math.ceil(len(layers) / _MOST_TICKS) or 1
    ticks = range((report.first or 0) % every, len(layers), every)
    levels = zip(*(layer.name.split(".")[:-1] for layer in layers if layer.name), strict=False)
    parent = ".".join(part for part, *_ in itertools.takewhile(lambda x: len(set(x)) == 1, levels))
    names = []
    for depth in ticks:
        name = layers[depth].name.removeprefix(f"{parent}.") or layers[depth].value
        if len(name) > _LONGEST_NAME:
            name = f"…{name[1 - _LONGEST_NAME :]}"
        names.append(name)
    style = {"rotation": 45, "ha": "right", "rotation_mode": "anchor", "size": "x-small"}
    ax.set_xticks(ticks, names, minor=False, parse_math=False, **style)
    ax.set_xlabel(f"torch's modules{parent and ' in '}{parent}, in order")


@dataclass
class ModelComparison:
    """All that was found.

    Attributes:
        padded_by: What told the padded positions.
        leaves: The gradients of the weights and the inputs.
        inner: Those of the values, which are taken only to place a fault.
        tie: A step of JAX's that may explain why gradients differ.
    """

    matching: MatchedPasses
    outputs: Outputs
    weights: Weights
    padded_by: str | None
    wants_gradients: bool
    finding: Finding | None = None
    leaves: Gradients = field(default_factory=Gradients)
    inner: Gradients = field(default_factory=Gradients)
    tie: Operation | None = None
    notes: list[str] = field(default_factory=list)


def summarize(comparison: ModelComparison) -> ModelReport:
    finding, layers, multiples = comparison.finding, tuple(_layers(comparison)), {}
    for depth, layer in enumerate(layers):
        if layer.error is not None and layer.tolerance:
            multiples[depth] = layer.error / layer.tolerance
    report = ModelReport(steps=1, errors={"activations": multiples}, layers=layers)
    last_notes = (*comparison.notes, *_precision(comparison))
    if finding is None:
        matching = comparison.matching
        returned = [matching.torch.outputs[key] for key in comparison.outputs.agreeing]
        tolerance = max(matching.tolerances[value] for value in returned)
        notes = (*_compared(comparison), *_not_compared(comparison), *last_notes)
        headline = f"The models agree. {_smallest_fault(comparison.leaves, tolerance)}"
        return replace(report, notes=notes, _headline=headline, tolerance=tolerance)

    expected, found = finding.pair or (None, None)
    position = math.ceil(position_of(finding.value))
    return replace(
        report,
        step=0,
        quantity=finding.quantity,
        name=None if finding.call is None else finding.call.name,
        expected=expected,
        found=found,
        cause=finding.cause,
        notes=(*_symptoms(comparison), *last_notes),
        _headline=_headline(finding),
        _subject=_subject(finding),
        line=finding.line,
        error_before=finding.before,
        error_after=finding.after,
        tolerance=finding.tolerance,
        first=None if position < 0 else position,
    )


def _headline(finding: Finding) -> str:
    if finding.call is None:
        return "The models were given different inputs."
    if finding.quantity == "activations" and finding.tolerance is not None:
        return f"The models part in {finding.call.title}."
    if finding.tolerance is None:
        return f"The outputs are the same, but not all could be compared in {finding.call.title}."
    return f"The outputs are the same, but the {finding.quantity} part in {finding.call.title}."


def _subject(finding: Finding) -> str:
    value = finding.value
    subject = f"the {value.title}"
    if value.place is None:
        subject = f"the weight {value.title}"
    elif value.is_output and value.maker is not None:
        subject += f" of {value.maker.title}"
    if finding.quantity == "gradients":
        subject = f"the gradient of {subject}"
    return f"{subject}, of shape {value.array.shape}"


def _layers(comparison: ModelComparison) -> Iterator[Layer]:
    matching = comparison.matching
    gradients = comparison.leaves.errors | comparison.inner.errors
    for value in matching.torch.values:
        match = matching.nearest.get(value)
        of_weights = [gradients[own] for own in value.sources & gradients.keys() if not own.place]
        yield Layer(
            name="" if value.maker is None else value.maker.name,
            value=value.title,
            shape=value.array.shape,
            error=None if match is None else match.error,
            tolerance=matching.tolerances[value],
            line=match.node.line if match is not None and matching.is_near(value) else None,
            gradient_error=gradients.get(value, max(of_weights, default=None)),
        )


def _smallest_fault(leaves: Gradients, tolerance: float) -> str:
    text = f"The smallest fault that would show changes an output by {tolerance:.0e}"
    if leaves.tolerances:
        low, high = min(leaves.tolerances.values()), max(leaves.tolerances.values())
        span = f"{low:.0e}" if high < 2 * low else f"{low:.0e} to {high:.0e}"
        text += f", or a gradient by {span}"
    return f"{text}, relatively."


def _compared(comparison: ModelComparison) -> Iterator[str]:
    matching, outputs = comparison.matching, comparison.outputs
    values, returned = matching.torch.values, matching.torch.outputs
    trained = [own for own in matching.torch.weights.values() if own.is_parameter]
    compared = [own for own in trained if own in comparison.leaves.errors]
    agreeing = len(values) - len(matching.disagreeing())
    yield (
        f"Compared, on these inputs alone: {len(outputs.agreeing)} of torch's {len(returned)} "
        f"outputs, {agreeing} of its {len(values)} values, and the gradients of {len(compared)} "
        f"of its {len(trained)} weights."
    )
    if outputs.buffers:
        yield f"Compared too: the new values of {listed([repr(key) for key in outputs.buffers])}."
    if matching.torch.setup.draws:
        yield f"Both models had the same random draws, {len(matching.torch.setup.draws)} in all."
    for key, match in outputs.agreeing.items():
        if match.layout.transposes:
            shapes = f"{match.node.shape} in JAX and {match.reference.shape} in torch"
            yield f"The axes of {_output(key)} are in another order: {shapes}."
    if comparison.leaves.untied:
        names = listed([own.title for own in comparison.leaves.untied])
        yield f"JAX holds copies of {names}, whose gradients add up to torch's. Tie them to train."


def _output(key: str) -> str:
    return f"the output {key!r}" if key else "the output"


def _not_compared(comparison: ModelComparison) -> Iterator[str]:
    matching, outputs, torch = comparison.matching, comparison.outputs, comparison.matching.torch
    if torch.waived:
        yield f"Not compared, as ignore= says: {listed([repr(name) for name in torch.waived])}."
    for side, keys in (("torch", outputs.only_torch), ("JAX", outputs.only_jax)):
        if keys:
            yield f"Not compared: {side}'s outputs {listed([repr(key) for key in keys])}."
    lacking = [_name(value) for value in matching.disagreeing()]
    if lacking:
        yield f"Not compared, since JAX has no equal value: {listed(lacking)}."
    if any(own.padding is not None for own in matching.references.values()):
        yield f"Not compared: the positions that {comparison.padded_by} marks as padding."
    for key, match in outputs.agreeing.items():
        if np.isnan(match.reference.array).any():
            yield f"Not compared: the places at which torch has NaN in {_output(key)}."
        if match.reference.peak == 0:
            yield f"{_output(key).capitalize()} is all zeros, which hides the layers before it."

    parameters = [own for own in torch.weights.values() if own.is_parameter]
    skipped = [own.title for own in parameters if own not in comparison.leaves.errors]
    if not comparison.wants_gradients:
        yield "Not compared: the gradients, since gradients=False was passed."
    elif skipped:
        yield f"Not compared: the gradients of {listed(skipped)}, frozen, ignored or not in use."
    if matching.program.closed:
        names = sorted({step.name for step in matching.program.closed})
        yield f"Not compared: the values inside JAX's {listed(names)}."


def _name(value: TorchValue) -> str:
    if value.is_output and value.maker is not None:
        return f"the {value.title} of {value.maker.name!r}"
    return f"the {value.title}"


def _symptoms(comparison: ModelComparison) -> Iterator[str]:
    node = origin_of_nans(comparison.matching.program)
    if node is not None and node.step is None:
        yield "JAX's output holds NaN, which comes from a weight, an input or a constant."
    elif node is not None and node.step is not None:
        where = "" if node.line is None else f" at {node.line}"
        yield f"JAX's output holds NaN, which first appears in `{node.step.name}`{where}."
    if comparison.matching.torch.unmet_draws:
        yield f"The draws do not pair up: {listed(comparison.matching.torch.unmet_draws, 1)}."
    leaves = comparison.leaves
    failing = sorted(leaves.failing(), key=lambda own: -leaves.errors[own])
    if failing:
        names = [f"{own.title} ({leaves.errors[own]:.1e})" for own in failing]
        yield f"The gradients that differ are those of {listed(names)}."


def _precision(comparison: ModelComparison) -> Iterator[str]:
    matching = comparison.matching
    rounding = matching.rounding
    if rounding.eps <= jnp.finfo(jnp.float32).eps:
        return
    where = "The models compute"
    if all(dtype.name != rounding.name for dtype in matching.torch.dtypes):
        nodes = [own for own in matching.program.nodes if own.dtype.name == rounding.name]
        lines = [f", first at {own.line}," for own in nodes if own.line is not None]
        where = f"Only JAX{lines[0] if lines else ''} computes"
    yield f"{where} in {rounding.name}, which hides small faults. float64=True looks closer."
