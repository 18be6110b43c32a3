"""One call of a JAX model as a flat list of steps. Activations are computed again, not kept."""

import contextlib
import functools
import linecache
import math
import os
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from functrain._core.types import DType, HostArray, Shape

_Item = TypeVar("_Item")
_LIBRARIES = ("jax", "jaxlib", "jaxtyping", "flax", "equinox", "optax", "functrain")
# These move or copy elements and compute nothing.
_SLICING = {"dynamic_slice", "slice", "split", "unstack"}
_RESHAPING = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}
REARRANGING = {"convert_element_type", "copy"} | _SLICING | _RESHAPING
_Pullback = Callable[[list[Any]], Sequence[Any]]


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def short(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def user_line(equation: JaxprEqn) -> Line | None:
    """The innermost line outside the libraries, within the trace that made `equation`."""
    traceback = equation.source_info.traceback
    if traceback is None:
        return None
    for frame in traceback.frames:
        if not _is_library(frame.file_name):
            return Line(frame.file_name, frame.line_num)
        # JAX caches traces, so the frames further out may be those of some earlier caller.
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
    return None


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    for name in _LIBRARIES:
        folders = getattr(sys.modules.get(name), "__path__", ())
        if any(file.startswith(folder + os.sep) for folder in folders):
            return True
    is_installed = "site-packages" in file or "dist-packages" in file
    in_python = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen", "<string>"))
    return in_python and not is_installed


@dataclass(eq=False, repr=False)
class Node:
    """One value. A leaf (an input, a weight or a literal) has its `array` and no `step`.

    Its `key` is the same in each recording of one trace.
    """

    index: int
    shape: Shape
    dtype: DType
    step: "Operation | None" = None
    array: Any = None
    key: int = 0
    is_differentiable: bool = False
    readers: list["Operation"] = field(default_factory=list)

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
class Operation:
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
    steps: list[Operation] = field(default_factory=list)
    inputs: dict[Node, str] = field(default_factory=dict)
    outputs: list[tuple[str, Node]] = field(default_factory=list)
    series: list[list[Node]] = field(default_factory=list)
    closed: list[Operation] = field(default_factory=list)

    def add_node(self, shape: Shape, dtype: DType, step: Operation | None = None) -> Node:
        node = Node(len(self.nodes), shape, dtype, step)
        self.nodes.append(node)
        if step is not None:
            step.outputs.append(node)
            node.is_differentiable = node.is_inexact and step.passes_gradients
        return node

    def add_step(self, step: Operation) -> None:
        self.steps.append(step)
        for node in step.inputs:
            node.readers.append(step)

    def add_stack(self, rows: list[Node]) -> Node:
        step = Operation("stack", stack, rows, rows[0].line, is_bypassed=True)
        self.add_step(step)
        return self.add_node((len(rows), *rows[0].shape), rows[0].dtype, step)

    def run(self, step: Operation, arrays: Sequence[Any]) -> Sequence[Any]:
        with jax.enable_x64(True) if self.float64 else contextlib.nullcontext():
            return step.function(arrays, self.float64)

    def steps_to(self, nodes: Iterable[Node]) -> list[Operation]:
        needed = {node.step for node in ancestors(nodes)}
        return [step for step in self.steps if step in needed]

    def evaluate(self, nodes: Collection[Node]) -> Iterator[tuple[Node, HostArray]]:
        """Each of `nodes` with its array, in order. An array is dropped after its last use."""
        wanted = set(nodes)
        for node in sorted(wanted, key=lambda own: own.index):
            if node.step is None:
                yield node, np.asarray(node.array)
        steps = self.steps_to(wanted)
        live = Live(steps, {})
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

    def __init__(self, steps: Iterable[Operation], replaced: Mapping[int, HostArray]) -> None:
        self._reads: Counter[Node] = Counter()
        for step in steps:
            self._reads.update(step.inputs)
        self._arrays = {node: replaced[node.key] for node in self._reads if node.key in replaced}

    def read(self, step: Operation) -> list[Any]:
        arrays = [self._arrays.get(node, node.array) for node in step.inputs]
        self._reads.subtract(step.inputs)
        for node in step.inputs:
            if not self._reads[node]:
                self._arrays.pop(node, None)
        return arrays

    def write(self, step: Operation, arrays: Sequence[Any]) -> None:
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


def reachable(start: Iterable[_Item], neighbours: Callable[[_Item], Iterable[_Item]]) -> set[_Item]:
    reached, pending = set(), list(start)
    while pending:
        item = pending.pop()
        if item not in reached:
            reached.add(item)
            pending += neighbours(item)
    return reached


def ancestors(nodes: Iterable[Node]) -> set[Node]:
    """`nodes`, and all that they are computed from."""
    return reachable(nodes, lambda node: node.step.inputs if node.step else ())


def descendants(nodes: Iterable[Node], through: Collection[str] | None = None) -> list[Node]:
    """All that is computed from `nodes`, in order; with `through`, by these operations alone."""

    def results(node: Node) -> list[Node]:
        steps = [step for step in node.readers if through is None or step.name in through]
        return [output for step in steps for output in step.outputs]

    first = [result for node in nodes for result in results(node)]
    return sorted(reachable(first, results), key=lambda node: node.index)


def origin_of_nans(program: Program) -> Node | None:
    """The earliest value whose NaNs reach an output. Those that a `where` drops are harmless."""

    def with_nans(nodes: Iterable[Node]) -> set[Node]:
        floats = [node for node in nodes if node.is_float]
        return {node for node, array in program.evaluate(floats) if np.isnan(array).any()}

    reached = with_nans(node for _, node in program.outputs)
    spoiled, origin = with_nans(ancestors(reached)), None
    while reached:
        origin = min(reached, key=lambda node: node.index)
        reached = spoiled.intersection(origin.step.inputs if origin.step else ())
    return origin


def node_gradients(
    program: Program, seeds: Mapping[Node, HostArray], replaced: Mapping[int, HostArray]
) -> Iterator[tuple[Node, HostArray]]:
    """Each node that the gradient reaches, with its gradient, from the outputs back.

    It is taken in the model's own dtypes, for which its custom derivatives were traced. `replaced`
    has other values for some leaves, by their keys.
    """
    steps = program.steps_to(seeds)
    live, pullbacks = Live(steps, replaced), {}
    for step in steps:
        arrays = live.read(step)
        if _moving(step) and any(node.is_inexact for node in step.outputs):
            results, pullbacks[step] = _with_pullback(step, arrays)
        else:
            results = step.function(arrays, False)
        live.write(step, results)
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
            cotangents = [reached.get(own, np.zeros(own.shape, own.dtype)) for own in outputs]
            for position, share in zip(_moving(step), pullback(cotangents), strict=True):
                node, share = step.inputs[position], np.asarray(share)
                totals[node] = np.asarray(totals[node] + share) if node in totals else share
        unread.subtract(step.inputs)
        for node in step.inputs:
            if node.step is None and not unread[node] and node in totals:
                yield node, totals.pop(node)
    yield from totals.items()  # inputs that the model returns as they are


def _moving(step: Operation) -> list[int]:
    """The positions of the inputs that get a gradient."""
    if step.is_bypassed or not step.passes_gradients:
        return []
    count = len(step.inputs)
    if step.name.startswith("custom_"):
        count -= len(step.outputs)  # the last inputs are the results from inside the call
    return [at for at, node in enumerate(step.inputs[:count]) if node.is_differentiable]


def _with_pullback(step: Operation, arrays: list[Any]) -> tuple[Sequence[Any], _Pullback]:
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
