"""The whole file: `apply`, the modules' functions, the check of the inputs, and the helpers."""

import ast
import builtins
import keyword
import os
from collections.abc import Mapping
from typing import Any

from functrain.models._formulas import formula_code
from functrain.models._graph import Code, Graph, Path, dtype_code, literal
from functrain.models._nests import map_leaves, path_text
from functrain.models._writing import copying, layout, variables
from functrain.models._writing.functions import write_functions
from functrain.models._writing.trees import names_in, parsed, rewritten, unused_name

_HEAD = '''"""{kind}, converted from PyTorch. Its weights have torch's names and layouts."""

import jax
import jax.numpy as jnp
import numpy as np'''
_DOCSTRING = '''    """The outputs, and the buffers after this call."""'''


def write_source(
    kind: str,
    graphs: list[Graph],
    example: Any,
    ties: Mapping[str, str],
    supplied: Mapping[str, copying.Helper],
    stacks: Mapping[str, int],
) -> str:
    """`graphs` are those of training and of evaluation. `example` is the inputs."""
    helpers = copying.runtime() | dict(supplied)
    functions, lines = write_functions(graphs, stacks, helpers)
    start = "inputs = check_inputs(inputs, train)\n"
    start += f"p = nested({{**params, **buffers}}{', TIES' * bool(ties)})\n"
    start += "keys = key_stream(key)" * ("keys" in names_in(lines))
    parameters = ["params", "buffers", "inputs", "train=False", "key=None"]
    head, _, rest = layout.function_text("apply", parameters, parsed(start) + lines).partition("\n")
    parts = [f"{head}\n{_DOCSTRING}\n{rest}"]
    parts += [layout.function_text(f.name, f.parameters, f.lines) for f in reversed(functions)]
    parts.append(
        layout.function_text("check_inputs", ["inputs", "train"], _checks(graphs, example))
    )
    parts += copying.needed_by("\n".join(parts), helpers)
    top = _HEAD.format(kind=kind if kind.isidentifier() else "A module")
    if ties:
        top += "\n\n" + "\n".join(layout.block(parsed(f"TIES = {literal(dict(ties))}")))
    return "\n\n\n".join([top, *parts]) + "\n"


def _checks(graphs: list[Graph], example: Any) -> list[ast.stmt]:
    def expected(path: Path, leaf: Any) -> Any:
        if path not in graphs[0].inputs:
            return leaf
        sizes = [
            set(options) for options in zip(*(_shape(graph, path) for graph in graphs), strict=True)
        ]
        shape = tuple(options.pop() if len(options) == 1 else None for options in sizes)
        return Code(literal((dtype_code(graphs[0].inputs[path].dtype), shape)))

    described = map_leaves(expected, example)
    lines = parsed(f"inputs = checked(inputs, {literal(_with_lists(described))})")
    names: dict[Path, str] = {}
    for path in graphs[0].inputs:
        wish = str(path[-1]) if str(path[-1]).isidentifier() else "x"
        names[path] = unused_name(wish, lambda name: name in names.values() or _is_reserved(name))
    training, evaluating = (_conditions(graph, graphs, names) for graph in graphs)
    tests = parsed("\n".join(line for line in training if line in evaluating))
    for test, own, other in (("train", training, evaluating), ("not train", evaluating, training)):
        if only := [line for line in own if line not in other]:
            tests += parsed(f"if {test}:\n" + "\n".join(f"    {line}" for line in only))
    for path, name in names.items():
        if name in names_in(tests):
            lines += parsed(f"{name} = {path_text('inputs', path)}")
    lines += tests
    return [*lines, *parsed("return inputs")]


def _is_reserved(name: str) -> bool:
    is_pythons = keyword.iskeyword(name) or hasattr(builtins, name)
    return is_pythons or name in ("inputs", "train", "checked", "require", "np", "jnp")


def _with_lists(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _with_lists(item) for key, item in nest.items()}
    return list(map(_with_lists, nest)) if isinstance(nest, tuple | list) else nest


def _shape(graph: Graph, path: Path) -> list[int | None]:
    """With `None` for a free size."""
    formulas = graph.formulas(graph.inputs[path].token)
    return [int(size) if isinstance(size, int) or size.is_Integer else None for size in formulas]


def _conditions(graph: Graph, graphs: list[Graph], names: Mapping[Path, str]) -> list[str]:
    def size_code(formula: Any) -> str | None:
        if formula not in graph.symbols:
            return None
        path, axis = graph.symbols[formula]
        return f"{names[path]}.shape[{axis}]"

    lines = []
    for path in graph.inputs:  # a size that only this mode fixes
        for axis, size in enumerate(_shape(graph, path)):
            if size is not None and any(_shape(other, path)[axis] is None for other in graphs):
                lines.append(_requirement(f"{names[path]}.shape[{axis}] == {size}", ""))
    for condition, line in graph.conditions.items():
        is_definition = condition.is_Equality and condition.lhs.is_Symbol
        if not (is_definition and condition.rhs.is_Integer):
            lines.append(
                _requirement(formula_code(condition, size_code), "" if is_definition else line)
            )
    return list(dict.fromkeys(lines))


def _requirement(code: str, line: str) -> str:
    code = ast.unparse(rewritten(ast.parse(code), variables.simpler))
    place = os.path.basename(line.partition(": ")[0])
    reason = f"{code} (see {place})" if ":" in place else code
    return f"require({code}, {literal(reason)}, inputs)"
