"""A call of functrain that can be both made and printed, so that the two cannot differ."""

import textwrap
from collections.abc import Callable
from typing import Any

_WIDTH = 88


class Table(tuple[float, ...]):
    """The values of a function of the step."""


class Expression:
    """`function` is public, and is printed with its package, as in `optim.adamw`."""

    def __init__(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords

    @property
    def package(self) -> str:
        return self.function.__module__.split(".")[1]

    def having(self, **keywords: Any) -> "Expression":
        merged = dict(sorted((self.keywords | keywords).items()))
        return Expression(self.function, *self.arguments, **merged)

    def build(self) -> Any:
        return self.function(*_built(self.arguments), **_built(self.keywords))

    def source(self) -> str:
        items = [_source(value) for value in self.arguments]
        items += [f"{key}={_source(value)}" for key, value in self.keywords.items()]
        return _bracketed(f"{self.package}.{self.function.__name__}(", items, ")")


def _built(value: Any) -> Any:
    if isinstance(value, Table):
        return value.__getitem__
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_built, value))
    return value.build() if isinstance(value, Expression) else value


def _source(value: Any) -> str:
    if isinstance(value, Table):
        return _bracketed(
            "[", textwrap.wrap(" ".join(f"{v!r}," for v in value), _WIDTH), "].__getitem__", ""
        )
    if isinstance(value, dict):
        return _bracketed("{", [f"{key!r}: {_source(item)}" for key, item in value.items()], "}")
    if isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        return _bracketed(opening, list(map(_source, value)), closing)
    if isinstance(value, Expression):
        return value.source()
    return 'float("inf")' if value == float("inf") else repr(value)


def _bracketed(opening: str, items: list[str], closing: str, comma: str = ",") -> str:
    line = opening + f"{comma} ".join(items) + closing
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = "".join(f"{item}{comma}\n" for item in items)
    return f"{opening}\n{textwrap.indent(body, '    ')}{closing}"
