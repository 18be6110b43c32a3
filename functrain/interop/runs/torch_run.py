"""A PyTorch run as plain data. A source fills one in, and only the plan interprets it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from functrain._io.files import AnyPath
from functrain._io.streaming import Deferred
from functrain.interop._optimizer_parts import StateDict
from functrain.interop._order import Candidate
from functrain.interop.classes.expression import Expression
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.runs.questions import Question, Questions

Kind = Literal[
    "weights",
    "copy",  # of the weights, which an export keeps equal to them
    "average",
    "optimizer",
    "scheduler",
    "scaler",
    "counter",
    "settings",
    "known",  # its source reads it and moves it
    "harmless",
    "unknown",
    "ignored",
]

_DEEPEST = 3
_PARTS = ("weights", "average", "optimizer", "scheduler", "scaler")
_SCHEDULER_KEYS = {"last_epoch", "_schedulers", "base_values"}  # the last is timm's

# Scripts give their entries any names, so these are matched against the words of a name.
_AVERAGE_WORDS = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_SETTINGS_WORDS = {"args", "arguments", "cfg", "conf", "config", "flags", "hparams", "hyper"}
_SETTINGS_WORDS |= {"options", "opts", "settings"}
_RECORD_WORDS = {"acc", "accuracy", "best", "classes", "history", "labels", "log", "logs", "loss"}
_RECORD_WORDS |= {"losses", "metadata", "metric", "metrics", "random", "results", "rng", "score"}
_RECORD_WORDS |= {"scores", "tokenizer", "vocab"}
_COUNTER_WORDS = {"batches", "epoch", "epochs", "examples", "it", "iter", "iteration", "iterations"}
_COUNTER_WORDS |= {"iters", "itr", "nimg", "samples", "seen", "step", "steps", "tokens", "updates"}
_COUNTER_WORDS |= {"idx", "offset", "update"}
_CONSTANT_WORDS = {"accum", "accumulation", "best", "eval", "every", "interval", "length", "log"}
_CONSTANT_WORDS |= {"max", "per", "save", "size", "warmup"}


class Fact(NamedTuple):
    value: Any
    source: str


@dataclass(eq=False)
class Entry:
    """One part of a checkpoint."""

    kind: Kind
    path: tuple[Any, ...]
    parent: Any
    model: str = ""
    """For weights, the model that they belong to. The shards of one model share it."""
    rule: str | None = None
    """For an optimizer, the name of our rule, if its class or the run's settings tell."""
    is_live: bool = False
    scheduler: "Entry | None" = None
    """For an optimizer, its scheduler, if the source tells."""

    @property
    def key(self) -> str:
        return str(self.path[-1])

    @property
    def place(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def words(self) -> set[str]:
        return words_of(self.key)

    @property
    def value(self) -> Any:
        return children_of(self.parent)[self.path[-1]]

    @property
    def scheduler_state(self) -> StateDict | None:
        return None if self.scheduler is None else self.scheduler.value

    def replace_with(self, value: Any) -> None:
        """A dict is changed in place, so it keeps its class and whatever else refers to it."""
        old = self.value
        if isinstance(old, dict):
            entries = dict(value)
            old.clear()
            old.update(entries)
        else:
            self.parent[self.path[-1]] = value


class Recipe(NamedTuple):
    """A schedule that the run's settings describe, where its scheduler's state cannot."""

    calls: list[Expression]
    """The first that gives the saved rate counts."""
    source: str
    counts_epochs: bool = False


class UnknownSchedule(Exception):
    """Its text says why a group's schedule cannot be told."""


class UnknownEpochLength(Exception):
    """Raised by the function through which a recipe gets the number of updates in an epoch."""


class Headway(NamedTuple):
    """How far JAX has taken the run since it left PyTorch."""

    before: int
    now: int
    steps_per_epoch: int | None
    accumulate: int
    batches_per_epoch: int | None
    average_moves: int

    def batches_at(self, step: int) -> int:
        if self.batches_per_epoch is None or self.steps_per_epoch is None:
            return step * self.accumulate
        epochs, updates = divmod(step, self.steps_per_epoch)
        return epochs * self.batches_per_epoch + updates * self.accumulate


EpochLength = Callable[[], int]


@dataclass
class TorchRun:
    title: str
    description: str
    tree: Any
    entries: list[Entry]
    facts: dict[str, Fact] = field(default_factory=dict)
    """What the source proves, under the names of the keywords that would tell it."""
    doubts: dict[str, Question] = field(default_factory=dict)
    """For keywords that the source leaves open, what it knows about them."""
    to_confirm: dict[str, str] = field(default_factory=dict)
    """Settings that change the run and that no trainer takes over, with what each does."""
    parameters: list[Candidate] | str | None = None
    """The module's, in its order; or why that is not known; or `None` if the weights are in it."""
    spellings: list[Callable[[str], str]] = field(default_factory=list)
    """For adapters, the ways to spell a tensor's name. The first is in use."""
    recipe: Callable[[StateDict, StateDict | None, EpochLength], Recipe | None] | None = None
    average_decay: Callable[[Entry, EpochLength], Fact | None] | None = None
    advance: Callable[[Headway, Questions], None] | None = None
    """Moves the counters that only the source knows."""
    files: dict[str, AnyPath] | AnyPath | None = None
    """Where it was read from: a file, a folder, or a file for each entry of `tree`."""
    write: Callable[[Any], None] | None = None
    """Writes `tree` to a place of the same form as `files`."""

    def all(self, kind: Kind) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == kind]

    def entry(self, place: str) -> Entry | None:
        return next((entry for entry in self.entries if entry.place == place), None)

    def mark(self, kind: Kind, *places: str) -> None:
        """Give this kind to the entries at these places, and to those inside them."""
        for entry in self.inside(places):
            entry.kind = kind

    def inside(self, places: Iterable[str]) -> list[Entry]:
        starts = tuple(f"{place}." for place in places)
        return [entry for entry in self.entries if f"{entry.place}.".startswith(starts)]

    def prove(self, source: str, **facts: Any) -> None:
        self.facts |= {name: Fact(value, source) for name, value in facts.items()}

    def settings(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for entry in reversed(self.all("settings")):
            merged |= settings_in(entry.value)
        return merged

    def name_of(self, name: str) -> str:
        """The one spelling for a tensor, of its name in the file or in the live module."""
        return self.spellings[0](name) if self.spellings else name

    def names_in(self, weights: Entry) -> dict[str, str]:
        """For each key of some weights, its name. Several models are told apart by a prefix."""
        is_one_of_several = len({entry.model for entry in self.all("weights")}) > 1
        prefix = f"{weights.model}." if is_one_of_several else ""
        return {key: self.name_of(prefix + key) for key in weights.value}

    def weights(self) -> dict[str, Any]:
        merged = {}
        for entry in self.all("weights"):
            tensors = entry.value
            for key, name in self.names_in(entry).items():
                merged[name] = tensors[key]
        return merged


def find_entries(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[Entry]:
    """Every entry of `tree`. A dict or a list that holds parts stands for its own entries."""
    for key, value in children_of(tree).items():
        entry = Entry(_kind_of(str(key), value), (*path, key), tree)
        entry.model = entry.place
        inner = []
        if entry.kind not in _PARTS and len(entry.path) < _DEEPEST:
            inner = list(find_entries(value, entry.path))
        kinds = {one.kind for one in inner}
        parts = kinds.intersection(_PARTS)
        # Another library's wrapper around a scheduler gives other rates than the scheduler alone.
        if parts == {"scheduler"} and kinds != parts:
            entry.kind = "unknown"
        elif parts:
            yield from inner
            continue
        yield entry


def children_of(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True))
    if isinstance(node, list | tuple) and all(isinstance(item, Mapping) for item in node):
        return dict(enumerate(node))
    return {}


def settings_in(value: Any) -> dict[str, Any]:
    """A script's arguments, whether they were saved as a dict, a Namespace or another class."""
    if isinstance(value, Placeholder):
        value = value.contents
    attributes = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {key: _enum_value(item) for key, item in attributes.items()}


def words_of(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _enum_value(item: Any) -> Any:
    is_enum = isinstance(item, Placeholder) and item.state is None and len(item.args) == 1
    return item.args[0] if is_enum else item


def _kind_of(key: str, value: Any) -> Kind:
    words = words_of(key)
    if key == "log_scale" and isinstance(value, float):  # AniGen's
        return "scaler"
    if isinstance(value, Mapping):
        kind = _kind_of_part(words, value)
        if kind is not None:
            return kind
    if _is_count(value) and words & _COUNTER_WORDS and not words & _CONSTANT_WORDS:
        return "counter"
    if _is_plain(value):
        return "harmless"
    if words & _SETTINGS_WORDS or type(value).__name__ == "Namespace":
        return "settings"
    is_record = words & _RECORD_WORDS and not words & {"scale", "scaler", "weight", "weights"}
    return "harmless" if is_record else "unknown"


def _kind_of_part(words: set[str], value: Mapping[Any, Any]) -> Kind | None:
    if "param_groups" in value and isinstance(value, dict):
        value.setdefault("state", {})  # a distributed checkpoint does not store an empty dict
        return "optimizer"
    if _SCHEDULER_KEYS & value.keys():
        return "scheduler"
    if "scale" in value and "growth_factor" in value:
        return "scaler"
    if "shadow_params" in value:
        return "average"
    if not _is_state_dict(value):
        return None
    is_average = words & _AVERAGE_WORDS or "n_averaged" in value or "initted" in value
    return "average" if is_average else "weights"


def _is_state_dict(value: Mapping[Any, Any]) -> bool:
    if not all(isinstance(name, str) for name in value):
        return False
    tensors = [item for name, item in value.items() if not name.endswith("_extra_state")]
    if not all(isinstance(item, np.ndarray | Deferred) for item in tensors):
        return False
    # Scalars alone are metrics, and integers alone are the states of random generators.
    return any(tensor.ndim and tensor.dtype.kind not in "biu" for tensor in tensors)


def _is_count(value: Any) -> bool:
    is_number = isinstance(value, int | np.integer | np.ndarray) and np.ndim(value) == 0
    return is_number and np.asarray(value).dtype.kind in "iu"


def _is_plain(value: Any) -> bool:
    """A number, a text, a list of those, or an empty dict."""
    if isinstance(value, Mapping):
        return not value
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        is_scalar = isinstance(item, np.ndarray | np.generic) and item.ndim == 0
        if not (is_scalar or item is None or isinstance(item, int | float | str | bytes)):
            return False
    return True
