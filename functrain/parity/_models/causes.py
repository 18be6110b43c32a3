"""Causes that the numbers prove: torch's call, with that one mistake made, gives JAX's result."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._measure import as_numbers
from functrain.parity._models.alterations import UNALTERED, alterations
from functrain.parity._models.jax_program import REARRANGING, Line, Node, ancestors, descendants
from functrain.parity._models.matching import Counterpart, MatchedPasses, SoughtArray
from functrain.parity._models.reference import Arrangement, Reference, evident_layouts, squeezed
from functrain.parity._models.torch_recording import ModuleCall, TorchValue, common_caller
from functrain.parity._models.torch_reruns import recomputed
from functrain.parity._models.torch_runs import weights_of
from functrain.parity._models.weights import Weights, is_plain

_MASKING = {"div", "mul", "select_n", *REARRANGING}
_LATER_INPUTS, _EARLIER_INPUTS = 16, 6
REORDERED = "JAX has the same numbers in another order"


class Cause(NamedTuple):
    """`call` and `line` are set if the cause lies elsewhere than the value that shows it."""

    text: str
    call: ModuleCall | None = None
    line: Line | None = None


def find_cause(matching: MatchedPasses, value: TorchValue, weights: Weights) -> Cause | None:
    for check in (jax_dropout, _torch_dropout, _usual_mistake, _other_input, _order, _factor):
        cause = check(matching, value)
        if cause is not None:
            return cause
    return _observation(matching, value, weights)


def _torch_dropout(matching: MatchedPasses, value: TorchValue) -> Cause | None:
    unmet = [problem for problem in matching.torch.unmet_draws if problem.startswith("torch")]
    if value.maker is None or not value.maker.random_shapes or not unmet:
        return None
    has_as_many = len(unmet) < len(matching.torch.unmet_draws)
    if has_as_many or all("but JAX draws" in problem for problem in unmet):
        return Cause(f"the rate or the shape of dropout differs: {unmet[0]}")
    return Cause("dropout is missing in JAX. If it is to be off, call torch_model.eval()")


def jax_dropout(matching: MatchedPasses, value: TorchValue) -> Cause | None:
    """A mask that JAX applies right to a value before `value`, with a result that torch lacks."""
    if value.maker is not None and value.maker.random_shapes:
        return None
    agreeing = {key: own.node for key, own in matching.nearest.items() if matching.agrees(key)}
    before = [agreeing[own] for own in (value, *value.sources) if own in agreeing]
    masks = []
    for draw in matching.torch.setup.draws:
        masks += [own.node for own in matching.sketches.equal(Reference(draw.values), 0.0)]
    # Dropout takes a mask and a number, where an activation takes something more of its input.
    scaled, masked = set(before), []
    masks += descendants(masks, REARRANGING)
    for node in descendants(before, _MASKING):
        inputs = node.step.inputs if node.step else []
        if all(own in scaled or not own.is_differentiable for own in inputs):
            scaled.add(node)
            masked += [node] if set(masks).intersection(inputs) else []
    if not masked or not set(agreeing.values()).isdisjoint(descendants(masked, _MASKING) + masked):
        return None
    text = "JAX draws random numbers, so dropout is on here, and it is not in torch"
    if not matching.torch.unmet_draws:
        text = "dropout is misplaced: JAX has it here, and torch elsewhere"
    dropouts, passed_on = [], {value, *value.sources}
    for call in matching.torch.calls:
        is_dropout = "drop" in type(call.module).__name__.lower()
        # Turned off, it returns its input, which JAX has too.
        reached = [own for own in call.outputs if own in passed_on and matching.agrees(own)]
        if is_dropout and reached:
            dropouts.append(call)
    return Cause(text, dropouts[-1] if dropouts else None, masked[0].line)


def _found_in_jax(
    matching: MatchedPasses, value: TorchValue, array: HostArray | None
) -> Counterpart | None:
    """The JAX value that equals `array`, which stands in for `value`."""
    if array is None or not array.size:
        return None
    original, tolerance = matching.references[value], matching.tolerances[value]
    reference = Reference(array, original.padding if array.shape == original.shape else None)
    candidates = matching.sketches.nearest(reference, most=1)
    if reference.is_plain or not candidates or candidates[0].estimate > 4 * tolerance:
        return None
    match = matching.search({value: SoughtArray(reference, tolerance)})[value]
    for known in [value, *value.sources]:
        is_alike = known.array.shape == array.shape
        if is_alike and reference.error(known.array) <= max(4 * match.error, tolerance / 2):
            return None  # the mistake changed nothing, or only undid the call
    return match if match.error <= tolerance else None


def _usual_mistake(matching: MatchedPasses, value: TorchValue) -> Cause | None:
    assert value.maker is not None
    best, least = None, math.inf
    for alteration in alterations(value.maker):
        match = _found_in_jax(matching, value, recomputed(matching.torch, value, alteration))
        if match is not None and match.error < 0.9 * least:
            best, least = Cause(alteration.cause, line=match.node.line), match.error
    return best


def _other_input(matching: MatchedPasses, value: TorchValue) -> Cause | None:
    """The module is right if it gives JAX's result from some other JAX value."""
    call = value.maker
    assert call is not None
    if not call.takes_one_tensor or call.parent is None or not call.inputs:
        return None
    given = call.inputs[0]
    if not matching.agrees(given) or not given.is_float:
        return None
    reference, tolerance = matching.references[given], matching.tolerances[given]
    for node, array in _other_inputs(matching, given):
        if reference.error(array) <= tolerance:
            continue
        result = recomputed(matching.torch, value, UNALTERED, array)
        match = _found_in_jax(matching, value, result)
        if match is None:
            continue
        way = ancestors([match.node])
        if node not in way:
            continue
        if match.reference.shape == array.shape and match.reference.error(array) <= tolerance:
            continue  # ReLU and the norms give their own results back
        if is_reordering(reference, array, tolerance):
            moved = [own for own in descendants([node], REARRANGING) if own in way]
            text = f"{REORDERED} where {call.name!r} takes them"
            return Cause(text, mixer(matching, given, call.parent), [node, *moved][-1].line)
        text = f"{call.name!r} is right, but JAX gives it another input"
        holder = common_caller([call.parent, given.maker or call.parent])
        return Cause(text, holder, match.node.line)
    return None


def _other_inputs(matching: MatchedPasses, given: TorchValue) -> Iterator[tuple[Node, HostArray]]:
    """JAX's values from just before and after `given`, each in the layouts that it may have."""
    own, shape = matching.nearest[given], given.array.shape
    later = [node for node in descendants([own.node]) if node.size == given.array.size]
    earlier = []
    for other in matching.torch.values[: given.index]:
        if other.array.shape == shape and matching.agrees(other):
            earlier.append(matching.nearest[other].node)
    nodes = {own.node, *later[:_LATER_INPUTS], *earlier[-_EARLIER_INPUTS:]}
    for node, array in matching.program.evaluate([own for own in nodes if own.is_real]):
        if node.size != given.array.size:
            continue
        layouts = evident_layouts(shape, node.shape) or [Arrangement.flat(node.size)]
        for layout in layouts:
            yield node, layout.to_torch(array, shape)


def _order(matching: MatchedPasses, value: TorchValue) -> Cause | None:
    assert value.maker is not None
    if not (value.maker.is_leaf and value.maker.takes_one_tensor):
        for source in sorted(value.sources, key=lambda own: own.index):
            twin = _scrambled_twin(matching, source) if source.maker is not None else None
            if twin is not None:
                return Cause(REORDERED, mixer(matching, source, value.maker), twin.line)
    reference, tolerance = matching.references[value], matching.tolerances[value]
    alike = [node for node in following(matching, value) if node.size == value.array.size]
    for node, array in matching.program.evaluate([own for own in alike if own.is_real][:64]):
        if is_reordering(reference, array, tolerance):
            return Cause(REORDERED, line=node.line)
    return None


def _factor(matching: MatchedPasses, value: TorchValue) -> Cause | None:
    reference, tolerance = matching.references[value], matching.tolerances[value]
    if reference.is_plain or value.array.size < 4:
        return None
    candidates = matching.sketches.nearest(reference, within=tolerance, any_factor=True)
    if not candidates or candidates[-1].estimate > 4 * tolerance:
        return None
    node, layout, _ = candidates[-1]
    ours = as_numbers(layout.to_torch(matching.program.array(node), reference.shape))
    theirs, ours = reference.counted(reference.array), reference.counted(ours)
    factor = float(np.sum(ours * theirs, dtype=float) / np.sum(theirs * theirs, dtype=float))
    if factor == 0 or reference.error(ours / factor) > tolerance:
        return None
    return Cause(f"JAX's value is {factor:.6g} times torch's", line=node.line)


def following(matching: MatchedPasses, value: TorchValue) -> list[Node]:
    """What JAX computes from the last of the agreeing values that `value` is computed from."""
    sources = [own for own in value.sources if matching.agrees(own)]
    if not sources:
        return []
    last = max(sources, key=lambda own: own.index)
    node = matching.nearest[last].node
    if node.step is not None and node.step.name == "stack" and not node.readers:
        return descendants(node.step.inputs)
    return descendants([node])


def is_reordering(reference: Reference, array: HostArray, tolerance: float) -> bool:
    if reference.is_plain or array.size != reference.array.size:
        return False
    theirs = Reference(np.sort(reference.array, axis=None))
    return theirs.error(np.sort(as_numbers(array), axis=None)) <= tolerance


def mixer(matching: MatchedPasses, value: TorchValue, reader: ModuleCall) -> ModuleCall:
    """The call that should have brought `value` into the order in which `reader` takes it."""
    maker = value.maker
    if maker is None:
        return reader.parent or reader
    if not maker.is_leaf:
        return maker
    for source in maker.inputs:
        if is_reordering(matching.references[source], value.array, 0.0):
            return maker  # such as Flatten
    return next((own for own in reader.lineage() if own in set(maker.lineage())), reader)


def _scrambled_twin(matching: MatchedPasses, value: TorchValue) -> Node | None:
    """A JAX value with the shape and the numbers of `value`, if none such has its order."""
    reference = matching.references[value]
    if not matching.agrees(value) or matching.nearest[value].reference is not reference:
        return None
    node = matching.nearest[value].node
    if squeezed(node.shape) == squeezed(reference.shape):
        return None  # at most, whole axes of equal length have changed places
    twins = []
    for twin in descendants([node], REARRANGING):
        if squeezed(twin.shape) == squeezed(reference.shape):
            twins.append(twin)
    for _, array in matching.program.evaluate(twins):
        if reference.error(array.reshape(reference.shape)) <= matching.tolerances[value]:
            return None
    return twins[-1] if twins else None


def _observation(matching: MatchedPasses, value: TorchValue, weights: Weights) -> Cause | None:
    """What is plain to see, when no mistake is proved."""
    if value.maker is not None and value.maker.random_shapes and not weights_of(value.maker.module):
        return Cause("dropout is misplaced: torch has it here, and JAX elsewhere")
    lacking = [own for own in value.sources if own.place is None and own not in weights]
    missing = [own.title for own in lacking if not own.is_waived and not is_plain(own.array)]
    # Ports add up the two biases of a recurrent layer.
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


def _differing_positions(
    matching: MatchedPasses, value: TorchValue, match: Counterpart
) -> Cause | None:
    difference = np.abs(match.reference.difference(matching.aligned(match))).max(axis=-1)
    differs = difference > matching.tolerances[value] * match.reference.peak
    if not differs.any() or differs.mean() > 0.5 or differs.any(axis=1).all():
        return None
    return Cause(
        f"only {differs.sum()} of {differs.size} positions differ, so look at the masks. "
        "If these positions are padding, mark them with `padding=`"
    )
