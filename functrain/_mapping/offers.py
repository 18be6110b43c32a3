"""How leftover leaves and leftover tensors could be read as layers, and which go together."""

import functools
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from functrain._core.types import Shape
from functrain._mapping.layouts import torch_shape
from functrain._mapping.linking import Linker
from functrain._mapping.packing import with_length

_FIELDS = ("weight", "bias", "running_mean", "running_var")
_LAYOUTS = (None, "conv1d", "linear", "split_heads", "merge_heads")  # the likeliest first
_MOST_STACKED_AXES = 2
_MOST_PARTS = 4
_MOST_SIBLINGS = 12  # more would make too many combinations to try

_MOST_COMPARISONS = 500_000  # so that an error is never slow to appear
_QKV = ("q", "k", "v")
_SYNONYMS = {
    "query": ("q",),
    "key": ("k",),
    "value": ("v",),
    "qkv": _QKV,
    "kv": ("k", "v"),
    "wq": ("q",),
    "wk": ("k",),
    "wv": ("v",),
    "wo": ("o",),
    "out": ("o",),
    "output": ("o",),
    "attention": ("attn",),
    "ln": ("norm",),
    "layernorm": ("norm",),
    "proj": (),
}


class Offer(NamedTuple):
    """One layer of one side, or several that are joined, with the shapes of torch's tensors."""

    layers: tuple[str, ...]
    names: Mapping[str, tuple[str, ...]]
    """For each of torch's fields, such as `bias`, what an entry would call it in each layer."""
    shapes: Mapping[str, Shape]
    stack: Shape
    uses: frozenset[str]
    """The leaves or tensors that it takes."""
    axis: int = 0
    layout: str | None = None

    @property
    def signature(self) -> tuple[object, ...]:
        """What an offer from the other side must share. A lone tensor may have any name."""
        if len(self.shapes) == 1:
            return self.stack, *self.shapes.values()
        return self.stack, *sorted(self.shapes.items())


def our_offers(linker: Linker, leaves: Iterable[str]) -> list[Offer]:
    by_layer: dict[str, dict[str, str]] = {}
    for name in leaves:
        short, field = _short_name(linker, name), linker.torch_field(name)
        layer = short.rpartition(".")[0] if field in _FIELDS else short
        by_layer.setdefault(layer, {})[field] = name
    offers: list[Offer] = []
    for layer, fields in by_layer.items():
        for depth in range(_MOST_STACKED_AXES + 1):
            readings = [_our_offer(linker, layer, fields, depth, layout) for layout in _LAYOUTS]
            distinct: dict[object, Offer] = {}
            for offer in filter(None, readings):
                distinct.setdefault((offer.signature, offer.axis), offer)
            offers += distinct.values()
    return offers


def torch_offers(tensors: Mapping[str, Shape]) -> list[Offer]:
    by_layer: dict[tuple[str, Shape], dict[str, tuple[str, list[str]]]] = {}
    for pattern, stack, names in _stacks(tensors):
        # `in_proj_weight` and `in_proj_bias` count as the fields of a layer too.
        found = re.fullmatch(rf"(?:(.*?)[._])?({'|'.join(_FIELDS)})", pattern)
        layer, field = found.groups("") if found else (pattern, "")
        by_layer.setdefault((layer, stack), {})[field] = pattern, names
    offers = []
    for (layer, stack), fields in by_layer.items():
        patterns = {field: (pattern,) for field, (pattern, _) in fields.items()}
        shapes = {field: tensors[names[0]] for field, (_, names) in fields.items()}
        uses = frozenset(name for _, names in fields.values() for name in names)
        offers.append(Offer((layer,), patterns, shapes, stack, uses))
    return offers


def _short_name(linker: Linker, name: str) -> str:
    return linker.without_root(linker.on_its_layer(name))


def _our_offer(
    linker: Linker, layer: str, fields: Mapping[str, str], depth: int, layout: str | None
) -> Offer | None:
    shapes, stacks, axis = {}, set(), 0
    for field, name in fields.items():
        whole = np.shape(linker.leaves[name])
        shape = whole[depth:]
        choice = linker.choice(name, depth, layout if len(shape) > 1 else None)
        if len(whole) < depth or choice.doubt:
            return None
        needs_heads = layout in ("split_heads", "merge_heads")
        if field != "bias" and needs_heads and len(shape) < 3:
            return None
        stacks.add(whole[:depth])
        shapes[field] = torch_shape(choice.layout, shape)
        axis = max(axis, choice.axis)
    if len(stacks) > 1:
        return None
    names = {field: (_short_name(linker, name),) for field, name in fields.items()}
    return Offer((layer,), names, shapes, stacks.pop(), frozenset(fields.values()), axis, layout)


def _stacks(tensors: Mapping[str, Shape]) -> Iterator[tuple[str, Shape, list[str]]]:
    """Each tensor alone, and each run of like tensors that are numbered from 0, under a `#`."""
    members: dict[str, dict[tuple[int, ...], str]] = {}
    for name in tensors:
        pieces = re.split(r"([0-9]+)", name)
        for depth in range(_MOST_STACKED_AXES + 1):
            for places in itertools.combinations(range(1, len(pieces), 2), depth):
                pattern = "".join("#" if i in places else text for i, text in enumerate(pieces))
                index = tuple(int(pieces[place]) for place in places)
                members.setdefault(pattern, {})[index] = name
    for pattern, names in members.items():
        stack = tuple(max(numbers) + 1 for numbers in zip(*names, strict=True))
        if math.prod(stack) == len(names) and len({tensors[n] for n in names.values()}) == 1:
            yield pattern, stack, list(names.values())


def joins(offers: Sequence[Offer]) -> Iterator[Offer]:
    """Layers of one parent that differ in nothing but their output features, joined."""
    siblings: dict[object, list[Offer]] = {}
    for offer in offers:
        rest = [
            (f, _with_outputs(shape, offer.axis, 0)) for f, shape in sorted(offer.shapes.items())
        ]
        if all(offer.shapes.values()):
            parent = offer.layers[0].rpartition(".")[0]
            key = parent, offer.stack, offer.axis, offer.layout, *rest
            siblings.setdefault(key, []).append(offer)
    for alike in siblings.values():
        if len(alike) <= _MOST_SIBLINGS:
            for count in range(2, _MOST_PARTS + 1):
                yield from map(_joined, itertools.combinations(alike, count))


def _joined(parts: Sequence[Offer]) -> Offer:
    first, names, shapes = parts[0], {}, {}
    for field, shape in first.shapes.items():
        outputs = sum(part.shapes[field][min(first.axis, len(shape) - 1)] for part in parts)
        shapes[field] = _with_outputs(shape, first.axis, outputs)
        names[field] = tuple(part.names[field][0] for part in parts)
    layers = tuple(part.layers[0] for part in parts)
    uses = frozenset(name for part in parts for name in part.uses)
    return first._replace(layers=layers, names=names, shapes=shapes, uses=uses)


def _with_outputs(shape: Shape, axis: int, outputs: int) -> Shape:
    return with_length(shape, axis if len(shape) > 1 else 0, outputs)


def likeliest_pairs(ours: Sequence[Offer], theirs: Sequence[Offer]) -> list[tuple[Offer, Offer]]:
    """Layers are first paired one to one. Joins, of which there are many, are tried on the rest."""
    pairs = _pairs(ours, theirs)
    used_leaves = {name for our, _ in pairs for name in our.uses}
    used_tensors = {name for _, their in pairs for name in their.uses}
    ours = [offer for offer in ours if used_leaves.isdisjoint(offer.uses)]
    theirs = [offer for offer in theirs if used_tensors.isdisjoint(offer.uses)]
    if ours and theirs:
        along_columns = [offer._replace(axis=1) for offer in theirs]
        pairs += _pairs([*ours, *joins(ours)], [*theirs, *joins(theirs), *joins(along_columns)])
    return sorted(pairs, key=lambda pair: _natural_order(pair[0]))


def _pairs(ours: Sequence[Offer], theirs: Sequence[Offer]) -> list[tuple[Offer, Offer]]:
    """Pairs of equal shapes, by likeness of names, and among equals by their order."""
    by_signature: dict[object, list[Offer]] = {}
    for offer in sorted(theirs, key=_natural_order):
        by_signature.setdefault(offer.signature, []).append(offer)
    if sum(len(by_signature.get(offer.signature, ())) for offer in ours) > _MOST_COMPARISONS:
        return []
    candidates = []
    for our in sorted(ours, key=_natural_order):
        for their in by_signature.get(our.signature, ()):
            if len(their.layers) == 1 or (len(our.layers) == 1 and our.axis == their.axis):
                candidates.append((our, their))
    candidates.sort(key=lambda pair: (-_likeness(*pair), pair[0].layout is not None))
    pairs = []
    used_leaves: set[str] = set()
    used_tensors: set[str] = set()
    for our, their in candidates:
        if used_leaves.isdisjoint(our.uses) and used_tensors.isdisjoint(their.uses):
            used_leaves |= our.uses
            used_tensors |= their.uses
            pairs.append((_in_order_of(our, their), _in_order_of(their, our)))
    return pairs


def _likeness(our: Offer, their: Offer) -> float:
    our_own, our_way, our_numbers = _traits(our.layers)
    their_own, their_way, their_numbers = _traits(their.layers)
    score = 2 * _overlap(our_own, their_own) + _overlap(our_way, their_way)
    if our_numbers == their_numbers:
        score += 4
    if our.layers[0].rpartition(".")[2] == their.layers[0].rpartition(".")[2]:
        score += 1
    # Where names say nothing, fewer parts are likelier than more.
    return score - 0.1 * (len(our.layers) + len(their.layers))


@functools.lru_cache(maxsize=2**14)
def _traits(layers: tuple[str, ...]) -> tuple[frozenset[str], frozenset[str], list[str]]:
    """The words of the layers' own names, and the words and numbers on the way to them."""
    way = layers[0].rpartition(".")[0]
    own = frozenset(word for layer in layers for word in _own_words(layer))
    return own, frozenset(_words(way)), re.findall("[0-9]+", way)


def _overlap(first: frozenset[str], second: frozenset[str]) -> float:
    return len(first & second) / max(len(first | second), 1)


def _own_words(layer: str) -> list[str]:
    name = layer.rpartition(".")[2]
    return list(_QKV) if name in ("in_proj", "c_attn") else _words(name)


def _words(text: str) -> list[str]:
    words: list[str] = []
    for word in re.findall("[a-z]+", text.lower()):
        words += _SYNONYMS.get(word, (word,))
    return words


def _natural_order(offer: Offer) -> list[list[int | str]]:
    """A key by which layer 2 comes before layer 10."""
    key = []
    for layer in offer.layers:
        pieces = enumerate(re.split("([0-9]+)", layer))
        key.append([int(text) if index % 2 else text for index, text in pieces])
    return key


def _in_order_of(offer: Offer, other: Offer) -> Offer:
    """`offer` with its parts in the order in which the other's name has them, or else q, k, v."""
    wanted = [*_own_words(other.layers[0]), *_QKV]

    def place(index: int) -> int:
        words = _own_words(offer.layers[index])
        return min((wanted.index(word) for word in words if word in wanted), default=len(wanted))

    order = sorted(range(len(offer.layers)), key=place)
    names = {field: tuple(parts[i] for i in order) for field, parts in offer.names.items()}
    return offer._replace(layers=tuple(offer.layers[i] for i in order), names=names)
