"""The user's `mapping`, from torch's names to ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from functrain._core import checks
from functrain._core.leaves import ancestors
from functrain._core.selectors import listed
from functrain._mapping.layouts import LAYOUT_NAMES, Layout
from functrain._mapping.link import Link

WrittenMapping: TypeAlias = Mapping[str, str | Sequence[str | Layout] | None]

_Value = TypeVar("_Value")


@dataclass(frozen=True, eq=False)
class MappingEntry:
    """Each side is a leaf or a branch, or several that were joined by `+`.

    Each `*` stands for the same text everywhere, and each `#` for a leading axis of our leaves.
    """

    torch: tuple[str, ...]
    ours: tuple[str, ...]
    layout: Layout | str | None
    stack_depth: int = 0
    link: Link | None = None
    """All that is known of the leaves, if `resolve_mapping` made the entry."""
    root: str = ""
    """In such an entry, the start of our names, such as `params.`, that another tree may lack."""

    @property
    def joins(self) -> bool:
        return len(self.torch) > 1 or len(self.ours) > 1

    def __str__(self) -> str:
        return f"{' + '.join(self.torch)!r}: {' + '.join(self.ours)!r}"


@dataclass(frozen=True, eq=False, repr=False)
class ResolvedMapping:
    """What `interop.resolve_mapping` returns. `resolved | {...}` adds or replaces entries."""

    entries: Mapping[str, MappingEntry]
    """By torch's side, as a key of a mapping would spell it."""
    ties: Mapping[str, str]
    given: "NameMapping | None"
    """The mapping that was resolved. It also serves the leaves that have no entry here."""
    added: WrittenMapping

    @property
    def names(self) -> dict[str, str]:
        """Our side of each resolved entry, by torch's."""
        return {key: " + ".join(entry.ours) for key, entry in self.entries.items()}

    def __or__(self, other: "NameMapping") -> "ResolvedMapping":
        if isinstance(other, ResolvedMapping):
            added = {key: self.added[key] for key in self.added if key not in other.entries}
            entries, ties = {**self.entries, **other.entries}, {**self.ties, **other.ties}
            return replace(self, entries=entries, ties=ties, added=added) | other.added
        entries = {key: entry for key, entry in self.entries.items() if key not in other}
        return replace(self, entries=entries, added={**self.added, **other})

    def __repr__(self) -> str:
        return f"<resolved mapping of {listed(list(self.entries))}>"


NameMapping: TypeAlias = WrittenMapping | ResolvedMapping


class Fit(NamedTuple):
    """An entry as it applies to one leaf, with its stars filled in."""

    entry: MappingEntry
    pattern: str
    """The part of the entry's own side that matched."""
    torch: tuple[str, ...]
    leaves: tuple[str, ...]
    """The leaf, among the others that the entry joins it with."""
    rest: str
    """The leaf's name below the branch, which is empty if the entry names the leaf itself."""


class ParsedMapping:
    def __init__(self, mapping: NameMapping | None) -> None:
        if mapping is not None and not isinstance(mapping, Mapping | ResolvedMapping):
            raise TypeError(f"mapping must be a dict from torch's names to ours, got {mapping!r}")
        self.entries: list[MappingEntry] = []
        self._ignored: Patterns[str] = Patterns()
        self._written: Patterns[MappingEntry] = Patterns()
        self._resolved: dict[str, list[MappingEntry]] = {}
        self._fallback = None
        self.ties: Mapping[str, str] = {}
        if isinstance(mapping, ResolvedMapping):
            self._fallback, self.ties = ParsedMapping(mapping.given), mapping.ties
            for entry in mapping.entries.values():
                for leaf in entry.ours:
                    self._resolved.setdefault(leaf.removeprefix(entry.root), []).append(entry)
            mapping = mapping.added
        for torch, target in (mapping or {}).items():
            if target is None:
                self._ignore(torch)
            else:
                self._add(_entry(torch, target))

    def ignores(self, torch_name: str) -> bool:
        return bool(self.ignoring(torch_name))

    def ignoring(self, torch_name: str) -> list[str]:
        """The keys of the `None` entries that cover this name."""
        keys = [match.value for match in self._ignored.matches(torch_name)]
        return keys + (self._fallback.ignoring(torch_name) if self._fallback else [])

    def fits(self, name: str, root: str) -> list[Fit]:
        """The entries for a leaf, most specific first. They may leave out its `root`."""
        fits = self._resolved_fits(name, root)
        for prefix in dict.fromkeys(("", root)):
            for match in self._written.matches(name.removeprefix(prefix)):
                entry = match.value
                leaves = [joined(with_stars(part, match.stars), match.rest) for part in entry.ours]
                torch = tuple(with_stars(part, match.stars) for part in entry.torch)
                whole_names = tuple(prefix + leaf for leaf in leaves)
                fits.append(Fit(entry, match.pattern, torch, whole_names, match.rest))
        if not fits and self._fallback:
            return self._fallback.fits(name, root)
        # An entry that fits both with and without the root counts without it.
        distinct = {(fit.entry, fit.pattern): fit for fit in fits}
        return sorted(distinct.values(), key=lambda fit: -len(fit.pattern.replace("*", "")))

    def _resolved_fits(self, name: str, root: str) -> list[Fit]:
        """The tree that was resolved may have had another root, such as `params.`, or none."""
        entries = self._resolved.get(name.removeprefix(root), [])
        roots = {entry.root for entry in entries}
        if len(roots) > 1:
            wanted = root if root in roots else "params."
            entries = [entry for entry in entries if entry.root == wanted]
        fits = []
        for entry in entries:
            leaves = tuple(root + leaf.removeprefix(entry.root) for leaf in entry.ours)
            fits.append(Fit(entry, name, entry.torch, leaves, ""))
        return fits

    def _ignore(self, key: str) -> None:
        for part in _parts(key):
            self._ignored.add(part.replace("#", "*"), key)

    def _add(self, entry: MappingEntry) -> None:
        self.entries.append(entry)
        for part in entry.ours:
            self._written.add(part, entry)


def joined(*parts: str) -> str:
    """A dotted name of the parts that are not empty."""
    return ".".join(part for part in parts if part)


def _parts(side: str) -> tuple[str, ...]:
    return tuple(part.removesuffix(".") for part in re.split(r"\s*\+\s*", side))


def _entry(key: object, target: object) -> MappingEntry:
    ours, layout = target, None
    if isinstance(target, tuple | list) and len(target) == 2:
        ours, layout = target
    if not (isinstance(key, str) and isinstance(ours, str)):
        raise TypeError(
            f"mapping[{key!r}] must be a name, a (name, layout) pair or None, got {target!r}"
        )
    if layout is not None and not isinstance(layout, Layout):
        checks.one_of(f"the layout of mapping[{key!r}]", layout, LAYOUT_NAMES)
    torch_parts, our_parts = _parts(key), _parts(ours)
    _check_parts(key, torch_parts, ours, our_parts)
    return MappingEntry(torch_parts, our_parts, layout, torch_parts[0].count("#"))


def _check_parts(key: str, torch: tuple[str, ...], target: str, ours: tuple[str, ...]) -> None:
    sides = f"mapping: {key!r} and {target!r}"
    if len({part.count("*") for part in (*torch, *ours)}) > 1:
        each = " in each part" if len(torch) + len(ours) > 2 else ""
        raise ValueError(f"{sides} must have the same number of stars{each}")
    if "#" in target:
        raise ValueError(
            f"{sides}: a # stands for the first axis of our leaves, so it belongs on torch's side "
            "alone. For layers that are numbered on both sides, write * on both."
        )
    if len({part.count("#") for part in torch}) > 1:
        raise ValueError(f"mapping: each part of {key!r} must have the same number of #")
    for side, parts in ((key, torch), (target, ours)):
        if len(parts) > 1 and ("" in parts or len(set(parts)) < len(parts)):
            raise ValueError(f"mapping: {side!r} must have a different name on each side of a +")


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
