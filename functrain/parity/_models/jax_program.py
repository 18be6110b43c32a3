"""One call of a JAX model as a flat list of steps. Activations are computed again, not kept."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.types import DType, HostArray, Shape
from functrain.parity._models.source_lines import Line

# These move or copy elements and compute nothing.
REARRANGING = {
    "broadcast_in_dim",
    "convert_element_type",
    "copy",
    "dynamic_slice",
    "reshape",
    "slice",
    "split",
    "squeeze",
    "transpose",
    "unstack",
}


@dataclass(eq=False, repr=False)
class Node:
    """One value. A leaf (an input, a weight or a literal) has its `array` and no `step`."""

    index: int
    shape: Shape
    dtype: DType
    step: "Step | None" = None
    array: Any = None
    is_differentiable: bool = False
    readers: list["Step"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def line(self) -> Line | None:
        return None if self.step is None else self.step.line

    @cached_property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @cached_property
    def is_inexact(self) -> bool:
        """Whether it can have a gradient. Some rotary embeddings use complex values."""
        return bool(jnp.issubdtype(self.dtype, jnp.inexact))

    @property
    def is_real(self) -> bool:
        """Whether it holds plain numbers, and not random keys, tokens or complex numbers."""
        kinds = (jnp.floating, jnp.integer, jnp.bool)
        return self.size > 0 and any(jnp.issubdtype(self.dtype, kind) for kind in kinds)


@dataclass(eq=False, repr=False)
class Step:
    """One operation.

    Attributes:
        function: Takes the inputs' arrays, and whether to compute in float64.
        is_bypassed: Whether the gradient takes another way, as inside a custom derivative.
    """

    name: str
    function: Callable[[Sequence[Any], bool], Sequence[Any]]
    inputs: list[Node]
    line: Line | None
    outputs: list[Node] = field(default_factory=list)
    is_bypassed: bool = False

    @cached_property
    def passes_gradients(self) -> bool:
        return self.name != "stop_gradient" and any(own.is_differentiable for own in self.inputs)


@dataclass(eq=False, repr=False)
class Program:
    """The steps that one call took, with every loop unrolled and every branch decided.

    Attributes:
        series: For each value in the body of a `scan`, its node in each iteration.
        closed: The operations whose inner values could not be seen.
    """

    float64: bool
    nodes: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    inputs: dict[Node, str] = field(default_factory=dict)
    outputs: list[tuple[str, Node]] = field(default_factory=list)
    series: list[list[Node]] = field(default_factory=list)
    closed: list[Step] = field(default_factory=list)

    def add_node(self, shape: Shape, dtype: DType, step: Step | None = None) -> Node:
        node = Node(len(self.nodes), shape, dtype, step)
        self.nodes.append(node)
        if step is not None:
            step.outputs.append(node)
            node.is_differentiable = node.is_inexact and step.passes_gradients
        return node

    def add_step(self, step: Step) -> None:
        self.steps.append(step)
        for node in step.inputs:
            node.readers.append(step)

    def add_stack(self, rows: list[Node]) -> Node:
        step = Step("stack", stack, rows, rows[0].line, is_bypassed=True)
        self.add_step(step)
        return self.add_node((len(rows), *rows[0].shape), rows[0].dtype, step)

    def run(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        with jax.enable_x64(True) if self.float64 else contextlib.nullcontext():
            return step.function(arrays, self.float64)

    def steps_to(self, nodes: Iterable[Node]) -> list[Step]:
        needed = {node.step for node in ancestors(nodes)}
        return [step for step in self.steps if step in needed]

    def evaluate(self, nodes: Collection[Node]) -> Iterator[tuple[Node, HostArray]]:
        """Each of `nodes` with its array, in order. An array is dropped after its last use."""
        wanted = set(nodes)
        for node in sorted(wanted, key=lambda own: own.index):
            if node.step is None:
                yield node, np.asarray(node.array)
        steps = self.steps_to(wanted)
        live = Live(steps)
        for step in steps:
            arrays = self.run(step, live.read(step))
            live.write(step, arrays)
            for node, array in zip(step.outputs, arrays, strict=True):
                if node in wanted:
                    yield node, np.asarray(array)

    def array(self, node: Node) -> HostArray:
        return dict(self.evaluate([node]))[node]


class Live:
    """The arrays that some of `steps` have yet to read."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._reads: Counter[Node] = Counter()
        for step in steps:
            self._reads.update(step.inputs)
        self._arrays: dict[Node, Any] = {}

    def read(self, step: Step) -> list[Any]:
        arrays = [self._arrays.get(node, node.array) for node in step.inputs]
        self._reads.subtract(step.inputs)
        for node in step.inputs:
            if not self._reads[node]:
                self._arrays.pop(node, None)
        return arrays

    def write(self, step: Step, arrays: Sequence[Any]) -> None:
        for node, array in zip(step.outputs, arrays, strict=True):
            if self._reads[node]:
                self._arrays[node] = array


def stack(rows: Sequence[Any], float64: bool) -> list[Any]:
    if all(map(_fits_numpy, rows)):
        return [np.stack(rows)]
    return [jnp.stack(rows)]


def unstack(arrays: Sequence[Any], float64: bool) -> list[Any]:
    if _fits_numpy(arrays[0]):
        return list(np.asarray(arrays[0]))  # views, so stacked weights are not copied
    return list(jnp.unstack(arrays[0]))


def _fits_numpy(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and isinstance(array.dtype, np.dtype)


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    found = set(nodes)
    pending = list(found)
    while pending:
        step = pending.pop().step
        if step is not None:
            new = set(step.inputs) - found
            found |= new
            pending.extend(new)
    return found


def descendants(nodes: Iterable[Node], through: Collection[str] | None = None) -> list[Node]:
    """All that is computed from `nodes`, in order; with `through`, by these operations alone."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        for step in pending.pop().readers:
            if through is None or step.name in through:
                new = set(step.outputs) - found
                found |= new
                pending.extend(new)
    return sorted(found, key=lambda node: node.index)
