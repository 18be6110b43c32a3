"""The user's `mapping`, from torch's names to ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from functrain._base import checks
from functrain._mapping.layouts import NAMED, Layout

NameMapping: TypeAlias = Mapping[str, str | Sequence[str | Layout] | None]


@dataclass(frozen=True)
class Entry:
    """Each side is a leaf or a branch, and each `*` stands for the same text on both."""

    torch: str
    ours: str
    layout: Layout | None

    def translate(self, name: str) -> tuple[str, str] | None:
        """torch's side with its stars filled in, and the rest of `name` below the branch."""
        found = _match(self.ours, name)
        if found is None:
            return None
        stars, rest = iter(found[:-1]), found[-1]
        return re.sub(r"\*", lambda _: next(stars), self.torch), rest


class ParsedMapping:
    def __init__(self, mapping: NameMapping | None) -> None:
        if mapping is not None and not isinstance(mapping, Mapping):
            raise TypeError(f"mapping must be a dict from torch's names to ours, got {mapping!r}")
        pairs = list((mapping or {}).items())
        self._ignored = [torch for torch, ours in pairs if ours is None]
        self.entries = [_entry(torch, ours) for torch, ours in pairs if ours is not None]

    def ignores(self, torch_name: str) -> bool:
        return any(_match(pattern, torch_name) for pattern in self._ignored)

    def best(self, *names: str) -> list[tuple[Entry, str, str]]:
        """The most specific entries that fit one of a leaf's names. Several make a tie."""
        fits = {
            entry: found
            for name in names
            for entry in self.entries
            if (found := entry.translate(name)) is not None
        }
        best = max(fits, key=lambda entry: len(entry.ours.replace("*", "")), default=None)
        return [
            (entry, *found) for entry, found in fits.items() if best and entry.ours == best.ours
        ]


def _match(pattern: str, name: str) -> tuple[str, ...] | None:
    if not pattern:
        return (name,)
    if not name.startswith(pattern.partition("*")[0]):
        return None
    found = re.fullmatch("(.+?)".join(map(re.escape, pattern.split("*"))) + r"(?:\.(.+))?", name)
    return found.groups("") if found else None


def _entry(torch: Any, target: Any) -> Entry:
    ours, layout = (
        target if isinstance(target, tuple | list) and len(target) == 2 else (target, None)
    )
    if not (isinstance(torch, str) and isinstance(ours, str)):
        raise TypeError(
            f"mapping[{torch!r}] must be a name, a (name, layout) pair or None, got {target!r}"
        )
    if torch.count("*") != ours.count("*"):
        raise ValueError(f"mapping: {torch!r} and {ours!r} must have the same number of stars")
    if layout is not None and not isinstance(layout, Layout):
        checks.one_of(f"the layout of mapping[{torch!r}]", layout, NAMED)
        layout = NAMED[layout]
    return Entry(torch.removesuffix("."), ours.removesuffix("."), layout)
