"""A call of functrain that can be both made and printed, so that the two cannot differ."""

import copy
import textwrap
from collections.abc import Callable
from typing import Any

from functrain._core.stored_types import is_ours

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

    def map(self, change: Callable[[object], object]) -> "Expression":
        """The same call, with `change` applied to each argument."""
        changed = copy.copy(self)
        changed.arguments = tuple(change(value) for value in self.arguments)
        changed.keywords = {key: change(value) for key, value in self.keywords.items()}
        return changed

    def build(self) -> Any:
        return self.function(*_built(self.arguments), **_built(self.keywords))

    def source(self, width: int = _WIDTH) -> str:
        """The call as Python. Brackets whose content is wider than `width` take several lines."""
        items = [_source(value, width) for value in self.arguments]
        items += [f"{key}={_source(value, width)}" for key, value in self.keywords.items()]
        name = getattr(self.function, "__name__", "function")
        if is_ours(self.function.__module__):
            name = f"{self.package}.{name}"
        return _bracketed(f"{name}(", items, ")", width)


class Lambda(Expression):
    """`function(step, **keywords)` as a function of the step. `body` is its printed form."""

    def __init__(self, body: str, function: Callable[..., Any], /, **keywords: Any) -> None:
        super().__init__(function, **keywords)
        self.body = body

    def build(self) -> Callable[[int], float]:
        return lambda step: self.function(step, **self.keywords)

    def source(self, width: int = _WIDTH) -> str:
        return "lambda step: " + self.body.format(**self.keywords)


class Given(Expression):
    """A value that the printed source refers to by `text`."""

    def __init__(self, text: str, value: Any) -> None:
        super().__init__(lambda: value)
        self.text = text

    def source(self, width: int = _WIDTH) -> str:
        return self.text


def _built(value: Any) -> Any:
    if isinstance(value, Table):
        return value.__getitem__
    if isinstance(value, dict):
        return {key: _built(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_built, value))
    return value.build() if isinstance(value, Expression) else value


def _source(value: object, width: int) -> str:
    if isinstance(value, Table):
        lines = textwrap.wrap(" ".join(f"{number!r}," for number in value), width)
        return _bracketed("[", lines, "].__getitem__", width, comma="")
    if isinstance(value, dict):
        entries = [f"{key!r}: {_source(item, width)}" for key, item in value.items()]
        return _bracketed("{", entries, "}", width)
    if isinstance(value, list | tuple):
        opening, closing = "[]" if isinstance(value, list) else "()"
        return _bracketed(opening, [_source(item, width) for item in value], closing, width)
    if isinstance(value, Expression):
        return value.source(width)
    return 'float("inf")' if value == float("inf") else repr(value)


def _bracketed(opening: str, items: list[str], closing: str, width: int, comma: str = ",") -> str:
    line = opening + f"{comma} ".join(items) + closing
    if len(line) <= width and "\n" not in line:
        return line
    body = "".join(f"{item}{comma}\n" for item in items)
    return f"{opening}\n{textwrap.indent(body, '    ')}{closing}"
