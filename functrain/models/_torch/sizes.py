"""Tensors without data whose sizes are symbols, and what the trace then assumes about those."""

import linecache
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.numbers import int_oo

from functrain.models._graph import Formula, Graph, Path
from functrain.models._torch import frames
from functrain.models._torch.tape import Tensor

# These pick a backend by the sizes, and the result's shape is the same with each.
_WITH_BACKENDS = ("conv", "batch_norm", "scaled_dot_product_attention", "matmul", "linear")
# As kernels do, these ask whether a size is 1 for its strides, or for a check that the source has.
_SAME_AT_ONE = {"_verify_batch_size", "multi_head_attention_forward"}
_EXPANDS = re.compile(
    r"( *)if (\w+) != (\w+)\.shape\[0\]:\n +\3 = \3\.expand\(\2, -1\)\n\1(?!el|#)\S"
)


class _Guards(list[Any]):
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def append(self, guard: Any) -> None:
        if not any(abs(number) >= 2**62 for number in guard.expr.atoms(sympy.Integer)):
            self._graph.conditions.setdefault(guard.expr, frames.current_line())
        super().append(guard)


class _Assumptions(ShapeEnv):  # type: ignore[misc]
    """It answers, but does not remember, what cannot change JAX's result."""

    kernel: Callable[[], str | None]

    def evaluate_sym_node(
        self, node: Any, size_oblivious: bool = False, fallback_value: Any = None
    ) -> Any:
        if fallback_value is None and isinstance(node.hint, bool) and self._is_needless(node):
            return sympy.true if node.hint else sympy.false
        is_about_data = node.hint is None and node.pytype is bool and self.kernel() is None
        if is_about_data and (answer := frames.answer_that_does_not_raise()) is not None:
            return sympy.true if answer else sympy.false
        return super().evaluate_sym_node(node, size_oblivious, fallback_value)

    def _is_needless(self, node: Any) -> bool:
        fact, kernel = node.expr if node.hint else sympy.Not(node.expr), self.kernel()
        if kernel is not None and kernel.startswith(_WITH_BACKENDS):
            return not isinstance(fact, sympy.Eq | sympy.And)
        parts = fact.args if isinstance(fact, sympy.And | sympy.Or) else [fact]
        if not all(isinstance(part, sympy.Ne) and part.rhs == 1 for part in parts):
            return False
        callers = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
        return kernel is not None or not _SAME_AT_ONE.isdisjoint(callers) or _only_expands()


def _only_expands() -> bool:
    """Whether the `if` that asks guards just an `expand`, which does nothing to a batch of 1."""
    frame = frames.model_frame()
    if frame is None:
        return False
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:3]
    return _EXPANDS.match("".join(lines)) is not None


class FreeSizes:
    def __init__(self, graph: Graph, kernel: Callable[[], str | None]) -> None:
        """`kernel` gives the operation whose result's shape is being worked out, if any."""
        self._graph = graph
        self._env = _Assumptions(duck_shape=False, specialize_zero_one=False)
        self._env.guards, self._env.kernel = _Guards(graph), kernel
        self.mode = FakeTensorMode(shape_env=self._env, allow_fallback_kernels=False)
        self.mode.cache_enabled = False  # with symbols, making an entry costs more than it saves

    def symbol(self, example: int, path: Path, axis: int) -> Any:
        source = ConstantSource(f"size{len(self._graph.symbols)}")
        symbol = self._env.create_symbol(example, source, DimDynamic.DYNAMIC, positive=True)
        self._env.constrain_symbol_range(symbol, 1, int_oo)
        self._graph.symbols[symbol] = (path, axis)
        return self._env.create_symintnode(symbol, hint=example, source=source)

    def fake(self, shape: Any, dtype: Any) -> Tensor:
        with self.mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    def settle(self) -> None:
        """Write the sizes in the fewest symbols, now that it is known which are equal or fixed."""
        graph, simplest = self._graph, self._env.replace
        graph.sizes = {token: simplest(formula) for token, formula in graph.sizes.items()}
        conditions = {}
        for symbol in graph.symbols:
            if simplest(symbol) != symbol:
                conditions[sympy.Eq(symbol, simplest(symbol), evaluate=False)] = ""
        for condition, line in graph.conditions.items():
            conditions.setdefault(_balanced(simplest(condition)), line)
        conditions.pop(sympy.true, None)
        graph.conditions = _without_repeats(conditions)


def _balanced(condition: Formula) -> Formula:
    """`a - b <= 0` as `a <= b`."""
    if not condition.is_Relational:
        return condition
    terms = sympy.Add.make_args(condition.lhs - condition.rhs)
    left = sympy.Add(*(term for term in terms if not term.could_extract_minus_sign()))
    right = -sympy.Add(*(term for term in terms if term.could_extract_minus_sign()))
    return condition.func(left, right)


def _without_repeats(conditions: dict[Formula, str]) -> dict[Formula, str]:
    kept: dict[Formula, str] = {}
    for condition, line in conditions.items():
        if isinstance(condition, sympy.Ne) and sympy.Gt(*condition.args) in conditions:
            continue
        if isinstance(condition, sympy.Le) and condition.func(*condition.args[::-1]) in conditions:
            condition = sympy.Eq(*sympy.ordered(condition.args))
        kept.setdefault(condition, line)
    return kept
