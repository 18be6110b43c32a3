"""How an entry is written, and how it meets the arguments of a call.

An entry names its arguments as torch's schema does, with `x` for `self` or `input`. It may also ask
for `out`, the result's shape and dtype. It applies only if every argument that it does not name has
its default, so no option is ever dropped in silence. It is one of three things:

- a template, such as `"jnp.sin({x})"`;
- a function of `_runtime`, which the source then calls;
- a rule: a function that returns code, or `None` to leave the case to a decomposition.
"""

import dataclasses
import inspect
import string
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from functrain.models._graph import Code, Value, dtype_code, literal

Lowered: TypeAlias = str | tuple[str, ...] | None
"""Code for the result, or for each result apart."""
_Rule = TypeVar("_Rule", bound=Callable[..., Lowered])

_WITHOUT_EFFECT = (
    *("device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"),
    *("cudnn_enable", "cudnn_enabled", "sparse_grad"),
)
_NEVER_PROMOTED = ("condition", "mask", "index", "indices", "offs")
KEYS = Code("keys")


@dataclass(frozen=True)
class Entry:
    write: Callable[..., Lowered]
    parameters: tuple[str, ...]
    required: frozenset[str]
    promotes: bool = False
    """Its arrays are first cast to the result's dtype, since JAX's promotion is not torch's."""


TABLE: dict[str, list[Entry]] = {}


def _add(names: str, entry: Entry) -> None:
    for name in names.split():
        TABLE.setdefault(name, []).append(entry)


def templates(by_names: Mapping[str, str], *, promotes: bool = False) -> None:
    for names, template in by_names.items():
        _add(names, _from_template(template, promotes))


def _from_template(template: str, promotes: bool) -> Entry:
    def write(**arguments: object) -> str:
        return template.format(**{name: literal(value) for name, value in arguments.items()})

    fields = [field for _, field, _, _ in string.Formatter().parse(template) if field]
    return Entry(write, tuple(fields), frozenset(fields), promotes)


def helpers(by_names: Mapping[str, Callable[..., Any]], *, promotes: bool = False) -> None:
    for names, helper in by_names.items():
        _add(names, _from_helper(helper, promotes))


def _from_helper(helper: Callable[..., Any], promotes: bool) -> Entry:
    parameters, required = _parameters(helper)
    return Entry(lambda **given: call(helper, **given), parameters, required - {"keys"}, promotes)


def rule(names: str, *, promotes: bool = False) -> Callable[[_Rule], _Rule]:
    def register(write: _Rule) -> _Rule:
        _add(names, Entry(write, *_parameters(write), promotes))
        return write

    return register


def _parameters(function: Callable[..., Any]) -> tuple[tuple[str, ...], frozenset[str]]:
    parameters = inspect.signature(function).parameters
    required = [name for name, spec in parameters.items() if spec.default is spec.empty]
    return tuple(parameters), frozenset(required)


def call(helper: Callable[..., Any], *leading: object, **arguments: object) -> Code:
    """Code that calls a function of `_runtime`. Options are by keyword, and defaults left out."""
    parameters = inspect.signature(helper).parameters
    arguments = dict(zip(parameters, leading, strict=False)) | arguments
    parts, by_position = [], True
    for name, spec in parameters.items():
        is_required = spec.default is spec.empty
        value = arguments.get(name, KEYS if is_required else spec.default)
        if not is_required and value == spec.default:
            by_position = False
            continue
        by_position = by_position and (is_required or isinstance(value, Value))
        parts.append(literal(value) if by_position else f"{name}={literal(value)}")
    return Code(f"{helper.__name__}({', '.join(parts)})")


def cast(value: Any, dtype: str) -> Any:
    """`value` with each array in it as `dtype`."""
    if isinstance(value, tuple):
        return tuple(cast(item, dtype) for item in value)
    if not isinstance(value, Value) or value.dtype == dtype:
        return value
    return dataclasses.replace(value, token=f"{value}.astype({dtype_code(dtype)})", dtype=dtype)


def lower(name: str, arguments: Mapping[str, Any], changed: Collection[str], out: Any) -> Lowered:
    """Code from the first entry that applies. `changed` are the arguments not at their default."""
    for entry in TABLE.get(name, ()):
        given = {**arguments, "out": out}
        understood = {*entry.parameters, *_WITHOUT_EFFECT}
        if entry.promotes or "out" in entry.parameters:
            understood.add("dtype")
        if not understood.issuperset(changed) or not entry.required.issubset(given):
            continue
        given = {key: given[key] for key in entry.parameters if key in given}
        if entry.promotes:
            dtype = (out[0] if isinstance(out, tuple) else out).dtype
            for key in given.keys() - {"out", *_NEVER_PROMOTED}:
                given[key] = cast(given[key], dtype)
        code = entry.write(**given)
        if code is not None:
            return code
    return None
