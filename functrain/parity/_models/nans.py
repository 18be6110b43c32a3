"""Where the NaNs in a JAX model's outputs come from."""

import numpy as np

from functrain.parity._models.jax_program import Node, Program, ancestors


def origin_of_nans(program: Program) -> Node | None:
    """The earliest value whose NaNs reach an output. Those that a `where` drops are harmless."""
    outputs = _with_nans(program, {node for _, node in program.outputs})
    if not outputs:
        return None
    with_nans = _with_nans(program, ancestors(outputs))
    node = _earliest(outputs)
    while node.step is not None and with_nans.intersection(node.step.inputs):
        node = _earliest(with_nans.intersection(node.step.inputs))
    return node


def _with_nans(program: Program, nodes: set[Node]) -> set[Node]:
    floats = [node for node in nodes if node.is_float]
    return {node for node, array in program.evaluate(floats) if np.isnan(array).any()}


def _earliest(nodes: set[Node]) -> Node:
    return min(nodes, key=lambda node: node.index)
