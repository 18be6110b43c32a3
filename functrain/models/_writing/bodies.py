"""The lines of one scope, with its sizes read from shapes and its weights from `p`."""

import ast
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from functrain.models._formulas import formula_code
from functrain.models._graph import FUNCTION, Formula, Graph, Scope, Statement, literal
from functrain.models._nests import path_text
from functrain.models._runtime.structure import split_name
from functrain.models._writing import variables
from functrain.models._writing.loops import Call, Loop, assignment, is_array
from functrain.models._writing.pruning import arrays_in
from functrain.models._writing.trees import names_in, parsed, rewritten

_NO_AUTOCAST = "functrain_no_autocast"  # the scope that `precision.no_autocast` opens


class NotStackableError(Exception):
    """The layers of this container do not run as one regular loop."""


@dataclass
class Body:
    arguments: list[str]
    lines: list[ast.stmt]
    sizes: list[Formula]
    """What its caller must pass after the arrays, since no shape here has it."""


@dataclass
class Callee:
    """How to call the function that a scope has become."""

    name: str
    sizes: list[Formula]
    context: list[str]
    """Which of `p`, `train` and `keys` it takes."""
    options: dict[str, str] = field(default_factory=dict)
    stores: bool = False


def write_body(
    scope: Scope, graph: Graph, callees: Mapping[Scope, Callee], stacks: Mapping[str, int]
) -> Body:
    """`stacks` has the containers whose layers are stacked, and how many layers each has."""
    return _Writer(scope, graph, callees, stacks).body()


class _Writer:
    def __init__(
        self, scope: Scope, graph: Graph, callees: Mapping[Scope, Callee], stacks: Mapping[str, int]
    ) -> None:
        self._scope, self._graph, self._callees, self._stacks = scope, graph, callees, stacks
        self._arguments = scope.parameters + scope.inputs
        if scope is graph.root:  # one that is otherwise unused may give a size
            self._arguments = [value.token for value in graph.inputs.values()]
        self._wishes: dict[str, str] = {}
        self._numbers = itertools.count(len(graph.values) + len(graph.sizes))
        self._formulas = dict(graph.sizes)
        self._size_tokens = {formula: token for token, formula in graph.sizes.items()}
        self._from_arguments: dict[Formula, str] = {}
        self._from_caller: dict[Formula, str] = {}

    def body(self) -> Body:
        scope = self._scope
        lines = parsed("\n".join(self._text()))
        lines = self._with_sizes([rewritten(line, self._weight) for line in lines])
        arguments = [*self._arguments, *self._from_caller.values()]
        if scope is self._graph.root:
            used = set(names_in(lines))
            taken = [(v.token, path) for path, v in self._graph.inputs.items() if v.token in used]
            self._wishes |= {token: path[-1] for token, path in taken if isinstance(path[-1], str)}
            lines[:0] = parsed("\n".join(f"{t} = {path_text('inputs', path)}" for t, path in taken))
            arguments = []
        callees = [self._callees[s.scope] for s in scope.body if s.scope is not None]
        named = scope.names | {token: token for token in self._from_arguments.values()}
        lines = variables.store_at_once(lines)
        lines = variables.inline(lines, named, {callee.name for callee in callees if callee.stores})
        wishes = {token: self._graph.hints.get(token, "x") for token in self._arguments}
        lines, arguments = variables.give_names(
            lines, arguments, wishes | self._wishes | scope.names, scope.second_names
        )
        return Body(arguments, lines, list(self._from_caller))

    def _text(self) -> list[str]:
        scope = self._scope
        pieces: list[str | Loop] = []
        for statement in scope.body:
            self._wishes |= dict.fromkeys(statement.targets, statement.hint)
            if statement.scope is None or statement.scope.returns is not None:
                pieces.append(self._plain(statement))
                continue
            call = self._call(statement, statement.scope)
            if not (pieces and isinstance(pieces[-1], Loop) and pieces[-1].extend(call)):
                pieces.append(Loop(call))
        returns = scope.returns or ", ".join(scope.outputs)
        if scope is self._graph.root:
            outputs = self._new_token("outputs")
            pieces.append(f"{outputs} = {returns}")
            returns = f"{outputs}, {{name: looked_up(p, name) for name in buffers}}"
        lines, used = [f"return {returns}"] * bool(returns), set(arrays_in(returns))
        for piece in reversed(pieces):
            lines.append(piece if isinstance(piece, str) else self._loop(piece, used))
            used.update(arrays_in(lines[-1]))
        return lines[::-1]

    def _plain(self, statement: Statement) -> str:
        code = statement.code
        if statement.scope is not None:
            call = self._call(statement, statement.scope)
            rest = [*call.arguments, *(f"{name}={value}" for name, value in call.options)]
            code = f"{code[:-1].replace(FUNCTION, call.function)}, {', '.join(rest)})"
        if statement.stores is not None:
            return f"{self._reference(statement.stores)} = {code}"
        line = f"{', '.join(statement.targets)}{',' * statement.unpacks} = {code}"
        return f"with jax.named_scope({_NO_AUTOCAST!r}): {line}" if statement.in_float32 else line

    def _call(self, statement: Statement, scope: Scope) -> Call:
        callee = self._callees[scope]
        for token in statement.targets:
            self._wishes[token] = scope.names.get(token, self._graph.hints.get(token, "x"))
        arguments = [*scope.inputs, *map(self._size_token, callee.sizes)]
        options = callee.options | {name: name for name in callee.context if name != "p"}
        return Call(
            callee.name,
            scope.path or "",
            "p" in callee.context,
            tuple(arguments),
            tuple(options.items()),
            tuple(statement.targets),
            statement.checkpointed,
        )

    def _loop(self, loop: Loop, used: set[str]) -> str:
        first = loop.calls[0]
        if len(loop.calls) == 1 or self._scope.reach(loop.container) is None:
            lines = []
            for call in loop.calls:
                weights = self._reference(call.path) if call.takes_weights else ""
                lines.append(assignment(call.targets, call.code(weights, call.operands)))
            return "\n".join(lines)
        weights = self._reference(loop.container)
        if loop.container not in self._stacks:
            return loop.lines(weights, used, self._token_like)
        is_whole = len(loop.calls) == self._stacks[loop.container] and first.takes_weights
        results = zip(*(call.targets for call in loop.calls), strict=True)
        if not is_whole or not all(
            map(self._are_alike, [*loop.varying(), *loop.carries(), *results])
        ):
            raise NotStackableError(loop.container)
        return loop.scan(weights, used, self._token_like)

    def _are_alike(self, operands: tuple[str, ...]) -> bool:
        if not all(map(is_array, operands)):
            return False
        graph = self._graph
        return len({(graph.values[t].dtype, *graph.formulas(t)) for t in operands}) == 1

    def _new_token(self, wish: str, kind: str = "v") -> str:
        token = f"_{kind}{next(self._numbers)}"
        self._wishes[token] = wish
        return token

    def _token_like(self, other: str) -> str:
        return self._new_token(self._scope.names.get(other) or self._wishes.get(other, "collected"))

    def _reference(self, name: str) -> str:
        """Code for a weight, or for those of a module."""
        for container in self._stacks:
            is_inside = name != container and Scope("", container).reach(name) is not None
            if is_inside and self._scope.reach(container) is not None:
                raise NotStackableError(container)
        relative = self._scope.reach(name)
        return (
            "p" + "".join(f"[{literal(part)}]" for part in split_name(relative))
            if relative
            else "p"
        )

    def _weight(self, node: ast.AST) -> ast.AST | None:
        if not isinstance(node, ast.Name) or node.id in self._arguments:
            return None
        for name in self._graph.weights.get(node.id, ()):
            if self._scope.reach(name) is not None:
                return ast.parse(self._reference(name), mode="eval").body
        return None

    def _size_token(self, formula: Formula) -> str:
        if formula not in self._size_tokens:
            token = self._size_tokens[formula] = self._new_token("size", "s")
            self._formulas[token] = formula
        return self._size_tokens[formula]

    def _with_sizes(self, lines: list[ast.stmt]) -> list[ast.stmt]:
        earlier: list[str] = []
        for line in lines:
            own = set(names_in([line], ast.Store))
            read = [token for token in names_in([line]) if token in self._graph.values]
            # An array that the line reads anyway is the best one to ask for a size.
            # What a loop hands on may change its shape from pass to pass.
            arrays = [token for token in read + earlier[::-1] if token not in own]

            def size(node: ast.AST, arrays: list[str] = arrays) -> ast.AST | None:
                if not isinstance(node, ast.Name) or node.id not in self._formulas:
                    return None
                code = formula_code(self._formulas[node.id], lambda part: self._size(part, arrays))
                return ast.parse(code, mode="eval").body

            rewritten(line, size)
            if isinstance(line, ast.Assign):
                earlier += [
                    token for token in names_in([line], ast.Store) if token in self._graph.values
                ]
        return self._shape_lines() + lines

    def _size(self, formula: Formula, arrays: list[str]) -> str | None:
        """Code for a size, or `None` to build it from its parts."""
        if self._axis_with(formula, self._arguments):
            return self._size_variable(formula, self._from_arguments)
        symbols = formula.free_symbols
        is_short = formula.count_ops() <= 2
        if is_short and all(self._axis_with(symbol, self._arguments) for symbol in symbols):
            return None
        if place := self._axis_with(formula, arrays):
            return f"{place[0]}.shape[{place[1]}]"
        parts = formula.find(lambda part: part.free_symbols)
        if self._scope is self._graph.root or any(
            self._axis_with(part, self._arguments + arrays) for part in parts
        ):
            return None
        return self._size_variable(formula, self._from_caller)

    def _axis_with(self, formula: Formula, arrays: list[str]) -> tuple[str, int] | None:
        for token in arrays:
            formulas = self._graph.formulas(token)
            if formula in formulas:
                return token, formulas.index(formula)
        return None

    def _size_variable(self, formula: Formula, known: dict[Formula, str]) -> str:
        if formula not in known:
            known[formula] = self._new_token(_size_name(formula, self._graph))
        return known[formula]

    def _shape_lines(self) -> list[ast.stmt]:
        by_array: dict[str, dict[int, str]] = {}
        for formula, variable in self._from_arguments.items():
            place = self._axis_with(formula, self._arguments)
            assert place is not None
            by_array.setdefault(place[0], {})[place[1]] = variable
        lines = []
        for token, by_axis in by_array.items():
            if len(by_axis) == 1:
                lines += [f"{name} = {token}.shape[{axis}]" for axis, name in by_axis.items()]
            else:
                axes = range(self._graph.values[token].ndim)
                lines.append(
                    f"{', '.join(by_axis.get(axis, '_') for axis in axes)} = {token}.shape"
                )
        return parsed("\n".join(lines))


def _size_name(formula: Formula, graph: Graph) -> str:
    if len(formula.free_symbols) != 1:
        return "size"
    path, axis = graph.symbols[next(iter(formula.free_symbols))]
    if graph.inputs[path].ndim == 4:
        return ("batch", "channels", "height", "width")[axis]
    return "length" if axis else "batch"
