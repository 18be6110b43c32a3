"""Globs, lists of globs and predicates, reduced to a list of leaf names."""

import bisect
import difflib
import fnmatch
import re
from collections.abc import Collection, Mapping, Sequence, Set
from typing import Any

from functrain._core.types import Selector

_LITERAL_START = re.compile(r"[^*?\[]*")


class LeafNames:
    """A selector of exactly these leaves, which prints short."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names, self.names = names, frozenset(names)

    def __call__(self, name: str, leaf: Any) -> bool:
        return name in self.names

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        return listed(self._names)


class NameIndex:
    """A tree's names, so that a glob is tried only on those that start as it does."""

    def __init__(self, names: Collection[str]) -> None:
        self.names, self._sorted = names, sorted(names)

    def matching(self, glob: str) -> list[str]:
        start = _LITERAL_START.findall(glob)[0]
        if start == glob:
            return [glob] if glob in self.names else []

        def head(name: str) -> str:
            return name[: len(start)]

        first = bisect.bisect_left(self._sorted, start, key=head)
        last = bisect.bisect_right(self._sorted, start, key=head)
        pattern = re.compile(fnmatch.translate(glob))
        return [name for name in self._sorted[first:last] if name == glob or pattern.match(name)]


def check_selector(argument: str, selector: Any) -> Selector:
    """Refuse what is no selector; a list is copied, so that later edits change nothing."""
    if isinstance(selector, str) or callable(selector):
        checked: Selector = selector
        return checked
    is_collection = isinstance(selector, list | tuple | set | frozenset)
    if is_collection and all(isinstance(glob, str) for glob in selector):
        return tuple(selector)
    raise TypeError(
        f"{argument} must be a glob, a list of globs or a function (name, leaf) -> bool, "
        f"got {selector!r}"
    )


def select_names(
    selector: Selector, leaves: Mapping[str, Any], known: Collection[str], argument: str
) -> list[str]:
    """The selected names among `leaves`. Each glob must match one of the `known` names."""
    chosen = chosen_names(selector, leaves, NameIndex(known), argument)
    return [name for name in leaves if name in chosen]


def chosen_names(
    selector: Selector, leaves: Mapping[str, Any], known: NameIndex, argument: str
) -> Set[str]:
    """`select_names` in no order, and perhaps with others. Only a predicate visits every leaf."""
    selector = check_selector(argument, selector)
    if isinstance(selector, LeafNames):
        return selector.names
    if callable(selector):
        return {name for name, leaf in leaves.items() if selector(name, leaf)}
    matched: set[str] = set()
    for glob in [selector] if isinstance(selector, str) else selector:
        hits = known.matching(glob)
        if known.names and not hits and glob != "*":
            raise ValueError(
                f"{argument}: {glob!r} matches no leaf. {near_names(glob, known.names)}"
            )
        matched.update(hits)
    return matched


def near_names(wanted: str, names: Collection[str]) -> str:
    """A sentence that lists the names most like `wanted`."""
    if not names:
        return "The tree has no leaves."
    literal = wanted.replace("*", "").lower()

    def likeness(name: str) -> tuple[int, float]:
        matcher = difflib.SequenceMatcher(None, literal, name.lower())
        return matcher.find_longest_match().size, matcher.ratio()

    nearest = sorted(names, key=likeness, reverse=True)[:5]
    return "Near names: " + ", ".join(nearest)


def listed(items: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """The first `most` items, and how many more there are.

    >>> listed(["a", "b", "c"], most=2)
    'a, b and 1 more'
    """
    shown = separator.join(items[:most])
    if len(items) <= most:
        return shown
    return f"{shown}{separator.removeprefix(',')}and {len(items) - most} more"
