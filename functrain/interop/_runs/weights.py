"""A run's tensors and our trees: the weights, the buffers and their averages."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from functrain._base.types import HostArray, PyTree
from functrain._mapping.entries import NameMapping
from functrain._mapping.translation import Translation
from functrain._torch_files import originals
from functrain._trees.leaves import refuse
from functrain.interop._runs.saved_run import SavedRun
from functrain.interop._tensors import owned
from functrain.interop._weights import import_strictly, resolve_mapping

Ties = Mapping[str, str] | None


class Model(NamedTuple):
    params: PyTree
    buffers: PyTree

    def as_tree(self) -> dict[str, PyTree]:
        """A mapping looks through these two keys."""
        return {"params": self.params, "buffers": self.buffers}


class Mapped:
    """The user's mapping, worked out once for the run's tensors and for both of our trees."""

    def __init__(self, run: SavedRun, like: Model, mapping: NameMapping | None, ties: Ties) -> None:
        if run.holds_adapters:
            trial = Translation(like.as_tree(), mapping)
            run.spell_like(lambda name: trial.first_name(name) is not None)
        self._run = run
        rooted_ties = {f"params.{a}": f"params.{b}" for a, b in (ties or {}).items()}
        self.mapping = resolve_mapping(
            like.as_tree(), mapping, state_dict=run.weights(), ties=rooted_ties
        )
        self.params = Translation(like.params, self.mapping)
        self._whole = Translation(like.as_tree(), self.mapping)

    def is_buffer(self, name: str) -> bool:
        return self._whole.first_name(name) is not None and self.params.first_name(name) is None

    def imported(self, like: Model) -> tuple[Model, list[str]]:
        """The model, and the leaves that keep the values of `like` since the file has none.

        Those may be a base model under adapters, or buffers that torch does not save.
        """
        weights, translation = self._run.weights(), Translation(like.as_tree(), self.mapping)
        present = set(map(translation.first_name, weights))
        lacking = [n for n in translation.links if present.isdisjoint(translation.tensors_of(n))]
        may_lack = self._run.holds_adapters or all(n.startswith("buffers.") for n in lacking)
        filled = import_strictly(weights, translation, needs_every_leaf=not may_lack)
        abstract = [n for n in lacking if isinstance(translation.leaves[n], jax.ShapeDtypeStruct)]
        refuse("the file lacks these leaves, so they need values, not shapes", abstract)
        return Model(**filled), [name.partition(".")[2] for name in lacking]

    def averaged(self, tensors: Mapping[str, HostArray], start: Model) -> Model:
        """`start` with the values of an average, which may cover only a part of the model."""
        translation = Translation(start.as_tree(), self.mapping)
        return Model(**import_strictly(tensors, translation, needs_every_leaf=False))

    def exported(self, model: Model) -> dict[str, HostArray]:
        """The tensors that the original has a place for. Under adapters, it lacks the base."""
        translation = Translation(model.as_tree(), self.mapping)
        present = set(map(translation.first_name, self._run.weights()))
        tensors: dict[str, HostArray] = {}
        for link in translation.links_of(translation.without_aliases(translation.links)):
            if not present.isdisjoint(link.first_names):
                tensors |= translation.to_torch({n: translation.leaves[n] for n in link.leaves})
        return {name: owned(tensor) for name, tensor in tensors.items()}

    def refill(self, tensors: Any, names: Mapping[Any, str], new: Mapping[str, HostArray]) -> None:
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
            values = new[first].astype(old.dtype, copy=False)
            by_memory[_memory(old)] = originals.in_place_of(old, values)
        # A tied weight has several names. One that the mapping ignores must not keep old values.
        for key in names:
            if isinstance(tensors[key], np.ndarray):
                tensors[key] = by_memory.get(_memory(tensors[key]), tensors[key])

    def check_covers(self, trained: list[str]) -> None:
        """An export must not lose a leaf that has trained here."""
        present = set(map(self.params.first_name, self._run.weights()))
        lost = [name for name in trained if not present.issuperset(self.params.tensors_of(name))]
        refuse("the original has no place for these leaves", list(map(self.params.only_ours, lost)))


def _memory(tensor: HostArray) -> tuple[Any, ...]:
    return tensor.ctypes.data, tensor.shape, tensor.strides, tensor.dtype
