"""Which of our leftover layers most likely goes with which of torch's."""

import functools
import re
from collections.abc import Sequence

from functrain._mapping.offers import Offer, joins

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
