"""For each of our leaves, its names in PyTorch and its layout."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._base.types import HostArray, PyTree
from functrain._frameworks.layers import modules
from functrain._mapping.entries import Entry, NameMapping, ParsedMapping
from functrain._mapping.equinox_statistics import find_statistics, is_model_with_state
from functrain._mapping.layouts import SAME, Layout, default_layout, torch_shape
from functrain._trees.leaves import Leaves, flatten, is_array, is_instance, refuse, shown
from functrain._trees.ties import check_ties

_COLLECTIONS = {"params", "batch_stats", "buffers"}
_WEIGHTS = {"kernel", "embedding", "scale"}
_UNCHANGED = Entry("", "", None)


class Link(NamedTuple):
    names: tuple[str, ...]
    """torch's names for the leaf: more than one if it is tied."""
    layout: Layout


class Translation:
    """Worked out from our side alone, so that it is the same in both directions."""

    def __init__(
        self, tree: PyTree, mapping: NameMapping | None, ties: Mapping[str, str] | None = None
    ) -> None:
        self.mapping = ParsedMapping(mapping)
        self._modules, self._paired = modules(tree), is_model_with_state(tree)
        self.leaves = _weights(flatten(tree))
        self._roots = _collection_roots(self.leaves)
        self._used: set[Entry] = set()
        self._statistics = find_statistics(tree, self.leaves, self._modules)
        self.settled = self._statistics.settled
        self.links = {name: self._link(name) for name in self.leaves if name not in self.settled}
        self._refuse_shared_names()
        self._tie(ties or {})
        self._owners = {torch: ours for ours, link in self.links.items() for torch in link.names}
        for entry in self.mapping.entries:
            if entry.layout is not None and entry not in self._used:
                # No other check would notice: a square matrix fits in either layout.
                warnings.warn(f"mapping: {entry.ours!r} gives a layout to no leaf", stacklevel=3)

    def unwrapped(self, torch_name: str) -> str:
        """The name without what DistributedDataParallel and `torch.compile` put into it."""
        parts = [part for part in torch_name.split(".") if part != "_orig_mod"]
        while ".".join(parts) not in self._owners and "module" in parts[:-1]:
            parts.remove("module")
        return ".".join(parts)

    def ordered(self, order: Iterable[str], required: Iterable[str]) -> list[str]:
        """Our names for torch's `order`, which must cover the `required` leaves."""
        order = [self.unwrapped(name) for name in order]
        ours = [self._owners[name] for name in order if name in self._owners]
        listed = set(ours)
        refuse(
            "order does not fit the parameters",
            [f"only in order: {name!r}" for name in order if name not in self._owners]
            + [self.only_ours(name) for name in required if name not in listed]
            + [
                f"{shown(n)} is named twice"
                for n in listed
                if len(ours) > len(listed) and ours.count(n) > 1
            ],
        )
        return ours

    def torch_order(self, order: Iterable[str], required: Iterable[str]) -> list[str]:
        """`order`, checked, with each tensor under the first of its names."""
        return [self.links[name].names[0] for name in self.ordered(order, required)]

    def tensors_of(self, name: str) -> list[str]:
        """The tensors of torch's that our leaf holds values of, each by the first of its names."""
        return [self.links[name].names[0]]

    def leaves_of(self, torch_name: str) -> list[str]:
        """Our leaves that hold the values of torch's tensor."""
        return [self._owners[torch_name]]

    def first_name(self, torch_name: str) -> str | None:
        """The first of the names of the tensor that torch calls this, if it is one of ours."""
        owner = self._owners.get(self.unwrapped(torch_name))
        return None if owner is None else self.links[owner].names[0]

    def tensor_shape(self, torch_name: str) -> tuple[int, ...]:
        return self.torch_shape(self._owners[torch_name])

    def is_known(self, torch_name: str) -> bool:
        return torch_name in self._owners

    def only_ours(self, name: str) -> str:
        return f"only here: {shown(name)}, which torch would call {self.links[name].names[0]!r}"

    def torch_shape(self, name: str) -> tuple[int, ...]:
        return torch_shape(self.links[name].layout, np.shape(self.leaves[name]))

    def split(self, vector: HostArray, names: Sequence[str], what: str) -> dict[str, HostArray]:
        """A flat vector cut into torch's tensors `names`."""
        shapes = [self.tensor_shape(name) for name in names]
        ends = np.cumsum([0, *map(math.prod, shapes)])
        if vector.shape != (ends[-1],):
            raise ValueError(f"{what} must have shape ({ends[-1]},) for order, got {vector.shape}")
        pieces = zip(names, shapes, ends, ends[1:], strict=False)
        return {name: vector[start:end].reshape(shape) for name, shape, start, end in pieces}

    def _link(self, name: str) -> Link:
        shape = np.shape(self.leaves[name]) if name in self.leaves else ()
        layout = default_layout(name, shape, self._modules.get(name.rpartition(".")[0]))
        name, layout = self._statistics.renamed.get(name, (name, layout))
        root = "0." if self._paired else next(r for r in self._roots if name.startswith(r))
        short, field = name.removeprefix(root), self._torch_field(name)
        names = []
        for entry, branch, rest in self.mapping.best(name, short) or [(_UNCHANGED, "", short)]:
            # An entry for a branch renames the way to the leaf; its last part follows the defaults.
            below = [rest.rpartition(".")[0], field] if rest else []
            names.append(".".join(part for part in (branch, *below) if part))
            if entry.layout and (not rest or len(shape) > 1):
                layout = entry.layout
            self._used.add(entry)
        return Link(tuple(names), layout if shape else SAME)

    def _torch_field(self, name: str) -> str:
        field = name.rpartition(".")[2]
        layer = name.removesuffix(field)
        if field in ("mean", "var") and all(f"{layer}{s}" in self.leaves for s in ("mean", "var")):
            return f"running_{field}"
        return "weight" if field in _WEIGHTS else field

    def _refuse_shared_names(self) -> None:
        owners: dict[str, str] = {}
        refuse(
            "leaves would share a name in torch; tell them apart in mapping",
            [
                f"{owners[torch]!r} and {ours!r} would both be {torch!r}"
                for ours, link in self.links.items()
                for torch in link.names
                if owners.setdefault(torch, ours) != ours
            ],
        )

    def _tie(self, ties: Mapping[str, str]) -> None:
        check_ties(self.leaves, ties)
        for source in dict.fromkeys(ties.values()):
            members = [source, *(alias for alias in ties if ties[alias] == source)]
            names = tuple(dict.fromkeys(n for member in members for n in self._link(member).names))
            for member in filter(self.links.__contains__, members):
                self.links[member] = self.links[member]._replace(names=names)


def _weights(leaves: Leaves) -> Leaves:
    """The leaves that a `state_dict` would hold: no settings, functions or random streams."""
    floating = leaves.floating()
    nodes = dict(zip(leaves.source.names, leaves.source.nodes, strict=True))
    return leaves.only(
        name
        for name, leaf in leaves.items()
        if (
            name in floating
            or (is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))
        )
        and not is_instance(nodes[name], "flax.nnx", "RngState")
    )


def _collection_roots(names: Iterable[str], root: str = "") -> list[str]:
    """The prefixes, such as `params.`, of a tree that has nothing but collections at its top."""
    names = list(names)
    heads = {name.partition(".")[0] if "." in name else "" for name in names}
    if not heads or not heads <= _COLLECTIONS:
        return [root]
    return [
        found
        for head in heads
        for found in _collection_roots(
            (name.partition(".")[2] for name in names if name.startswith(f"{head}.")),
            f"{root}{head}.",
        )
    ] + [root]
