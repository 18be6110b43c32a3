"""Globs, lists of globs and predicates, reduced to a list of leaf names."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Mapping
from typing import Any

from functrain._base.types import Selector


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
    selector = check_selector(argument, selector)
    if callable(selector):
        return [name for name, leaf in leaves.items() if selector(name, leaf)]
    globs = [selector] if isinstance(selector, str) else selector
    matched: set[str] = set()
    for glob in globs:
        pattern = re.compile(fnmatch.translate(glob))
        hits = [name for name in known if name == glob or pattern.match(name)]
        if known and not hits and glob != "*":
            raise ValueError(f"{argument}: {glob!r} matches no leaf. {near_names(glob, known)}")
        matched.update(hits)
    return [name for name in leaves if name in matched]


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
