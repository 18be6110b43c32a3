"""For each of our leaves, its tensors in PyTorch, and the way between the two."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from functrain._core.leaves import quoted, refuse
from functrain._core.ties import check_ties
from functrain._core.types import HostArray, PyTree, Shape
from functrain._io.streaming import to_host
from functrain._mapping.entries import MappingEntry, NameMapping, ParsedMapping, ResolvedMapping
from functrain._mapping.link import Link
from functrain._mapping.linking import Linker


class Translation:
    """Worked out from our side, so that it is the same in both directions.

    Only the sizes of joined parts, and head axes that nothing else gives away, come from torch's
    side, through `learn`. A tensor goes by the first of its names, since a tied one has several.
    """

    def __init__(
        self,
        tree: PyTree,
        mapping: NameMapping | None,
        ties: Mapping[str, str] | None = None,
    ) -> None:
        self.tree, self.given = tree, mapping
        self.mapping = ParsedMapping(mapping)
        self.linker = Linker(tree, self.mapping)
        self.leaves = self.linker.leaves
        self.settled = self.linker.statistics.settled
        self.links = self._links()
        """Each leaf's link. The leaves that a tensor is split over share one."""
        self._refuse_shared_names()
        self.ties = self._checked_ties(ties)
        self._aliases: dict[str, list[str]] = {}
        for alias, source in self.ties.items():
            self._aliases.setdefault(source, []).append(alias)
        self._tie()
        self._places = self._find_places()
        unused = self.linker.overruled_entries() + self.linker.idle_entries()
        refuse("the mapping has entries that do nothing", unused)

    def unwrapped(self, torch_name: str) -> str:
        return without_wrappers(torch_name, self._places)

    def is_known(self, torch_name: str) -> bool:
        return torch_name in self._places

    def first_name(self, torch_name: str) -> str | None:
        """The first of the names of the tensor that torch calls this, if it is one of ours."""
        name = self.unwrapped(torch_name)
        if name not in self._places:
            return None
        leaf, index = self._places[name]
        return self.links[leaf].tensors[index][0]

    def tensors_of(self, name: str) -> list[str]:
        """The tensors that our leaf holds values of, layer after layer."""
        return self.links[name].first_names

    def leaves_of(self, torch_name: str) -> list[str]:
        """Our leaves that hold the values of torch's tensor."""
        leaves = self.links[self._places[torch_name][0]].leaves
        aliases = [alias for leaf in leaves for alias in self._aliases.get(leaf, ())]
        return [*leaves, *filter(self.links.__contains__, aliases)]

    def links_of(self, names: Iterable[str]) -> list[Link]:
        """The links of these leaves, each once."""
        return list(dict.fromkeys(self.links[name] for name in names))

    def tensor_shape(self, torch_name: str) -> Shape:
        leaf, index = self._places[torch_name]
        packing = self.links[leaf].checked_packing()
        return packing.part_shapes()[index % packing.parts]

    def torch_shape(self, name: str) -> Shape:
        """For a link that is one to one, the shape of the leaf's tensor."""
        return self.links[name].packing.joined_shape()

    def only_ours(self, name: str) -> str:
        return f"only here: {quoted(name)}, which torch would call {self.links[name].torch_label}"

    def learn(self, shapes: Mapping[str, Shape]) -> None:
        """Take what our side leaves open from the shapes of tensors, under any of their names."""
        for link in self.links_of(self.links):
            if not (link.packing.lacks_sizes or link.may_have_heads):
                continue
            for layer in link.packing.by_layer(link.tensors):
                found = [_first_found(names, shapes) for names in layer]
                if None not in found:
                    self.links.update(dict.fromkeys(link.leaves, link.fitted_to(found)))
                    break

    def to_torch(self, values: Mapping[str, Any]) -> dict[str, HostArray]:
        """Arrays for some of our leaves, as the tensors that they make up, on the host."""
        tensors: dict[str, HostArray] = {}
        for link in self.links_of(self.without_aliases(values)):
            check_complete(link.torch_label, link.leaves, values)
            arrays = [to_host(values[name]) for name in link.leaves]
            converted = map(np.asarray, link.checked_packing().to_torch(arrays))
            tensors.update(zip(link.first_names, converted, strict=True))
        return tensors

    def from_torch(self, tensors: Mapping[str, Any]) -> dict[str, HostArray]:
        """Arrays for some of torch's tensors, under any of their names, as our leaves."""
        by_first_name = {}
        for name, tensor in tensors.items():
            first_name = self.first_name(name)
            if first_name is None:
                raise ValueError(f"only in torch: {name!r}")
            by_first_name[first_name] = np.asarray(tensor)
        self.learn({name: tensor.shape for name, tensor in by_first_name.items()})
        values: dict[str, HostArray] = {}
        for link in self.links_of(self.links):
            if by_first_name.keys().isdisjoint(link.first_names):
                continue
            check_complete(link.our_label, link.first_names, by_first_name)
            arrays = [by_first_name[name] for name in link.first_names]
            problems = link.shape_problems(link.first_names, [array.shape for array in arrays])
            refuse("the tensors do not fit", problems)
            values.update(zip(link.leaves, link.checked_packing().from_torch(arrays), strict=True))
        return values

    def without_aliases(self, names: Iterable[str]) -> list[str]:
        """Of tied leaves that are both among `names`, only the source."""
        present = dict.fromkeys(names)
        return [name for name in present if self.ties.get(name) not in present]

    def resolved(self) -> ResolvedMapping:
        """The mapping with all that has been worked out, for other trees with these leaves."""
        entries = {}
        for link in self.links_of(self.links):
            root, depth = self.linker.root(link.leaves[0]), len(link.packing.stack)
            for parts in self.linker.patterns(link.leaves[0]):
                entry = MappingEntry(parts, link.leaves, None, depth, link, root)
                entries[" + ".join(parts)] = entry
        ties = {}
        for alias, source in self.ties.items():
            ties[self.linker.without_root(alias)] = self.linker.without_root(source)
        given = dict(self.given) if isinstance(self.given, Mapping) else self.given
        return ResolvedMapping(entries, ties, given, added={})

    def torch_order(self, order: Iterable[str], required: Iterable[str]) -> list[str]:
        """The tensors of `order`, which must cover the `required` leaves."""
        problems, tensors = [], []
        for name in order:
            first_name = self.first_name(name)
            if first_name is None:
                problems.append(f"only in order: {self.unwrapped(name)!r}")
            else:
                tensors.append(first_name)
        counts = Counter(tensors)
        for name in required:
            absent = [tensor for tensor in self.tensors_of(name) if tensor not in counts]
            if absent == self.tensors_of(name):
                problems.append(self.only_ours(name))
            elif absent:
                problems.append(f"{quoted(name)} also holds {absent}, which order lacks")
        problems += [f"{name!r} is named twice" for name, count in counts.items() if count > 1]
        refuse("order does not fit the parameters", problems)
        return tensors

    def split(self, vector: HostArray, names: Sequence[str], what: str) -> dict[str, HostArray]:
        """A flat vector cut into torch's tensors `names`."""
        shapes = [self.tensor_shape(name) for name in names]
        ends = np.cumsum([0, *map(math.prod, shapes)])
        if vector.shape != (ends[-1],):
            raise ValueError(f"{what} must have shape ({ends[-1]},) for order, got {vector.shape}")
        pieces = zip(names, shapes, ends, ends[1:], strict=False)
        return {name: vector[start:end].reshape(shape) for name, shape, start, end in pieces}

    def _links(self) -> dict[str, Link]:
        names = [name for name in self.leaves if name not in self.settled]
        links: dict[str, Link] = {}
        for name in names:
            if name not in links:
                link = self.linker.link(name)
                links.update(dict.fromkeys(link.leaves, link))
        return {name: links[name] for name in names}

    def _refuse_shared_names(self) -> None:
        owners: dict[str, Link] = {}
        problems = []
        for link in self.links_of(self.links):
            for names in link.tensors:
                for name in names:
                    owner = owners.setdefault(name, link)
                    if owner is not link:
                        both = f"{owner.our_label} and {link.our_label}"
                        problems.append(f"{both} would both be {name!r}")
        refuse("leaves would share a name in torch; tell them apart in mapping", problems)

    def _checked_ties(self, ties: Mapping[str, str] | None) -> dict[str, str]:
        """The given ties, and those that a resolved mapping has for the leaves of this tree."""
        check_ties(self.leaves, ties or {})
        roots = dict.fromkeys(map(self.linker.root, self.links))
        known = {}
        for alias, source in self.mapping.ties.items():
            for root in roots:
                if root + source in self.links:
                    known[root + alias] = root + source
        return known | dict(ties or {})

    def _tie(self) -> None:
        for source, aliases in self._aliases.items():
            patterns = list(self.links[source].patterns)
            for alias in aliases:
                patterns += self.linker.patterns(alias)
            if len({(len(parts), parts[0].count("#")) for parts in patterns}) > 1:
                raise ValueError(
                    f"ties: {source!r} and {aliases} are stacked or joined in different ways, as "
                    f"{[' + '.join(parts) for parts in patterns]}"
                )
            for link in self.links_of(filter(self.links.__contains__, [source, *aliases])):
                tied = replace(link, patterns=tuple(dict.fromkeys(patterns)))
                self.links.update(dict.fromkeys(link.leaves, tied))

    def _find_places(self) -> dict[str, tuple[str, int]]:
        """For each of torch's names, a leaf, and the number of the tensor in that leaf's link."""
        places = {}
        for link in self.links_of(self.without_aliases(self.links)):
            for index, names in enumerate(link.tensors):
                for name in names:
                    places[name] = link.leaves[0], index
        return places


def without_wrappers(torch_name: str, known: Container[str] = ()) -> str:
    """The name without what DistributedDataParallel and `torch.compile` put into it.

    A model may have a `module` of its own, which stays in a name that is `known`.
    """
    parts = [part for part in torch_name.split(".") if part != "_orig_mod"]
    while ".".join(parts) not in known and "module" in parts[:-1]:
        parts.remove("module")
    return ".".join(parts)


def check_complete(whole: str, pieces: Sequence[str], given: Mapping[str, Any]) -> None:
    absent = [name for name in pieces if name not in given]
    if absent:
        present = next(name for name in pieces if name in given)
        raise ValueError(f"{whole} is made of {present!r} and also of {absent}, which are left out")


def _first_found(names: Sequence[str], shapes: Mapping[str, Shape]) -> Any:
    return next((tuple(shapes[name]) for name in names if name in shapes), None)
