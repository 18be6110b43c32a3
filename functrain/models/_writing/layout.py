"""Syntax trees as text, in lines of 100 columns where brackets allow that."""

import ast
import json
from typing import TypeVar

from functrain.models._writing.trees import rewritten

WIDTH = 100
_INDENT = "    "
_Node = TypeVar("_Node", bound=ast.AST)


def function_text(name: str, parameters: list[str], lines: list[ast.stmt]) -> str:
    names: list[ast.expr] = [ast.Name(parameter) for parameter in parameters]
    head = _broken("def ", ast.Call(ast.Name(name), names, []), ":", "")
    return "\n".join(head + block(lines, _INDENT))


def block(lines: list[ast.stmt], indent: str = "") -> list[str]:
    return [text for line in lines for text in _statement(with_double_quotes(line), indent)]


def with_double_quotes(node: _Node) -> _Node:
    return rewritten(node, _quoted)


def _quoted(node: ast.AST) -> ast.AST | None:
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        text = node.value
        return ast.Name(json.dumps(text) if text.isascii() else repr(text))
    return None


def _bare(node: ast.expr) -> str:
    text = ast.unparse(node)
    return text[1:-1] if isinstance(node, ast.Tuple) and len(node.elts) > 1 else text


def _statement(line: ast.stmt, indent: str) -> list[str]:
    inner = indent + _INDENT
    match line:
        case ast.Assign([target], value):
            return _broken(f"{_bare(target)} = ", value, "", indent)
        case ast.Return(ast.expr() as value):
            bare = f"{indent}return {_bare(value)}"
            return [bare] if len(bare) <= WIDTH else _broken("return ", value, "", indent)
        case ast.Expr(value):
            return _broken("", value, "", indent)
        case ast.If(test, body, otherwise):
            lines = [f"{indent}if {ast.unparse(test)}:", *block(body, inner)]
            return lines + [f"{indent}else:"] * bool(otherwise) + block(otherwise, inner)
        case ast.For(body=body) | ast.With(body=body):
            return [indent + ast.unparse(line).splitlines()[0], *block(body, inner)]
        case ast.FunctionDef(body=body):
            return ["", indent + ast.unparse(line).splitlines()[0], *block(body, inner), ""]
    raise TypeError(f"cannot lay out {ast.dump(line)}")


def _broken(before: str, node: ast.expr, after: str, indent: str) -> list[str]:
    flat = f"{indent}{before}{ast.unparse(node)}{after}"
    if len(flat) <= WIDTH:
        return [flat]
    items: list[tuple[str, ast.expr]]
    match node:
        case ast.Call(ast.Call() as function, [], []):
            return _broken(before, function, f"(){after}", indent)
        case ast.Lambda(arguments, body):
            return _broken(
                f"{before}lambda {ast.unparse(arguments)}".rstrip() + ": ", body, after, indent
            )
        case ast.Call(function, arguments, keywords) if arguments or keywords:
            opening, closing = f"{ast.unparse(ast.Call(function, [], []))[:-1]}", ")"
            items = [("", value) for value in arguments] + [
                (f"{k.arg}=", k.value) for k in keywords
            ]
        case ast.Tuple(values) | ast.List(values):
            opening, closing = "()" if isinstance(node, ast.Tuple) else "[]"
            items = [("", value) for value in values]
        case ast.Dict(keys, values):
            opening, closing = "{", "}"
            items = [(f"{ast.unparse(k)}: ", v) for k, v in zip(keys, values, strict=True) if k]
        case ast.BinOp(left, operator, right):
            # Each side is cut from the whole, so that it keeps the brackets that it needs.
            first = ast.unparse(ast.BinOp(left, operator, ast.Name("_"))).rsplit(" ", 2)[0]
            second = ast.unparse(ast.BinOp(ast.Name("_"), operator, right))[2:]
            sides = [indent + _INDENT + side for side in (first, second)]
            return [f"{indent}{before}(", *sides, f"{indent}){after}"]
        case _:
            return [flat]
    inner = indent + _INDENT
    together = inner + ", ".join(label + ast.unparse(value) for label, value in items)
    if len(together) <= WIDTH and isinstance(node, ast.Call):
        middle = [together]
    else:
        middle = [text for label, value in items for text in _broken(label, value, ",", inner)]
    return [f"{indent}{before}{opening}", *middle, f"{indent}{closing}{after}"]
