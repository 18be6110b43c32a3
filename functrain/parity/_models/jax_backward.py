"""The gradient of every value in a `Program`, by one backward pass over its steps."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from functrain._core.types import HostArray
from functrain.parity._models.jax_program import Live, Node, Program, Step

_Pullback = Callable[[list[Any]], Sequence[Any]]


def gradients(
    program: Program, seeds: Mapping[Node, HostArray]
) -> Iterator[tuple[Node, HostArray]]:
    """Each node that the gradient reaches, with its gradient, from the outputs back.

    It is taken in the model's own dtypes, for which its custom derivatives were traced.
    """
    steps = program.steps_to(seeds)
    pullbacks = _forward(steps)
    unread: Counter[Node] = Counter()
    for step in steps:
        unread.update(step.inputs)
    totals = {node: seed.astype(node.dtype) for node, seed in seeds.items()}

    for step in reversed(steps):
        outputs = [node for node in step.outputs if node.is_inexact]
        reached = {node: totals.pop(node) for node in outputs if node in totals}
        yield from reached.items()
        pullback = pullbacks.pop(step, None)
        if reached and pullback is not None:
            cotangents = [_or_zeros(reached, node) for node in outputs]
            for position, share in zip(_moving(step), pullback(cotangents), strict=True):
                node, share = step.inputs[position], np.asarray(share)
                totals[node] = np.asarray(totals[node] + share) if node in totals else share
        unread.subtract(step.inputs)
        for node in step.inputs:
            if node.step is None and not unread[node] and node in totals:
                yield node, totals.pop(node)
    yield from totals.items()  # inputs that the model returns as they are


def _or_zeros(gradients: Mapping[Node, HostArray], node: Node) -> HostArray:
    return gradients[node] if node in gradients else np.zeros(node.shape, node.dtype)


def _moving(step: Step) -> list[int]:
    """The positions of the inputs that get a gradient."""
    if step.is_bypassed or not step.passes_gradients:
        return []
    count = len(step.inputs)
    if step.name.startswith("custom_"):
        count -= len(step.outputs)  # the last inputs are the results from inside the call
    return [at for at, node in enumerate(step.inputs[:count]) if node.is_differentiable]


def _forward(steps: list[Step]) -> dict[Step, _Pullback]:
    live, pullbacks = Live(steps), {}
    for step in steps:
        arrays = live.read(step)
        if _moving(step) and any(node.is_inexact for node in step.outputs):
            outputs, pullbacks[step] = _with_pullback(step, arrays)
        else:
            outputs = step.function(arrays, False)
        live.write(step, outputs)
    return pullbacks


def _with_pullback(step: Step, arrays: list[Any]) -> tuple[Sequence[Any], _Pullback]:
    positions = _moving(step)

    def function(*moving: jax.Array) -> tuple[list[Any], Sequence[Any]]:
        inputs = list(arrays)
        for position, array in zip(positions, moving, strict=True):
            inputs[position] = array
        outputs = step.function(inputs, False)
        pairs = zip(step.outputs, outputs, strict=True)
        return [array for node, array in pairs if node.is_inexact], outputs

    _, pullback, outputs = jax.vjp(function, *(arrays[at] for at in positions), has_aux=True)
    return outputs, pullback
