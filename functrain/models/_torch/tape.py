"""The statements so far, and which array each tensor holds now.

JAX's arrays never change. So a write in place gives the tensor a new array, does the same for the
tensor that it is a view of, and makes the other views stale. They are taken again when read.
"""

import contextlib
import keyword
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias

import torch

from functrain.models._formulas import formula_code
from functrain.models._graph import TOKEN, Code, Formula, Graph, Scope, Size, Statement, Value
from functrain.models._torch import frames

Tensor: TypeAlias = Any
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_RESHAPES = "view reshape view_as reshape_as _unsafe_view flatten unflatten squeeze unsqueeze"
_LONGEST_FORMULA = 60  # operations; beyond that, torch takes seconds for each view of a tensor


class StoppedError(Exception):
    """The trace cannot go past a problem, which is already on the tape."""


@dataclass(eq=False)
class Slot:
    value: Value
    untracked: bool = False
    """It was made under `no_grad`, so its gradient must be stopped before it is used outside."""
    view: "View | None" = None
    version: int = 0
    is_parameter: bool = False

    @property
    def root(self) -> "Slot":
        return self if self.view is None else self.view.parent.root


@dataclass(frozen=True)
class View:
    parent: Slot
    operation: str
    code: str
    token: str
    """What stands for the parent in `code`."""

    def of(self, parent: str) -> str:
        return TOKEN.sub(lambda match: parent if match[0] == self.token else match[0], self.code)


class Tape:
    def __init__(self) -> None:
        self.graph = Graph(Scope("apply", ""))
        self.scopes = [self.graph.root]
        self.problems: dict[str, None] = {}
        self.in_float32 = False
        self.items: dict[Formula, Value] = {}
        """The array behind each number that `.item()` gave."""
        self.constants: dict[str, Callable[[], Tensor]] = {}
        """How to compute the arrays that depend on no weight, input or draw."""
        self.namespaces: dict[int, dict[str, Any]] = {}
        """The globals of the code that has run."""
        self._slots: dict[int, tuple[Tensor, Slot]] = {}
        self._size_tokens: dict[Formula, Size] = {}

    def refuse(self, problem: str, way_out: str) -> None:
        """Note a problem and go on, so that one error can list them all."""
        self.problems[f"{problem}\n    {frames.current_line()}\n    {way_out}"] = None

    def stop(self, problem: str, way_out: str) -> NoReturn:
        self.refuse(problem, way_out)
        raise StoppedError

    def number(self, number: Any) -> Any:
        """A number as the table of operations sees it."""
        if not isinstance(number, SYMBOLIC):
            return number
        formula = number.node.expr
        if not formula.free_symbols:
            return number.node.pytype(formula)
        if formula.free_symbols.isdisjoint(self.items):
            return self._size(formula)
        return Code(formula_code(formula, self._known))

    def _known(self, formula: Formula) -> str | None:
        if formula in self.items:
            return f"{self.items[formula]}"
        return f"{self._size(formula)}" if formula.free_symbols.isdisjoint(self.items) else None

    def _size(self, formula: Formula) -> Size:
        if formula not in self._size_tokens:
            if formula.count_ops() > _LONGEST_FORMULA:  # the next trace fixes more of the sizes
                raise OverflowError(f"the size {formula} is too intricate")
            size = self._size_tokens[formula] = Size(f"_s{len(self._size_tokens)}")
            self.graph.sizes[size.token] = formula
        return self._size_tokens[formula]

    def new_value(self, like: Tensor | Value, differentiable: bool) -> Value:
        if isinstance(like, Value):
            shape, dtype = like.shape, like.dtype
        else:
            shape, dtype = tuple(map(self.number, like.shape)), str(like.dtype).split(".")[1]
        is_inexact = "float" in dtype or "complex" in dtype
        value = Value(f"_v{len(self.graph.values)}", shape, dtype, differentiable and is_inexact)
        self.graph.values[value.token] = value
        return value

    def is_differentiable(self, code: str) -> bool:
        if code.startswith("jax.lax.stop_gradient("):
            return False
        values = map(self.graph.values.get, TOKEN.findall(code))
        return any(value is not None and value.differentiable for value in values)

    def emit(self, code: str, like: Tensor | Value, hint: str = "x") -> Value:
        value = self.new_value(like, self.is_differentiable(code))
        self.append(Statement([value.token], code, hint))
        return value

    def emit_several(self, code: str, likes: Any, hint: str = "x") -> list[Value]:
        values = [self.new_value(like, self.is_differentiable(code)) for like in likes]
        self.append(Statement([value.token for value in values], code, hint, unpacks=True))
        return values

    def append(self, statement: Statement) -> None:
        self.scopes[-1].body.append(statement)

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        self.scopes.append(scope)
        try:
            yield
        finally:
            self.scopes.pop()

    def has_read(self, token: str) -> bool:
        for scope in self.graph.root.scopes():
            if any(token in TOKEN.findall(statement.code) for statement in scope.body):
                return True
        return False

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._slots

    def slot(self, tensor: Tensor) -> Slot:
        return self._slots[id(tensor)][1]

    def bind(self, tensor: Tensor, slot: Slot) -> None:
        self._slots[id(tensor)] = (tensor, slot)

    def name_variables(self, variables: Mapping[str, Any] | None = None) -> None:
        """Take the names that the user's code has for its tensors."""
        pairs = list((variables or {}).items())
        if variables is None and (frame := frames.model_frame()):
            pairs = frames.variables_of(frame)
            self.namespaces[id(frame.f_globals)] = frame.f_globals
        for name, variable in pairs:
            name = "x" if name == "input" else str(name).strip("_")
            if not name.isidentifier() or keyword.iskeyword(name) or not self.knows(variable):
                continue
            token = self.slot(variable).value.token
            if self.scopes[-1].names.setdefault(token, name) != name:
                self.scopes[-1].second_names.setdefault(token, name)
            self.graph.hints.setdefault(token, name)

    def read(self, slot: Slot) -> Value:
        if slot.view is not None and slot.version != slot.root.version:
            parent = self.read(slot.view.parent)
            slot.value = self.emit(slot.view.of(parent.token), slot.value)
            slot.version = slot.root.version
        if slot.untracked and torch.is_grad_enabled():
            slot.value, slot.untracked = self.detached(slot.value), False
        return slot.value

    def detached(self, value: Value) -> Value:
        if not value.differentiable:
            return value
        return self.emit(f"jax.lax.stop_gradient({value})", value, "detached")

    def write(self, slot: Slot, new: Value) -> None:
        old = self.read(slot)
        if not torch.is_grad_enabled() and not slot.untracked:
            new = self._unseen_by_autograd(old, new)
        if slot.view is None:
            slot.version += 1
        else:
            self.write(slot.view.parent, self._written_through(slot.view, new))
        slot.value, slot.version = new, slot.root.version

    def _unseen_by_autograd(self, old: Value, new: Value) -> Value:
        if old.differentiable:
            return self.emit(f"straight_through({old}, {new})", old)
        return self.detached(new)

    def _written_through(self, view: View, new: Value) -> Value:
        """The parent's array, once its view has become `new`."""
        parent = self.read(view.parent)
        if view.operation == "detach":
            return self._unseen_by_autograd(parent, new)
        if new.dtype != parent.dtype:
            self.refuse("A write into a view of another dtype", "Build a new tensor instead.")
        if view.code == view.token or view.operation == "to":
            return new
        if view.operation in _RESHAPES.split():
            return self.emit(f"{new}.reshape({parent.shape})", parent)
        if view.operation in ("transpose", "t"):
            return self.emit(view.of(new.token), parent)
        if view.operation in ("slice", "select"):
            return self.emit(f"{view.of(f'{parent}.at')}.set({new})", parent)
        return self.emit(f"write_through({parent}, lambda _: {view.of('_')}, {new})", parent)
