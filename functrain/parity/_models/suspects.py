"""Which of the values that JAX lacks is the first one that matters."""

import math
import re
from collections.abc import Iterable

from functrain.parity._models.matching import Matching
from functrain.parity._models.torch_recording import Value, upstream

_CLOSE = 0.1
_JUMP = 5


def first_suspect(matching: Matching, failing: Iterable[Value]) -> Value | None:
    """The first value behind the `failing` ones that JAX lacks, and from which nothing agrees."""
    behind, later_errors = upstream(failing), _least_later_errors(matching)
    blamable = _blamable(matching)
    level = matching.rounding.eps
    harmless = set()
    for value in matching.torch.values:
        if matching.agrees(value):
            level = max(level, matching.nearest[value].error)
        elif value in behind and value in blamable:
            # A residual stream can dilute a small fault below the tolerance. The error still jumps.
            is_close = value in matching.nearest and matching.nearest[value].error < _CLOSE
            later = later_errors.get(value, math.inf)
            if later < math.inf and not (is_close and later > _JUMP * level):
                harmless.add(_role(value))
            elif _role(value) not in harmless:
                return _start_of_stream(matching, value, blamable)
    return None


def _role(value: Value) -> str:
    """The same in each layer of a stack. A port that folds a scale into q does so in each."""
    assert value.maker is not None
    name = f"{value.maker.name} {type(value.maker.module).__name__} {value.title}"
    return re.sub(r"\.\d+\.", ".#.", name)


def _start_of_stream(matching: Matching, value: Value, blamable: set[Value]) -> Value:
    """A norm hides a wrong factor from one branch, while the residual stream carries it on."""
    while True:
        lacking = [own for own in value.sources & blamable if not matching.agrees(own)]
        alike = [own for own in lacking if own.array.shape == value.array.shape]
        if not alike:
            return value
        value = min(alike, key=lambda own: own.index)


def first_in_chain(matching: Matching, values: Iterable[Value]) -> Value | None:
    """The first value that JAX lacks and that leads to `values` with no agreement between."""
    chain: set[Value] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.place is not None and value not in chain and not matching.agrees(value):
            chain.add(value)
            pending.extend(value.sources)
    return min(chain & _blamable(matching), key=lambda own: own.index, default=None)


def _least_later_errors(matching: Matching) -> dict[Value, float]:
    """For each value, the least error of the agreeing values that follow from it."""
    least: dict[Value, float] = {}
    for value in reversed(matching.torch.values):
        error = least.get(value, math.inf)
        if matching.agrees(value) and not matching.references[value].is_plain:
            error = min(error, matching.nearest[value].error)
        for source in value.sources:
            least[source] = min(least.get(source, math.inf), error)
    return least


def _blamable(matching: Matching) -> set[Value]:
    """Masks, positions and rotary tables take many forms, so JAX need not have torch's."""
    carry_data = {own for own in matching.torch.weights.values() if own.is_parameter}
    blamable = set()
    for value in matching.torch.values:
        is_plain = matching.references[value].is_plain
        is_data_input = value.maker is None and value.is_float and not is_plain
        if is_data_input or value.sources & carry_data:
            carry_data.add(value)
        if value.maker is None:
            continue
        if value in carry_data:
            is_mask = is_plain and not value.is_float
            if not is_mask or value.is_output:
                blamable.add(value)
        elif matching.is_near(value) and not is_plain:
            blamable.add(value)
    return blamable
