"""The names under which checkpoints know our own classes, wherever the code for them lives."""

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
