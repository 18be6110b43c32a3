"""The text of the functions that a source calls: ours from `_runtime`, and the user's own."""

import ast
import dis
import functools
import importlib
import inspect
import pkgutil
import textwrap
from collections.abc import Callable, Iterable, Mapping
from types import CodeType, ModuleType
from typing import Any

from functrain.models import _runtime
from functrain.models._errors import ConversionError
from functrain.models._writing import layout
from functrain.models._writing.trees import names_in

Helper = Callable[..., Any]
IMPORTED = {"jax": "jax", "jnp": "jax.numpy", "np": "numpy"}


@functools.cache
def runtime() -> dict[str, Helper]:
    helpers: dict[str, Helper] = {}
    for info in pkgutil.iter_modules(_runtime.__path__):
        module = importlib.import_module(f"{_runtime.__name__}.{info.name}")
        for name, function in vars(module).items():
            function = inspect.unwrap(function)  # from `jit` or `custom_vjp`
            if inspect.isfunction(function) and function.__module__ == module.__name__:
                helpers[name] = function
    return helpers


def with_those_they_call(functions: Iterable[Helper]) -> dict[str, Helper]:
    """The user's functions by name. Each must be plain enough to be copied."""
    by_name: dict[str, Helper] = {}
    waiting = list(functions)
    while waiting:
        function = waiting.pop()
        if not inspect.isfunction(function) or function.__name__ == "<lambda>":
            raise ConversionError(
                f"ops: {function!r} must be written with `def`, as its text is copied"
            )
        name = function.__name__
        if by_name.get(name) is function:
            continue
        if name in by_name or name in runtime() or name in IMPORTED or name == "apply":
            raise ConversionError(f"ops: the name {name} is taken in the source, so choose another")
        by_name[name] = function
        for used, value in _outer_variables(function).items():
            if inspect.isfunction(value) and value.__name__ == used:
                waiting.append(value)
            elif not (isinstance(value, ModuleType) and IMPORTED.get(used) == value.__name__):
                raise ConversionError(
                    f"ops: {name} uses `{used}`, but its text is copied into a source that has "
                    "only `jax`, `jnp`, `np` and the plain functions that it calls"
                )
    return by_name


def _outer_variables(function: Any) -> dict[str, Any]:
    reachable = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    tree = ast.parse(text_of(function))
    local = {
        *names_in([tree], ast.Store),
        *(n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)),
    }
    return {name: reachable[name] for name in names_in([tree]) if name in reachable.keys() - local}


@functools.cache
def text_of(function: Helper) -> str:
    """Its text without the annotations, which would need imports."""
    try:
        text = textwrap.dedent(inspect.getsource(function))
    except OSError as error:
        raise ConversionError(f"ops: the text of {function.__name__} cannot be found") from error
    lines = text.splitlines()
    nodes = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.FunctionDef | ast.AnnAssign)]
    for node in sorted(nodes, key=lambda node: -node.lineno):
        indent, start = " " * node.col_offset, node.lineno - 1
        if isinstance(node, ast.AnnAssign):
            lines[start] = lines[start].replace(f": {ast.unparse(node.annotation)} =", " =", 1)
            continue
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        end = node.body[0].lineno - 1
        while end > start and lines[end - 1].strip()[:1] in ("#", ""):
            end -= 1
        if end > start:
            parameters = ast.unparse(layout.with_double_quotes(node.args))
            head = f"{indent}def {node.name}({parameters}):"
            if len(head) > layout.WIDTH:
                head = f"{indent}def {node.name}(\n{indent}    {parameters}\n{indent}):"
            lines[start:end] = [head]
    return "\n".join(lines)


def needed_by(code: str, helpers: Mapping[str, Helper]) -> list[str]:
    """The text of each helper that `code` uses, and of those that they use."""
    texts: dict[str, str] = {}
    waiting = [code]
    while waiting:
        for name in _global_names(compile(waiting.pop(0), "<source>", "exec")):
            if name in helpers and name not in texts:
                texts[name] = text_of(helpers[name])
                waiting.append(texts[name])
    return list(texts.values())


def _global_names(code: CodeType) -> list[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = [step.argval for step in dis.get_instructions(code) if step.opname in loads]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _global_names(constant)
    return names
