"""Small tools for Python's syntax trees."""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Node = TypeVar("_Node", bound=ast.AST)


def parsed(code: str) -> list[ast.stmt]:
    return ast.parse(code).body


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def names_in(nodes: Iterable[ast.AST], context: type[ast.expr_context] = ast.Load) -> list[str]:
    names = []
    for node in nodes:
        for part in in_order(node):
            if isinstance(part, ast.Name) and isinstance(part.ctx, context):
                names.append(part.id)
    return names


def in_order(node: ast.AST) -> Iterator[ast.AST]:
    waiting = [node]
    while waiting:
        node = waiting.pop()
        yield node
        if not isinstance(node, ast.Name | ast.Constant):
            waiting += reversed(list(ast.iter_child_nodes(node)))


def rewritten(node: _Node, change: Callable[[ast.AST], ast.AST | None]) -> _Node:
    """`node`, changed in place from its leaves up. `change` gives `None` to keep a part."""

    class Rewriter(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            self.generic_visit(node)
            return change(node) or node

    result: _Node = Rewriter().visit(node)  # type: ignore[assignment]
    return result


def unused_name(base: str, is_taken: Callable[[str], bool]) -> str:
    name, count = base, 1
    while is_taken(name):
        count += 1
        name = f"{base}_{count}"
    return name
