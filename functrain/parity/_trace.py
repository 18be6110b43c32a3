"""A trace: a folder with a header, and one checkpoint for each step."""

import itertools
import json
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from functrain import checkpoint
from functrain._core.types import Shape
from functrain._io.files import StrPath, local_path

VERSION = 2
HEADER = "trace.json"
ELEMENTS = "elements.safetensors"
STEP_FILE = re.compile(r"step_(\d+)\.safetensors")
# A step stores its starting values only where they are not the last ones stored.
STARTS = {
    "weights_before": "weights",
    "state_before": "state",
    "ema_before": "ema",
    "buffers_before": "buffers",
}
_JSON_FIELDS = ("position", "grad_norms", "weight_norms", "batch_norms", "losses")

Array = np.ndarray[Any, Any]
State = dict[str, Array]
"""One leaf's slots and its `step`, under torch's names."""
Options = Mapping[str, Any]
"""One leaf's `param_group`, with the name of its factory in `optim` as `rule`, if known."""


@dataclass
class Step:
    """One update. The dicts go by leaf name, and lack leaves whose optimizer did not step.

    Of a sampled leaf, each array that would have the leaf's shape is a vector of its elements.
    """

    number: int
    grads: dict[str, Array | None] = field(default_factory=dict)
    """As the optimizer got them: unscaled, and `None` where there was none."""
    weights_before: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    state_before: dict[str, State] = field(default_factory=dict)
    state: dict[str, State] = field(default_factory=dict)
    """It is empty for a leaf that has had no update, and absent where it is not known."""
    options: dict[str, Options] = field(default_factory=dict)
    position: dict[str, int] = field(default_factory=dict)
    """Where the leaf's schedule stood."""
    ema_before: dict[str, Array] = field(default_factory=dict)
    ema: dict[str, Array] = field(default_factory=dict)
    loss: float | None = None
    loss_scale: float | None = None
    skipped: bool = False
    precision: str = "float32"
    """The narrowest dtype of the forward pass."""
    backward_passes: int = 1
    clip_factor: float = 1.0
    """What the loop multiplied the gradients by after the last backward pass."""
    grad_norms: dict[str, float] = field(default_factory=dict)
    """In a sampled trace, the 2-norm of each whole gradient."""
    weight_norms: dict[str, float] = field(default_factory=dict)
    """At a sampled trace's first step, that of each whole weight before the update."""
    buffers_before: dict[str, Array] = field(default_factory=dict)
    """Before the step's first forward pass."""
    buffers: dict[str, Array] = field(default_factory=dict)
    batch_norms: dict[str, dict[str, float]] = field(default_factory=dict)
    """For each of torch's BatchNorm layers that ran: the `share` of the running statistics that
    the step replaced, its number of `passes`, and the `count` of values in one channel."""
    random: str | None = None
    """What drew random numbers in the forward pass, if anything is known to have."""
    losses: list[float] = field(default_factory=list)
    """Each call's loss, if several calls made the update."""


def placeholders(shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Zeros that take no memory."""
    return {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items()}


def updates_so_far(state: State) -> int:
    """For a rule that counts none, such as torch's SGD, 1 stands for any number."""
    return int(state.get("step", bool(state)))


def encode(step: Step) -> dict[str, Any]:
    groups: dict[str, int] = {}
    members = {}
    for name, options in step.options.items():
        members[name] = groups.setdefault(json.dumps(options), len(groups))
    stored = {**vars(step), "options": json.dumps([list(groups), members])}
    for key in _JSON_FIELDS:
        stored[key] = json.dumps(stored[key])
    return stored


def _decode(stored: dict[str, Any]) -> Step:
    texts, members = json.loads(stored["options"])
    groups = [_decode_options(text) for text in texts]
    fields = {**stored, "options": {name: groups[index] for name, index in members.items()}}
    for key in stored.keys() & _JSON_FIELDS:
        fields[key] = json.loads(stored[key])
    return Step(**fields)


def _decode_options(text: str) -> dict[str, Any]:
    options: dict[str, Any] = json.loads(text)
    for key, value in options.items():
        if isinstance(value, list):  # JSON has no tuples
            options[key] = tuple(value)
    return options


class Trace:
    """A trace on disk. Iterating reads one step at a time."""

    def __init__(self, path: StrPath) -> None:
        self.path = local_path(path)
        if not self.path.exists():
            raise FileNotFoundError(f"there is no trace at {path}")
        self._files = _step_files(self.path)
        self.numbers = self._files.keys()
        header = _read_header(self.path, list(self._files))
        self.framework: str = header["framework"]
        self.shapes = _shapes(header["shapes"])
        """Of every leaf of the model, recorded or not."""
        self.buffer_shapes = _shapes(header["buffers"])
        """Of every floating buffer, recorded or not."""
        self.frozen: list[str] = header["frozen"]
        """The leaves that need no gradient and are in no optimizer."""
        self.lacks: list[str] = header["lacks"]
        """What its version could not hold."""
        self.sample: int | None = header["sample"]
        self.elements = _read_elements(self.path, self.shapes) if self.sample else {}
        """For each leaf that is not kept whole, the flat indices of those kept, in rising order."""
        if not self._files:
            raise ValueError(f"the trace {path} has no whole step. Did the optimizer step?")
        self._unproved: list[int] = header["unproved"]
        gaps = dict(header["gaps"])  # pairs of recorded steps with none between
        for number, following in itertools.pairwise(self._files):
            if following != gaps.get(number, number + 1):
                raise self._lost(gaps.get(number, number + 1))

    def __iter__(self) -> Iterator[Step]:
        last_values: dict[str, dict[str, Any]] = {end: {} for end in STARTS.values()}
        for number, file in self._files.items():
            try:
                step = _read_step(file, number)
            except ValueError as error:
                if number != max(self._files) or len(self._files) == 1:
                    raise
                warnings.warn(f"{error}. The trace is used up to the step before.", stacklevel=2)
                return
            self._fill_in_starts(step, last_values)
            yield step

    def refuse_blame_after_a_loss(self, number: int | None) -> None:
        """A difference at step `number` means nothing if the step may start from a lost one."""
        if number in self._unproved:
            step = _read_step(self._files[number], number)
            # After steps that were left out on purpose, the recorder stored what they changed.
            if not step.weights_before and not step.state_before:
                raise self._lost(number - 1)

    def _lost(self, number: int) -> ValueError:
        return ValueError(
            f"the trace {self.path} lacks step {number}, which later steps build on. "
            "Copy or record it again."
        )

    def _fill_in_starts(self, step: Step, last_values: dict[str, dict[str, Any]]) -> None:
        for start, end in STARTS.items():
            known = {**last_values[end], **getattr(step, start)}
            ends = getattr(step, end)
            if ends.keys() - known.keys():
                raise ValueError(f"the trace {self.path} lacks a step before step {step.number}")
            setattr(step, start, {name: known[name] for name in ends})
            last_values[end] |= ends
        for name, weight in step.weights.items():
            stored = self.elements[name].shape if name in self.elements else self.shapes.get(name)
            if stored != weight.shape:
                raise ValueError(
                    f"{self.path / HEADER} does not fit step {step.number}: its 'shapes' lack "
                    f"{name!r} with the shape {list(weight.shape)}"
                )


def _shapes(listed: dict[str, list[int]]) -> dict[str, Shape]:
    return {name: tuple(shape) for name, shape in listed.items()}


def _read_elements(folder: Path, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    file = folder / ELEMENTS
    if not file.exists():
        raise ValueError(f"the trace {folder} is sampled, but lacks {ELEMENTS}")
    elements = checkpoint.load(file)
    if not isinstance(elements, dict):
        raise ValueError(f"{file} is a checkpoint, but not the elements of a trace")
    for name, indices in elements.items():
        is_vector = isinstance(indices, np.ndarray) and indices.ndim == 1 and indices.size
        if not (is_vector and name in shapes and indices.max() < math.prod(shapes[name])):
            raise ValueError(f"{file} does not fit {HEADER}, at {name!r}")
    return elements


def _step_files(folder: Path) -> dict[int, Path]:
    files = {}
    for file in folder.glob("step_*"):
        match = STEP_FILE.fullmatch(file.name)
        if match:
            files[int(match[1])] = file
    return dict(sorted(files.items()))


def _read_step(file: Path, number: int) -> Step:
    stored = checkpoint.load(file)
    try:
        step = _decode(stored)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ValueError(f"{file} is a checkpoint, but not a step of a trace") from None
    if step.number != number:
        raise ValueError(f"{file} holds step {step.number}")
    return step


def _read_header(folder: Path, steps: list[int]) -> dict[str, Any]:
    file = folder / HEADER
    try:
        header = json.loads(file.read_bytes())
    except OSError:
        raise ValueError(f"{folder} is not a trace: it has no readable {HEADER}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{folder} is not a trace: its {HEADER} is not JSON ({error})") from None
    if not isinstance(header, dict):
        raise ValueError(f"{folder} is not a trace: its {HEADER} is not a JSON object")
    header = _migrated(header, steps)
    expected: dict[str, tuple[Callable[[Any], bool], str]] = {
        "version": (_is_positive, "a positive integer"),
        "framework": (lambda name: name in ("torch", "jax"), '"torch" or "jax"'),
        "shapes": (_are_shapes, "an object from names to lists of sizes"),
        "gaps": (_are_gaps, "a list of pairs of step numbers"),
        "buffers": (_are_shapes, "an object from names to lists of sizes"),
        "frozen": (_are_names, "a list of names"),
        "sample": (lambda value: value is None or _is_positive(value), "a positive integer"),
    }
    for name, (is_valid, description) in expected.items():
        if name not in header:
            raise ValueError(f"{file} lacks the field {name!r}")
        if not is_valid(header[name]):
            raise ValueError(f"{file}: {name!r} must be {description}")
        if header["version"] > VERSION:
            raise ValueError(
                f"{folder} has trace version {header['version']}, and this release reads up to "
                f"{VERSION}. Upgrade functrain."
            )
    return header


def _migrated(header: dict[str, Any], steps: list[int]) -> dict[str, Any]:
    """The header as today's. Version 1 has no samples or buffers, and may not list its gaps.

    Its steps need no change, since the fields that they lack have defaults.
    """
    header = header | {"lacks": [], "unproved": []}
    if header.get("version") != 1:
        return header
    header["lacks"] = ["buffers, which traces of version 1 do not hold"]
    if "gaps" not in header:
        header["gaps"] = [[a, b] for a, b in itertools.pairwise(steps) if b != a + 1]
        header["unproved"] = [following for _, following in header["gaps"]]
    return {"buffers": {}, "frozen": [], "sample": None} | header


def _is_positive(value: object) -> bool:
    return type(value) is int and value > 0


def _are_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _are_sizes(value: object) -> bool:
    return isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)


def _are_shapes(value: object) -> bool:
    return isinstance(value, dict) and all(map(_are_sizes, value.values()))


def _are_gaps(value: object) -> bool:
    return isinstance(value, list) and all(_are_sizes(gap) and len(gap) == 2 for gap in value)
