"""Whether the JAX model returns what the torch model returns, in the same order."""

import math
from dataclasses import dataclass, field

from functrain._core.types import HostArray
from functrain.parity._models.jax_program import Node
from functrain.parity._models.layouts import Layout, evident_layouts
from functrain.parity._models.matching import Match, Matching
from functrain.parity._models.reference import Reference


@dataclass
class Outputs:
    """By the keys of torch's outputs.

    Attributes:
        agreeing: The JAX output that has the same values.
        failing: The JAX output that should have them, or None if none has their size.
        swapped: The key under which JAX does return a failing output's values.
        only_torch: The outputs that JAX does not return.
        only_jax: The keys of JAX's outputs that torch does not return.
    """

    agreeing: dict[str, Match] = field(default_factory=dict)
    failing: dict[str, Match | None] = field(default_factory=dict)
    swapped: dict[str, str] = field(default_factory=dict)
    only_torch: list[str] = field(default_factory=list)
    only_jax: list[str] = field(default_factory=list)


def compare_outputs(matching: Matching) -> Outputs:
    """Outputs of one size pair up by their key or position. The others pair up by value."""
    ours = {key: node for key, node in matching.program.outputs if node.is_real}
    arrays = dict(matching.program.evaluate(ours.values()))
    outputs, unused, unpaired = Outputs(), set(ours), {}
    for key, value in matching.torch.outputs.items():
        reference, tolerance = matching.references[value], matching.tolerances[value]
        matches = {}
        for name, node in ours.items():
            if node.size == value.array.size:
                matches[name] = evident_match(reference, node, arrays[node])
        equal = [name for name, match in matches.items() if match.error <= tolerance]
        if key in matches and key not in equal:
            outputs.failing[key] = matches[key]
            unused.discard(key)
            if equal:
                outputs.swapped[key] = equal[0]
        elif equal:
            outputs.agreeing[key] = matches[key if key in equal else equal[0]]
            unused.difference_update(equal)
        else:
            unpaired[key] = matches

    for key, matches in unpaired.items():
        left = [name for name in matches if name in unused]
        if left:
            name = min(left, key=lambda own: matches[own].error)
            outputs.failing[key] = matches[name]
            unused.remove(name)
        else:
            outputs.only_torch.append(key)
    outputs.only_jax = [name for name in ours if name in unused]

    nothing_pairs = not outputs.agreeing and not outputs.failing
    shapes_differ = len(outputs.only_torch) == len(outputs.only_jax)
    if nothing_pairs or shapes_differ:
        outputs.failing.update(dict.fromkeys(outputs.only_torch))
        outputs.only_torch = []
    return outputs


def evident_match(reference: Reference, node: Node, array: HostArray) -> Match:
    """The error in the best layout that the shapes announce, or infinity if there is none."""
    matches = []
    for layout in evident_layouts(reference.shape, node.shape):
        error = reference.error(layout.to_torch(array, reference.shape))
        matches.append(Match(reference, node, layout, error))
    unlike = Match(reference, node, Layout.flat(node.size), math.inf)
    return min(matches, key=lambda own: own.error, default=unlike)
