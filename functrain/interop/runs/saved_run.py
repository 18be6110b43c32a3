"""A PyTorch run as its files hold it. This class reads any script's dict; sources refine it."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from functrain._core.tensors import plain
from functrain._core.types import HostArray
from functrain.interop._optimizer_parts import StateDict
from functrain.interop._order import Candidate, UnknownOrder, state_dict_candidates
from functrain.interop.classes.expression import Expression
from functrain.interop.files import saving
from functrain.interop.runs.parts import Found, Kind, find_parts, settings_in
from functrain.interop.runs.report import Fact

_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "model_state", "model_dict", "net")
_STEP_KEYS = ("global_step", "step", "iter_num", "iteration", "num_updates", "steps", "iter")
_SETTINGS_KEYS = ("args", "config", "cfg", "hyper_parameters")


class Recipe(NamedTuple):
    """A schedule that the run's settings describe, where its scheduler's state cannot."""

    calls: list[Expression]
    """The first that gives the saved rate counts."""
    source: str
    counts_epochs: bool = False


class Progress(NamedTuple):
    """The number of updates when the run left PyTorch, and now."""

    before: int
    now: int
    steps_per_epoch: int | None
    calls_per_update: int


class SavedRun:
    description = "a script's checkpoint"
    has_model_order = True
    """Whether the weights are in the order in which the module lists them."""
    step_is_exact = False
    """Whether `step` is known to count updates, and not batches or a loop's index."""
    holds_adapters = False
    """Whether the weights are only those that are added to a base model."""

    def __init__(self, path: Path, tree: Any) -> None:
        self.path, self.tree = path, tree
        self.parts = list(find_parts(tree))
        self._used: set[tuple[Any, ...]] = set()
        self.optimizers, self.schedulers = self._all("optimizer"), self._all("scheduler")
        self.averages, self.scalers = self._all("average"), self._all("scaler")
        self.models = self.find_models()
        self._used.update(found.path for _, found in self.models)

    def find_models(self) -> list[tuple[str, Found]]:
        """Each `state_dict`, with a prefix for its names that tells several models apart."""
        every = [found for found in self.parts if found.kind == "weights"]
        usual = [found for found in every if found.key in _MODEL_KEYS]
        if len(usual) == 1 and len(self.optimizers) == 1:
            every = usual
        return [(f"{found.place}." if len(every) > 1 else "", found) for found in every]

    def weights(self) -> dict[str, HostArray]:
        merged: dict[str, Any] = {}
        for prefix, found in self.models:
            merged |= {self.name_of(prefix + name): value for name, value in found.value.items()}
        return merged

    def name_of(self, name: str) -> str:
        """The one spelling for a tensor, of its name in the file or in the live module."""
        return name

    def spell_like(self, is_known: Callable[[str], bool]) -> None:
        """Choose among the spellings that `name_of` could give, by the names that a mapping has."""

    def candidates(self, is_buffer: Callable[[str], bool]) -> list[Candidate]:
        """The tensors that the optimizers may hold, in the module's order."""
        if not self.has_model_order:
            raise UnknownOrder(f"the weights of {self.description} are in no telling order")
        return state_dict_candidates(self.weights(), is_buffer)

    def known_order(self) -> Fact | None:
        """The optimizer's parameters, if the library that made the run is known to choose these."""
        return None

    def step(self) -> Fact | None:
        found = self.entry(_STEP_KEYS, _is_count)
        return None if found is None else Fact(int(plain(found.value)), found.place)

    def epochs_done(self) -> tuple[int, ...]:
        """What the number of finished epochs may be: scripts count from 0 or from 1."""
        found = self.entry(["epoch"], _is_count)
        return () if found is None else (int(plain(found.value)) + 1, int(plain(found.value)))

    def steps_per_epoch(self) -> Fact | None:
        return None

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        """How many updates the whole run is to make, if its settings tell."""
        settings = self.settings()
        for key, unit in (("max_steps", 1), ("max_iters", 1), ("epochs", steps_per_epoch)):
            count = settings.get(key)
            if unit is not None and isinstance(count, int) and count > 0:
                return count * unit
        return None

    def settings(self) -> Mapping[str, Any]:
        found = next((part for part in self.parts if part.key in _SETTINGS_KEYS), None)
        return {} if found is None else settings_in(found.value)

    def trainer_options(self) -> dict[str, Fact]:
        """The arguments of `make_trainer` that the run's settings decide, `None` ones included."""
        return {}

    def rule_name(self) -> str | None:
        """For an older torch's Adam and AdamW, whose states look the same."""
        return None

    def recipe(
        self, group: StateDict, scheduler: StateDict | None, steps_per_epoch: Callable[[], int]
    ) -> Recipe | None:
        """`steps_per_epoch()` raises an error that asks for it, if it is not known."""
        return None

    def average_decay(self, average: Found, steps_per_epoch: Callable[[], int]) -> Fact | None:
        return None

    def unused(self) -> list[str]:
        return [part.place for part in self.parts if part.path not in self._used]

    def advance(self, progress: Progress) -> None:
        """Move the run's own counters on. Each keeps its way of counting."""
        step = self.entry(_STEP_KEYS, _is_count)
        if step is not None:
            count = int(plain(step.value))
            is_multiple = progress.before > 1 and count % progress.before == 0
            each = count // progress.before if is_multiple else 1  # it may count batches
            _add_to(step, (progress.now - progress.before) * max(each, 1))
        epoch, length = self.entry(["epoch"], _is_count), progress.steps_per_epoch
        if epoch is None or progress.now == progress.before:
            return
        if length is None:
            _warn(f"{epoch.place} stays at {plain(epoch.value)}. To move it, pass steps_per_epoch=")
            return
        _add_to(epoch, progress.now // length - progress.before // length)
        if progress.now % length and not progress.before % length:
            _warn(
                f"the run is {progress.now % length} updates into an epoch, and {epoch.place} "
                "counts whole ones: the script may start that epoch again"
            )

    def write(self, path: Any) -> None:
        saving.save_like_original(path, self.tree)

    def entry(
        self, keys: Iterable[str], fits: Callable[[Any], bool] = lambda value: True
    ) -> Found | None:
        """The part with the first of these keys, which then counts as used."""
        for key in keys:
            for part in self.parts:
                if part.key == key and fits(part.value):
                    self._used.add(part.path)
                    return part
        return None

    def _all(self, kind: Kind) -> list[Found]:
        found = [part for part in self.parts if part.kind == kind]
        self._used.update(part.path for part in found)
        return found


def _is_count(value: Any) -> bool:
    is_number = isinstance(value, int | np.integer | np.ndarray) and np.ndim(value) == 0
    return is_number and np.asarray(value).dtype.kind in "iu"


def _add_to(counter: Found, amount: int) -> None:
    if isinstance(counter.parent, tuple):
        _warn(f"{counter.place} stays at {counter.value}, since a tuple holds it")
    elif isinstance(counter.value, np.ndarray):
        counter.replace_with(np.asanyarray(counter.value + amount))
    else:
        counter.replace_with(counter.value + amount)


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=4)
