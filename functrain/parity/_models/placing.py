"""Placing a difference of the forward passes at one call of torch's and one line of JAX's."""

import numpy as np

from functrain.parity._models.causes import Cause, find_cause, following, jax_dropout
from functrain.parity._models.findings import Finding
from functrain.parity._models.inputs import differing_input
from functrain.parity._models.jax_program import REARRANGING, ancestors
from functrain.parity._models.matching import Match, Matching
from functrain.parity._models.orders import REORDERED, is_reordering, mixer
from functrain.parity._models.outputs import Outputs
from functrain.parity._models.small_faults import first_small_fault
from functrain.parity._models.source_lines import Line
from functrain.parity._models.suspects import first_suspect
from functrain.parity._models.torch_recording import Value
from functrain.parity._models.weights import Part

Weights = dict[Value, list[Part]]


def forward_fault(matching: Matching, outputs: Outputs, weights: Weights) -> Finding | None:
    small = first_small_fault(matching) if matching.given_tolerance is None else None
    if not outputs.failing:
        return small
    finding = differing_input(matching, weights)
    if finding is not None:
        return finding
    failing = [matching.torch.outputs[key] for key in outputs.failing]
    suspect = first_suspect(matching, failing)
    if small is not None and (suspect is None or small.value.index < suspect.index):
        return small
    if suspect is not None:
        return fault_at(matching, suspect, weights)
    key = next(iter(outputs.failing))
    if not matching.agrees(failing[0]) and failing[0].maker is not None:
        return fault_at(matching, failing[0], weights)
    return _fault_at_the_end(matching, outputs, key)


def fault_at(matching: Matching, value: Value, weights: Weights) -> Finding:
    """The finding for a value that JAX lacks."""
    match, pair = matching.nearest.get(value), None
    if match is not None:
        pair = match.reference.worst_pair(matching.aligned(match))
    cause = find_cause(matching, value) or _observation(matching, value, weights)
    call, line = value.maker, _nearest_line(matching, value)
    if cause is not None:
        call, line = cause.call or call, cause.line or line
    errors = [matching.nearest[own].error for own in value.sources if matching.agrees(own)]
    return Finding(
        quantity="activations",
        call=call,
        value=value,
        line=line,
        before=max(errors, default=None),
        after=None if match is None else match.error,
        tolerance=matching.tolerances[value],
        pair=pair,
        cause=None if cause is None else cause.text,
    )


def _nearest_line(matching: Matching, value: Value) -> Line | None:
    """If nothing resembles `value`, the line of what JAX computes in its place."""
    if matching.is_near(value) and matching.nearest[value].node.line is not None:
        return matching.nearest[value].node.line
    used = ancestors(node for _, node in matching.program.outputs)
    computed = []
    for node in following(matching, value):
        if node in used and node.step is not None and node.step.name not in REARRANGING:
            computed.append(node)
    alike = [node for node in computed if node.size == value.array.size]
    returned = [node for _, node in matching.program.outputs]
    return (alike + computed + returned)[0].line


def _observation(matching: Matching, value: Value, weights: Weights) -> Cause | None:
    """What is plain to see, when no mistake is proved."""
    # Ports add up the two biases of a recurrent layer.
    missing = [own.title for own in value.sources if own.place is None and own not in weights]
    missing = [own for own in missing if "bias_ih" not in own and "bias_hh" not in own]
    if missing:
        names = " or ".join(sorted(missing))
        return Cause(f"no JAX array holds the values of {names}, unless in a changed form")
    match = matching.nearest.get(value)
    if match is None:
        return Cause(f"JAX has no value with as many elements as torch's {value.array.shape}")
    if matching.is_near(value) and len(match.reference.shape) == 3:
        return _differing_positions(matching, value, match)
    return None


def _differing_positions(matching: Matching, value: Value, match: Match) -> Cause | None:
    difference = np.abs(match.reference.difference(matching.aligned(match))).max(axis=-1)
    differs = difference > matching.tolerances[value] * match.reference.peak
    if not differs.any() or differs.mean() > 0.5 or differs.any(axis=1).all():
        return None
    return Cause(
        f"only {differs.sum()} of {differs.size} positions differ, so look at the masks. "
        "If these positions are padding, mark them with `padding=`"
    )


def _fault_at_the_end(matching: Matching, outputs: Outputs, key: str) -> Finding:
    """JAX computes torch's output, and returns something else."""
    value, returned = matching.torch.outputs[key], outputs.failing[key]
    call, tolerance = matching.torch.calls[0], matching.tolerances[value]
    inner = matching.nearest.get(value)
    before = None if inner is None else inner.error
    if returned is None:
        shapes = ", ".join(str(node.shape) for _, node in matching.program.outputs)
        text = f"torch returns the shape {value.array.shape}, and JAX {shapes}"
        line = matching.program.outputs[0][1].line
        return Finding("activations", call, value, line, before, None, tolerance, None, text)

    reference, ours = returned.reference, matching.aligned(returned)
    line, dropout = returned.node.line, jax_dropout(matching, value)
    if dropout is not None:
        text, call, line = dropout.text, dropout.call or call, dropout.line
    elif key in outputs.swapped:
        text = f"JAX returns torch's output {key!r} as its output {outputs.swapped[key]!r}"
    elif is_reordering(reference, ours, tolerance):
        text = f"{REORDERED}: it returns {returned.node.shape}, and torch {reference.shape}"
        call = mixer(matching, value, call)
    else:
        text = "JAX computes torch's output, but returns something else"
    error, pair = reference.error(ours), reference.worst_pair(ours)
    return Finding("activations", call, value, line, before, error, tolerance, pair, text)
