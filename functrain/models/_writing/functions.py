"""One function for all calls that do the same: in both modes, and with other numbers."""

import ast
import builtins
import collections
import difflib
import inspect
import keyword
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from functrain.models._graph import Graph, Scope
from functrain.models._writing.bodies import Body, Callee, write_body
from functrain.models._writing.trees import expression, in_order, names_in, rewritten, unused_name

_OF_APPLY = (
    "apply check_inputs p params buffers inputs key keys train step layer carry i jax jnp np"
)
_MOST_OPTIONS = 6  # calls that differ in more numbers get a function each


@dataclass
class Function:
    name: str
    parameters: list[str]
    lines: list[ast.stmt]


@dataclass(eq=False)
class _Instance:
    """One call of a module, in the modes that make it."""

    bodies: dict[Scope, Body]
    lines: list[ast.stmt] = field(default_factory=list)

    @property
    def scope(self) -> Scope:
        return next(iter(self.bodies))


def write_functions(
    graphs: list[Graph], stacks: Mapping[str, int], helpers: Mapping[str, Callable[..., Any]]
) -> tuple[list[Function], list[ast.stmt]]:
    """The functions, each after those that it calls, and the lines of `apply`."""
    levels: dict[int, list[dict[Scope, Graph]]] = collections.defaultdict(list)
    top = _pair({graph.root: graph for graph in graphs}, levels)
    callees: dict[Scope, Callee] = {}
    functions: list[Function] = []
    taken = {*helpers, *dir(builtins), *keyword.kwlist, *_OF_APPLY.split()}
    for height in range(top):
        alike: dict[object, list[_Instance]] = {}
        for scopes in levels[height]:
            bodies = {s: write_body(s, graph, callees, stacks) for s, graph in scopes.items()}
            for instance in _in_both_modes(bodies):
                arguments = tuple(instance.bodies[instance.scope].arguments)
                key = (instance.scope.kind, arguments, *map(_form, instance.lines))
                alike.setdefault(key, []).append(instance)
        for instances in alike.values():
            for group in _with_few_differences(instances):
                name = unused_name(_function_name(group[0].scope, helpers), taken.__contains__)
                taken.add(name)
                functions.append(_function(name, group, callees, helpers))
    roots = {graph.root: write_body(graph.root, graph, callees, stacks) for graph in graphs}
    return functions, _in_both_modes(roots)[0].lines


def _pair(scopes: dict[Scope, Graph], levels: dict[int, list[dict[Scope, Graph]]]) -> int:
    """File the same call of each mode together, by its height above the innermost calls."""
    children: dict[object, dict[Scope, Graph]] = {}
    for scope, graph in scopes.items():
        counts: collections.Counter[object] = collections.Counter()
        for child in (statement.scope for statement in scope.body if statement.scope):
            counts[child.kind, child.path] += 1
            key = (child.kind, child.path, counts[child.kind, child.path])
            children.setdefault(key, {})[child] = graph
    height = max((_pair(child, levels) + 1 for child in children.values()), default=0)
    levels[height].append(scopes)
    return height


def _in_both_modes(bodies: dict[Scope, Body]) -> list[_Instance]:
    first, *others = bodies.values()
    if not others:
        return [_Instance(bodies, first.lines)]
    if first.arguments != others[0].arguments:
        return [_Instance({scope: body}, body.lines) for scope, body in bodies.items()]
    return [_Instance(bodies, _merged(first.lines, others[0].lines))]


def _merged(training: list[ast.stmt], evaluating: list[ast.stmt]) -> list[ast.stmt]:
    """Lines that run just the first if `train` is true, and otherwise just the second."""
    forms = list(map(_form, training)), list(map(_form, evaluating))
    lines: list[ast.stmt] = []
    for kind, a, a_end, b, b_end in difflib.SequenceMatcher(None, *forms, False).get_opcodes():
        first, second = training[a:a_end], evaluating[b:b_end]
        if kind == "equal":
            lines += map(_with_numbers_by_mode, first, second)
        elif first:
            lines.append(ast.If(expression("train"), first, second))
        else:
            lines.append(ast.If(expression("not train"), second, []))
    return lines


def _with_numbers_by_mode(training: ast.stmt, evaluating: ast.stmt) -> ast.stmt:
    changes: dict[ast.AST, ast.expr] = {}
    for one, other in zip(_numbers([training]), _numbers([evaluating]), strict=True):
        if one.value is True and other.value is False:
            changes[one] = expression("train")
        elif repr(one.value) != repr(other.value):
            changes[one] = expression(f"{one.value!r} if train else {other.value!r}")
    return rewritten(training, changes.get) if changes else training


def _is_number(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float)


def _numbers(lines: list[ast.stmt]) -> list[ast.Constant]:
    nodes = [node for line in lines for node in in_order(line)]
    return [node for node in nodes if isinstance(node, ast.Constant) and _is_number(node)]


def _form(node: object) -> str:
    """The code without its numbers."""
    if isinstance(node, list):
        return f"[{','.join(map(_form, node))}]"
    if not isinstance(node, ast.AST):
        return repr(node)
    if _is_number(node):
        return "#"
    return f"{type(node).__name__}({','.join(_form(part) for _, part in ast.iter_fields(node))})"


def _columns(instances: list[_Instance]) -> list[tuple[str, ...]]:
    """For each number in the code, what it is in each instance."""
    rows = [[repr(number.value) for number in _numbers(each.lines)] for each in instances]
    return list(zip(*rows, strict=True))


def _with_few_differences(instances: list[_Instance]) -> list[list[_Instance]]:
    columns = _columns(instances)
    if len({column for column in columns if len(set(column)) > 1}) <= _MOST_OPTIONS:
        return [instances]
    groups: dict[object, list[_Instance]] = {}
    for instance, row in zip(instances, zip(*columns, strict=True), strict=True):
        groups.setdefault(row, []).append(instance)
    return list(groups.values())


def _function(
    name: str,
    instances: list[_Instance],
    callees: dict[Scope, Callee],
    helpers: Mapping[str, Callable[..., Any]],
) -> Function:
    """The first instance's code, with a keyword for each number that differs in the others."""
    first = instances[0]
    lines, arguments = first.lines, first.bodies[first.scope].arguments
    in_use = {*arguments, *names_in(lines), *names_in(lines, ast.Store), *_OF_APPLY.split()}
    roles = _roles(lines, helpers)
    options: dict[tuple[str, ...], str] = {}
    changes: dict[ast.AST, ast.expr] = {}
    for number, column in zip(_numbers(lines), _columns(instances), strict=True):
        if len(set(column)) == 1:
            continue
        if column not in options:
            role = roles.get(number, "size" if isinstance(number.value, int) else "number")
            options[column] = unused_name(role, in_use.__contains__)
            in_use.add(options[column])
        changes[number] = expression(options[column])
    lines = [rewritten(line, changes.get) for line in lines]

    context: list[str] = [part for part in ("p", "train", "keys") if part in names_in(lines)]
    scopes = [inner for scope in first.bodies for inner in scope.scopes()]
    stores = any(statement.stores for scope in scopes for statement in scope.body)
    for index, instance in enumerate(instances):
        values = {option: column[index] for column, option in options.items()}
        for scope, body in instance.bodies.items():
            callees[scope] = Callee(name, body.sizes, context, values, stores)
    parameters = [*arguments, *options.values(), *(part for part in context if part != "p")]
    return Function(name, ["p"] * ("p" in context) + parameters, lines)


def _roles(lines: list[ast.stmt], helpers: Mapping[str, Callable[..., Any]]) -> dict[ast.AST, str]:
    """A name for each number, from the innermost thing that it is an argument of."""
    roles: dict[ast.AST, str] = {}

    def name_all(node: ast.AST, role: str) -> None:
        roles.update(dict.fromkeys(filter(_is_number, ast.walk(node)), role))

    for node in (node for line in lines for node in in_order(line)):
        match node:
            case ast.keyword(str(argument), value):
                name_all(value, re.sub(r"(_\d+)+$", "", argument))
            case ast.Call(ast.Name(function), values) if function in helpers:
                parameters = inspect.signature(helpers[function]).parameters
                for parameter, value in zip(parameters, values, strict=False):
                    name_all(value, parameter)
            case ast.Call(ast.Name("range")):
                name_all(node, "depth")
            case ast.Call(ast.Attribute(_, "bernoulli"), [_, chance, *_]):
                name_all(chance, "keep")
            case ast.BinOp(_, ast.Mult() | ast.Div(), ast.Constant(float()) as value):
                name_all(value, "scale")
    return roles


def _function_name(scope: Scope, helpers: Collection[str]) -> str:
    kind = scope.kind
    if kind == "Sequential":  # its place says more
        places = [part for part in (scope.path or "").split(".") if part.isidentifier()]
        kind = places[-1] if places else kind
    words = re.sub(
        r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", re.sub(r"(?<=[a-z])LU", "lu", kind)
    )
    name = re.sub(r"\W", "_", words).lower().strip("_")
    if not name.isidentifier():
        return "module"
    is_reserved = name in helpers or name in _OF_APPLY.split() or keyword.iskeyword(name)
    return f"{name}_module" if is_reserved else name
