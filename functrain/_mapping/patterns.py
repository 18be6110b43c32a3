"""Names of leaves or branches, with stars, and the search for those that cover a name."""

import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from functrain._core.leaves import ancestors

_Value = TypeVar("_Value")


class PatternMatch(NamedTuple, Generic[_Value]):
    position: int
    """Where the pattern stands among those that were added."""
    pattern: str
    value: _Value
    stars: tuple[str, ...]
    rest: str
    """What follows the branch that the pattern names."""


class Patterns(Generic[_Value]):
    """Patterns are looked up by their branch before any star, so thousands cost little."""

    def __init__(self) -> None:
        self._exact: dict[str, list[tuple[int, _Value]]] = {}
        self._starred: dict[str, list[tuple[int, str, re.Pattern[str], _Value]]] = {}
        self._count = 0

    def add(self, pattern: str, value: _Value) -> None:
        if "*" in pattern:
            branch = "(.+?)".join(map(re.escape, pattern.split("*")))
            expression = re.compile(branch + r"(?:\.(.+))?")
            start = pattern.partition("*")[0].rpartition(".")[0]
            self._starred.setdefault(start, []).append((self._count, pattern, expression, value))
        else:
            self._exact.setdefault(pattern, []).append((self._count, value))
        self._count += 1

    def matches(self, name: str) -> list[PatternMatch[_Value]]:
        """In the order in which the patterns were added."""
        found = []
        for branch in ancestors(name):
            rest = name.removeprefix(branch).removeprefix(".") if branch else name
            for position, value in self._exact.get(branch, ()):
                found.append(PatternMatch(position, branch, value, (), rest))
            for position, pattern, expression, value in self._starred.get(branch, ()):
                match = expression.fullmatch(name)
                if match is not None:
                    *stars, below = match.groups("")
                    found.append(PatternMatch(position, pattern, value, tuple(stars), below))
        return sorted(found, key=lambda match: match.position)


def with_stars(pattern: str, stars: Sequence[str]) -> str:
    first, *others = pattern.split("*")
    return first + "".join(star + text for star, text in zip(stars, others, strict=True))
