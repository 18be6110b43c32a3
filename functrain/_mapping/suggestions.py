"""Entries for a mapping under which leftover leaves and leftover tensors would fit."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from functrain._core.types import Shape
from functrain._mapping.entries import NameMapping, ResolvedMapping, joined
from functrain._mapping.link import Link
from functrain._mapping.offers import Offer, likeliest_pairs, our_offers, torch_offers
from functrain._mapping.translation import Translation

Entries: TypeAlias = dict[str, str | tuple[str, str]]


class _Draft(NamedTuple):
    torch: tuple[str, ...]
    ours: tuple[str, ...]
    layout: str | None


def suggest_entries(
    translation: Translation, unsettled: Sequence[Link], tensors: Mapping[str, Shape]
) -> Entries:
    """As few entries as will pair the leaves of the `unsettled` links with `tensors`."""
    leaves = [name for link in unsettled for name in link.leaves]
    pairs = likeliest_pairs(our_offers(translation.linker, leaves), torch_offers(tensors))
    by_leaf = [draft for pair in pairs for draft in _leaf_drafts(*pair)]
    by_layer = [draft for pair in pairs for draft in _layer_drafts(*pair)]
    wanted = _effect(translation, by_leaf)
    if wanted is None or wanted == _effect(translation, []):
        return {}
    by_branch = list(map(_shortened, by_layer))
    # A short entry may also catch leaves that it was not meant for, so each form is tried out.
    for drafts in (_starred(by_branch), _starred(by_layer), by_layer, _starred(by_leaf)):
        if _effect(translation, drafts) == wanted:
            return _entries(drafts)
    return _entries(by_leaf)


def _leaf_drafts(our: Offer, their: Offer) -> list[_Draft]:
    drafts = []
    for our_field, their_field in zip(sorted(our.names), sorted(their.names), strict=True):
        is_vector = len(our.shapes[our_field]) < 2
        layout = our.layout
        if is_vector and layout != "split_heads":
            layout = None
        drafts.append(_Draft(their.names[their_field], our.names[our_field], layout))
    return drafts


def _layer_drafts(our: Offer, their: Offer) -> list[_Draft]:
    """One entry for the whole layer, if its fields have their usual names on both sides."""
    for field, names in our.names.items():
        usual = tuple(joined(layer, field) for layer in their.layers)
        if their.names.get(field) != usual or names == our.layers:
            return _leaf_drafts(our, their)
    return [_Draft(their.layers, our.layers, our.layout)]


def _shortened(draft: _Draft) -> _Draft:
    """A rename without the last parts that both of its sides have in common."""
    if draft.layout is not None or len(draft.torch) + len(draft.ours) > 2:
        return draft
    torch, ours = draft.torch[0].split("."), draft.ours[0].split(".")
    while torch and ours and torch[-1] == ours[-1]:
        del torch[-1], ours[-1]
    return _Draft((".".join(torch),), (".".join(ours),), None)


def _starred(drafts: Sequence[_Draft]) -> list[_Draft]:
    """One entry with a star in place of those that differ only in the number of a layer."""
    general = {draft: _with_star(draft) for draft in drafts}
    counts = Counter(general.values())
    return [starred if counts[starred] > 1 else draft for draft, starred in general.items()]


def _with_star(draft: _Draft) -> _Draft:
    numbers = {tuple(re.findall("[0-9]+", name)[:1]) for name in (*draft.torch, *draft.ours)}
    if len(numbers) > 1:
        return draft
    torch = tuple(re.sub("[0-9]+", "*", name, count=1) for name in draft.torch)
    ours = tuple(re.sub("[0-9]+", "*", name, count=1) for name in draft.ours)
    return _Draft(torch, ours, draft.layout)


def _entries(drafts: Sequence[_Draft]) -> Entries:
    entries: Entries = {}
    for draft in drafts:
        torch, ours = " + ".join(draft.torch), " + ".join(draft.ours)
        if torch or ours or draft.layout:
            entries[torch] = ours if draft.layout is None else (ours, draft.layout)
    return entries


def _effect(translation: Translation, drafts: Sequence[_Draft]) -> dict[str, object] | None:
    """Each leaf's tensors and layout if these entries are added, unless that is an error."""
    entries = _entries(drafts)
    named = {" + ".join(draft.ours) for draft in drafts}
    mapping = _without(translation.given, named) | entries
    try:
        trial = Translation(translation.tree, mapping, translation.ties)
    except ValueError:
        return None
    return {name: (link.tensors, link.packing) for name, link in trial.links.items()}


def _without(mapping: NameMapping | None, named: set[str]) -> dict[str, Any] | ResolvedMapping:
    """The entries whose side of ours is not among `named`."""
    if isinstance(mapping, ResolvedMapping):
        names = mapping.names
        entries = {key: entry for key, entry in mapping.entries.items() if names[key] not in named}
        return replace(mapping, entries=entries, added={}) | _without(mapping.added, named)
    kept = {}
    for torch, target in (mapping or {}).items():
        ours = target[0] if isinstance(target, tuple | list) else target
        if ours not in named:
            kept[torch] = target
    return kept
