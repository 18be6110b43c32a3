"""The names under which checkpoints know our own classes, wherever the code for them lives."""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeVar

PACKAGE = "functrain"

_Class = TypeVar("_Class", bound=type)
_BY_NAME: dict[str, type] = {}
_NAMES: dict[type, str] = {}


def stored_as(name: str) -> Callable[[_Class], _Class]:
    """A class decorator. Files hold `name`, so it can never change."""

    def register(cls: _Class) -> _Class:
        _BY_NAME[name] = cls
        _NAMES[cls] = name
        return cls

    return register


def stored_name(cls: type) -> str | None:
    """`None` for a class that is not ours, such as a user's subclass of one that is."""
    return _NAMES.get(cls)


def is_ours(module: str) -> bool:
    """The first release stored the private module that a class was in."""
    return module.partition(".")[0] == PACKAGE


def stored_type(name: str) -> Any:
    return _BY_NAME.get(name)


@functools.cache
def own_named_tuple(name: str, fields: tuple[str, ...]) -> type[Any]:
    """The one class of this name with these fields, whether a rule or a file asks for it first."""
    known = _BY_NAME.get(name)
    if known is not None and getattr(known, "_fields", None) == fields:
        return known
    cls: Any = collections.namedtuple(name, fields, module=PACKAGE)  # type: ignore[misc]
    cls.__reduce__ = _reduce  # type: ignore[assignment, method-assign]
    _NAMES[cls] = name
    new_class: type[Any] = cls
    return new_class


def _reduce(state: Any) -> tuple[Any, ...]:
    """For pickle, which could not import the class by its name."""
    return _unpickled, (type(state).__name__, state._fields, tuple(state))


def _unpickled(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return own_named_tuple(name, fields)(*values)
