"""The user's `mapping`, from torch's names to ours."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from functrain._core import checks
from functrain._mapping.layouts import LAYOUT_NAMES, Layout
from functrain._mapping.patterns import Patterns, with_stars
from functrain._mapping.resolved import ResolvedLayout, ResolvedMapping

NameMapping: TypeAlias = Mapping[str, str | Sequence[str | Layout] | None]


@dataclass(frozen=True, eq=False)
class MappingEntry:
    """Each side is a leaf or a branch, or several that were joined by `+`.

    Each `*` stands for the same text everywhere, and each `#` for a leading axis of our leaves.
    """

    torch: tuple[str, ...]
    ours: tuple[str, ...]
    layout: Layout | str | None
    stack_depth: int = 0

    @property
    def joins(self) -> bool:
        return len(self.torch) > 1 or len(self.ours) > 1

    def __str__(self) -> str:
        return f"{' + '.join(self.torch)!r}: {' + '.join(self.ours)!r}"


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
        if mapping is not None and not isinstance(mapping, Mapping):
            raise TypeError(f"mapping must be a dict from torch's names to ours, got {mapping!r}")
        self.entries: list[MappingEntry] = []
        self._ignored: Patterns[str] = Patterns()
        self._written: Patterns[MappingEntry] = Patterns()
        self._resolved: dict[str, list[tuple[MappingEntry, str]]] = {}
        self._fallback = None
        self.ties: Mapping[str, str] = {}
        if isinstance(mapping, ResolvedMapping):
            self._fallback, self.ties = ParsedMapping(mapping.given), mapping.ties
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
        resolved = self._resolved_fits(name, root)
        fits = list(resolved)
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
        found = self._resolved.get(name.removeprefix(root), [])
        roots = [its_root for _, its_root in found]
        if len(set(roots)) > 1:
            wanted = root if root in roots else "params."
            found = [(entry, its_root) for entry, its_root in found if its_root == wanted]
        fits = []
        for entry, its_root in found:
            leaves = tuple(root + leaf.removeprefix(its_root) for leaf in entry.ours)
            fits.append(Fit(entry, name, entry.torch, leaves, ""))
        return fits

    def _ignore(self, key: str) -> None:
        for part in _parts(key):
            self._ignored.add(part.replace("#", "*"), key)

    def _add(self, entry: MappingEntry) -> None:
        if isinstance(entry.layout, ResolvedLayout):
            root = entry.layout.root
            for leaf in entry.ours:
                self._resolved.setdefault(leaf.removeprefix(root), []).append((entry, root))
            return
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
    if isinstance(layout, ResolvedLayout) and "*" not in key:
        resolved = _resolved_entry(key, ours, layout)
        if resolved is not None:
            return resolved
    if isinstance(layout, ResolvedLayout):  # borrowed for other leaves
        layout = Layout(*layout)
    if layout is not None and not isinstance(layout, Layout):
        checks.one_of(f"the layout of mapping[{key!r}]", layout, LAYOUT_NAMES)
    torch_parts, our_parts = _parts(key), _parts(ours)
    _check_parts(key, torch_parts, ours, our_parts)
    return MappingEntry(torch_parts, our_parts, layout, torch_parts[0].count("#"))


def _resolved_entry(key: str, ours: str, layout: ResolvedLayout) -> MappingEntry | None:
    """Names are taken as they are, even if a leaf has a `+` or a `#` in its own."""
    if ours != " + ".join(layout.link.leaves):
        return None
    packing = layout.link.packing
    torch = tuple(key.split(" + ")) if packing.parts > 1 else (key,)
    return MappingEntry(torch, layout.link.leaves, layout, len(packing.stack))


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
