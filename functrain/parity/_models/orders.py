"""Equal numbers in a wrong order, and the call that mixes them up."""

import numpy as np

from functrain._core.types import HostArray
from functrain.parity._models.jax_program import REARRANGING, Node, descendants
from functrain.parity._models.layouts import squeezed
from functrain.parity._models.matching import Matching
from functrain.parity._models.reference import Reference, as_numbers
from functrain.parity._models.torch_recording import Call, Value

REORDERED = "JAX has the same numbers in another order"


def is_reordering(reference: Reference, array: HostArray, tolerance: float) -> bool:
    if reference.is_plain or array.size != reference.array.size:
        return False
    theirs = Reference(np.sort(reference.array, axis=None))
    return theirs.error(np.sort(as_numbers(array), axis=None)) <= tolerance


def mixer(matching: Matching, value: Value, reader: Call) -> Call:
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


def scrambled_twin(matching: Matching, value: Value) -> Node | None:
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
