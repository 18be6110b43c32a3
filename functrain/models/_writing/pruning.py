"""Dropping what nothing uses, and finding what goes into and comes out of each scope."""

import collections
import copy
from collections.abc import Collection, Iterable
from typing import TypeAlias

from functrain.models._graph import TOKEN, Graph, Scope, Statement

_Returned: TypeAlias = dict[tuple[str, str, int], set[int]]
"""For like layers of one container, which of the arrays that they make are used outside."""


def arrays_in(code: str) -> list[str]:
    return [token for token in TOKEN.findall(code) if token.startswith("_v")]


def prune(graphs: Iterable[Graph]) -> None:
    """Afterwards, a call's `targets` are what it returns, and each scope has its `inputs`."""
    graphs = list(graphs)
    large = set()
    for graph in graphs:
        returned: _Returned = collections.defaultdict(set)
        _drop_unused(copy.deepcopy(graph.root), set(), returned)  # only to fill `returned`
        _drop_unused(graph.root, set(), returned)
        large |= {scope.path for scope in graph.root.scopes() if len(scope.body) > 1}
    for graph in graphs:
        for scope in graph.root.scopes():
            scope.body = [_unwrapped(statement, large) for statement in scope.body]
            _find_inputs(scope, graph)


def _drop_unused(scope: Scope, used: set[str], returned: _Returned) -> None:
    """`used` has what later code reads, and gains what this scope does."""
    used.update(arrays_in(scope.returns or ""))
    kept = []
    for statement in reversed(scope.body):
        inner = statement.scope
        if inner is not None and inner.returns is None:
            statement.targets = _results(inner, used, returned)
            used.update(statement.targets)
            _drop_unused(inner, used, returned)
            inner.outputs = statement.targets
            if inner.body:
                kept.append(statement)
        elif statement.has_effect or not used.isdisjoint(statement.targets):
            if inner is not None:
                _drop_unused(inner, used, returned)
            used.update(arrays_in(statement.code))
            kept.append(statement)
    scope.body = kept[::-1]


def _results(scope: Scope, used: set[str], returned: _Returned) -> list[str]:
    """What is used later. Repeated layers all return the same, so that they share a function."""
    defined = _defined(scope)
    container, _, number = (scope.path or "").rpartition(".")
    places = returned[container, scope.kind, len(defined)] if number.isdecimal() else set()
    places.update(place for place, token in enumerate(defined) if token in used)
    return [defined[place] for place in sorted(places)]


def _defined(scope: Scope) -> list[str]:
    tokens = []
    for statement in scope.body:
        is_call = statement.scope is not None and statement.scope.returns is None
        tokens += _defined(statement.scope) if statement.scope and is_call else statement.targets
    return tokens


def _unwrapped(statement: Statement, large: Collection[str | None]) -> Statement:
    """A module of one operation needs no function, nor does a checkpoint of one call."""
    scope = statement.scope
    if scope is None or scope.returns is not None or len(scope.body) != 1:
        return statement
    (only,) = scope.body
    if only.scope is not None:
        if statement.checkpointed and only.scope.returns is None:
            only.checkpointed = True
            return only
        return statement
    if statement.checkpointed or scope.path in large or not scope.path:
        return statement
    place = scope.path.rpartition(".")[2]
    only.hint = place if place.isidentifier() else only.hint
    return only


def _find_inputs(scope: Scope, graph: Graph) -> None:
    used = []
    for statement in scope.body:
        used += arrays_in(statement.code)
        used += statement.scope.inputs if statement.scope else []
    used += arrays_in(scope.returns or "")
    defined = {token for statement in scope.body for token in statement.targets}
    defined.update(scope.parameters)
    inputs = []
    for token in dict.fromkeys(used):
        names = graph.weights.get(token, ())
        if token not in defined and all(scope.reach(name) is None for name in names):
            inputs.append(token)
    as_the_user_has_them = {token: index for index, token in enumerate(scope.names)}
    scope.inputs = sorted(
        inputs, key=lambda token: as_the_user_has_them.get(token, len(scope.names))
    )
