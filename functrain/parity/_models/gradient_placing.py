"""Placing a difference of the gradients: the last value whose gradient differs shows it."""

from collections import defaultdict
from collections.abc import Collection

from functrain.parity._models.findings import Finding
from functrain.parity._models.gradients import Gradients, compare_gradients
from functrain.parity._models.jax_program import REARRANGING, Node, Step, ancestors
from functrain.parity._models.matching import Matching
from functrain.parity._models.outputs import Outputs
from functrain.parity._models.placing import Weights, fault_at
from functrain.parity._models.suspects import first_in_chain
from functrain.parity._models.torch_recording import Value, common_caller
from functrain.parity._models.weights import Holder, Part

# softmax and logsumexp stop the gradient of the maximum that they subtract.
_MAXIMA = {"max", "reduce_max", "select_n", *REARRANGING}
_MOST_SUSPECTS = 8


def gradient_fault(
    matching: Matching, outputs: Outputs, weights: Weights, parts: list[Part], leaves: Gradients
) -> tuple[Finding, Gradients]:
    """The finding, and the gradients of the values that follow from the failing leaves."""
    failing = leaves.failing()
    inner_parts = _parts_after(matching, failing)
    inner = compare_gradients(matching, outputs, inner_parts)

    def position(value: Value) -> float:
        if value.place is not None:
            return value.index
        products = _products(matching, value)
        return products[0].index - 0.5 if products else -1

    # A JAX value may have uses that torch's lacks, so a cut on one side only is the best evidence.
    wrong = [own for own in inner.failing() + failing if own.readers]
    wrong = sorted(wrong or failing, key=position, reverse=True)
    nodes: dict[Value, set[Node]] = defaultdict(set)
    for part in parts + inner_parts:
        nodes[part.value].update(holder.node for holder in part.holders)
    following = {own: _steps_after(matching, nodes[own], own) for own in wrong[:_MOST_SUSPECTS]}
    cut_once = [
        own for own, steps in following.items() if bool(own.cuts) != any(map(_is_own_stop, steps))
    ]
    culprit = (cut_once or wrong)[0]

    products, steps = _products(matching, culprit), following[culprit]
    stops = [step for step in steps if _is_own_stop(step)]
    rules = [step for step in steps if step.name.startswith("custom_vjp")]

    if not culprit.cuts and not stops:
        # A zero-initialised layer hides a wrong input from the forward pass, but not from here.
        hidden = first_in_chain(matching, [own for value in products for own in value.sources])
        if hidden is not None:
            return fault_at(matching, hidden, weights), inner

    call = common_caller(culprit.readers or matching.torch.calls[:1])
    step, cause = next(iter(steps), None), None
    if stops and not culprit.cuts:
        step, cause = stops[0], "JAX has a stop_gradient here, and torch no detach"
    elif culprit.cuts and not stops:
        cut = culprit.cuts[0]
        later = [own for own in products if own.index >= cut.next_index]
        call, step = cut.call, _step_towards(matching, steps, later) or step
        cause = (
            "torch keeps this from autograd (by detach, no_grad or a Function of its own), "
            "and JAX has no stop_gradient"
        )
        if rules:
            cause = "the custom derivative differs from torch's"
    if rules and not stops:
        step = rules[0]

    own = leaves if culprit in failing else inner
    before = [inner.errors[value] for value in products if value in inner.errors]
    finding = Finding(
        quantity="gradients",
        call=call,
        value=culprit,
        line=None if step is None else step.line,
        before=max(before, default=None),
        after=own.errors[culprit],
        tolerance=own.tolerances[culprit],
        pair=own.pairs[culprit],
        cause=cause,
    )
    return finding, inner


def _products(matching: Matching, value: Value) -> list[Value]:
    return [own for own in matching.torch.values if value in own.sources]


def _parts_after(matching: Matching, leaves: Collection[Value]) -> list[Part]:
    after, parts = set(leaves), []
    for value in matching.torch.values:
        if not value.sources & after:
            continue
        after.add(value)
        reference = matching.references[value]
        if value.is_float and matching.agrees(value) and not reference.is_plain:
            holders = _first_holders(matching, value)
            if holders:
                parts.append(Part(value, holders, False))
    return parts


def _first_holders(matching: Matching, value: Value) -> list[Holder]:
    """A copy of a value gets only the gradient of its own readers, so copies are left out."""
    equal = matching.sketches.equal(matching.references[value], matching.tolerances[value])
    nodes = {candidate.node for candidate in equal}
    holders = []
    for node, layout, _ in equal:
        step = node.step
        if step is None or step.is_bypassed or not node.is_float:
            continue
        is_copy = step.name in {*REARRANGING, "stop_gradient"} and step.inputs[0] in nodes
        if not is_copy:
            holders.append(Holder(node, layout))
    return holders


def _steps_after(matching: Matching, nodes: Collection[Node], value: Value) -> list[Step]:
    """The steps that lead from `nodes` to the next values that agree."""
    known = set()
    for other, match in matching.nearest.items():
        if other is not value and matching.agrees(other):
            known.add(match.node)
    reached, steps = set(nodes), []
    for step in matching.program.steps:
        if reached.intersection(step.inputs):
            reached.update(node for node in step.outputs if node.is_inexact and node not in known)
            if not step.is_bypassed:
                steps.append(step)
    return steps


def _is_own_stop(step: Step) -> bool:
    if step.name != "stop_gradient":
        return False
    origin = step.inputs[0].step
    while origin is not None and origin.name in _MAXIMA:
        if origin.name == "reduce_max":
            return False
        origin = max(origin.inputs, key=lambda node: node.index if node.step else -1).step
    return True


def _step_towards(matching: Matching, steps: list[Step], values: list[Value]) -> Step | None:
    """The first of `steps` on the way to the first of `values` that is not a mere copy."""
    for value in values:
        if matching.agrees(value):
            before = ancestors([matching.nearest[value].node])
            for step in steps:
                if before.intersection(step.outputs):
                    return step
    return None
