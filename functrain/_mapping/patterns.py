"""Names of leaves or branches, with stars, and the search for those that cover a name."""

import re
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from functrain._trees.leaves import ancestors

_Value = TypeVar("_Value")


class Match(NamedTuple, Generic[_Value]):
    position: int
    """Where the pattern stands among those that were added."""
    pattern: str
    value: _Value
    stars: tuple[str, ...]
    rest: str
    """What follows the branch that the pattern names."""


class Patterns(Generic[_Value]):
    """Patterns without a star are looked up, so that thousands of them cost no more than one."""

    def __init__(self) -> None:
        self._exact: dict[str, list[tuple[int, _Value]]] = {}
        self._starred: list[tuple[int, str, re.Pattern[str], _Value]] = []
        self._count = 0

    def add(self, pattern: str, value: _Value) -> None:
        if "*" in pattern:
            branch = "(.+?)".join(map(re.escape, pattern.split("*")))
            self._starred.append((self._count, pattern, re.compile(branch + r"(?:\.(.+))?"), value))
        else:
            self._exact.setdefault(pattern, []).append((self._count, value))
        self._count += 1

    def matches(self, name: str) -> list[Match[_Value]]:
        """In the order in which the patterns were added."""
        found = []
        for branch in ancestors(name):
            rest = name.removeprefix(branch).removeprefix(".") if branch else name
            for position, value in self._exact.get(branch, ()):
                found.append(Match(position, branch, value, (), rest))
        for position, pattern, expression, value in self._starred:
            match = expression.fullmatch(name)
            if match is not None:
                *stars, rest = match.groups("")
                found.append(Match(position, pattern, value, tuple(stars), rest))
        return sorted(found, key=lambda match: match.position)


def with_stars(pattern: str, stars: Sequence[str]) -> str:
    first, *others = pattern.split("*")
    return first + "".join(star + text for star, text in zip(stars, others, strict=True))
