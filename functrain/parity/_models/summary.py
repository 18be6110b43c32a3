"""The report's words: the verdict, what was compared and what was not."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import jax.numpy as jnp
import numpy as np

from functrain._core.selectors import listed
from functrain.parity._models.ends import Finding, Outputs
from functrain.parity._models.gradients import Gradients
from functrain.parity._models.jax_program import Operation, origin_of_nans
from functrain.parity._models.matching import MatchedPasses
from functrain.parity._models.report import Layer, ModelReport
from functrain.parity._models.torch_recording import TorchValue, position_of
from functrain.parity._models.weights import Weights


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
        of_weights = [
            gradients[own] for own in value.sources if own.place is None and own in gradients
        ]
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
