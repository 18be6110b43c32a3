"""A run's tensors and our trees: the weights, the buffers and their averages."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from functrain._core.leaves import refuse
from functrain._core.types import HostArray, PyTree
from functrain._io.streaming import Deferred
from functrain._mapping.entries import NameMapping, joined
from functrain._mapping.packing import deferred_tensors
from functrain._mapping.translation import Translation
from functrain.interop._matching import Matching
from functrain.interop._tensors import memory_of, owned
from functrain.interop._weights import (
    filled_tree,
    match_strictly,
    resolve_mapping,
    values_for_leaves,
)
from functrain.interop.files import originals
from functrain.interop.runs.torch_run import TorchRun

Ties = Mapping[str, str] | None


class Trees(NamedTuple):
    params: PyTree
    buffers: PyTree

    def as_tree(self) -> dict[str, PyTree]:
        """A mapping looks through these two keys."""
        return {"params": self.params, "buffers": self.buffers}


class MappedRun:
    """The user's mapping, worked out once for the run's tensors and for both of our trees."""

    def __init__(self, run: TorchRun, like: Trees, mapping: NameMapping | None, ties: Ties) -> None:
        if run.spellings:
            trial = Translation(like.as_tree(), mapping)
            saved = list(run.weights())

            def unknown_names(spell: Callable[[str], str]) -> int:
                return sum(trial.first_name(spell(name)) is None for name in saved)

            run.spellings.sort(key=unknown_names)
        self._run = run
        rooted_ties = {f"params.{a}": f"params.{b}" for a, b in (ties or {}).items()}
        self.mapping = resolve_mapping(
            like.as_tree(), mapping, state_dict=run.weights(), ties=rooted_ties
        )
        self.params = Translation(like.params, self.mapping)
        self._whole = Translation(like.as_tree(), self.mapping)

    def is_buffer(self, name: str) -> bool:
        return self._whole.first_name(name) is not None and self.params.first_name(name) is None

    def matched(self) -> Matching:
        """The file may lack a base model under adapters, and buffers that torch does not save."""
        weights, whole = self._run.weights(), self._whole
        present = set(map(whole.first_name, weights))
        lacking = [name for name in whole.links if present.isdisjoint(whole.tensors_of(name))]
        may_lack = bool(self._run.spellings) or all(n.startswith("buffers.") for n in lacking)
        matching = match_strictly(weights, whole, needs_every_leaf=not may_lack, wide=self._wide())
        abstract = [n for n in lacking if isinstance(whole.leaves[n], jax.ShapeDtypeStruct)]
        refuse("the file lacks these leaves, so they need values, not shapes", abstract)
        return matching

    def imported(self, matching: Matching, frozen: list[str]) -> tuple[Trees, list[str]]:
        """The model, and those of its parameters that are new arrays.

        Masters take all of the file's digits, whatever the dtype of `like`. A frozen leaf has no
        master, and keeps that dtype.
        """
        wide = self._wide() - {joined("params", name) for name in frozen}
        pairs = values_for_leaves(matching, self._whole, wide)
        new = [name.removeprefix("params.") for name in pairs if name.startswith("params.")]
        return Trees(**filled_tree(self._whole, pairs)), new

    def averaged(self, tensors: Mapping[str, HostArray], start: Trees) -> Trees:
        """`start`, which is used up, with the values of an average of all or a part of it."""
        translation = Translation(start.as_tree(), self.mapping)
        pairs = values_for_leaves(
            match_strictly(tensors, translation, needs_every_leaf=False), translation
        )
        for name in pairs:
            translation.leaves[name].delete()
        return Trees(**filled_tree(translation, pairs, "loading the average"))

    def exported(self, trees: Trees) -> dict[str, Deferred]:
        """The tensors that the original has a place for. Under adapters, it lacks the base."""
        translation = Translation(trees.as_tree(), self.mapping)
        present = set(map(translation.first_name, self._run.weights()))
        tensors: dict[str, Deferred] = {}
        for link in translation.links_of(translation.without_aliases(translation.links)):
            if not present.isdisjoint(link.first_names):
                leaves = [translation.leaves[name] for name in link.leaves]
                theirs = deferred_tensors(link.checked_packing(), leaves)
                tensors.update(zip(link.first_names, theirs, strict=True))
        return tensors

    def refill(self, tensors: Any, names: Mapping[Any, str], new: Mapping[str, Deferred]) -> None:
        """Put `new` values into the saved `tensors`, a dict or a list, each in its old dtype."""
        by_memory = {}
        for key, name in names.items():
            first, old = self._whole.first_name(name), tensors[key]
            if first is None:
                continue
            if new[first].shape != old.shape:
                raise ValueError(
                    f"{name!r} has shape {old.shape} in the original, and {new[first].shape} here"
                )
            values: HostArray | Deferred = Deferred(old.shape, old.dtype, new[first].make)
            if not old.ndim:  # it may be a count, which is still to be moved on
                values = owned(values)
            by_memory[memory_of(old)] = originals.in_place_of(old, values)
        # A tied weight has several names. One that the mapping ignores must not keep old values.
        for key in names:
            if isinstance(tensors[key], np.ndarray | Deferred):
                tensors[key] = by_memory.get(memory_of(tensors[key]), tensors[key])

    def check_covers(self, trained: list[str]) -> None:
        """An export must not lose a leaf that has trained here."""
        present = set(map(self.params.first_name, self._run.weights()))
        lost = [name for name in trained if not present.issuperset(self.params.tensors_of(name))]
        refuse("the original has no place for these leaves", list(map(self.params.only_ours, lost)))

    def _wide(self) -> set[str]:
        return {joined("params", name) for name in self.params.leaves.floating()}
