"""A trace: a folder with a header, and one checkpoint for each step.

Version 2 added samples, buffers, and what is known of the forward pass.
"""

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
        header = _read_header(self.path)
        self.version: int = header["version"]
        self.framework: str = header["framework"]
        self.shapes = _shapes(header["shapes"])
        """Of every leaf of the model, recorded or not."""
        self.buffer_shapes = _shapes(header.get("buffers", {}))
        """Of every floating buffer, recorded or not."""
        self.frozen: list[str] = header.get("frozen", [])
        """The leaves that need no gradient and are in no optimizer."""
        self.sample: int | None = header.get("sample")
        self.elements = _read_elements(self.path, self.shapes) if self.sample else {}
        """For each leaf that is not kept whole, the flat indices of those kept, in rising order."""
        self._files = _step_files(self.path)
        if not self._files:
            raise ValueError(f"the trace {path} has no whole step. Did the optimizer step?")
        # A gap is a pair of recorded steps with none between. Older traces do not list theirs.
        self._lists_gaps = "gaps" in header
        if self._lists_gaps:
            self._check_complete(dict(header["gaps"]))

    def __iter__(self) -> Iterator[Step]:
        last_values: dict[str, dict[str, Any]] = {end: {} for end in STARTS.values()}
        previous = None
        for number, file in self._files.items():
            try:
                step = _read_step(file, number)
            except ValueError as error:
                if number != max(self._files) or previous is None:
                    raise
                warnings.warn(f"{error}. The trace is used up to the step before.", stacklevel=2)
                return
            if not self._lists_gaps and previous not in (None, number - 1):
                self._check_unlisted_gap(step)
            self._fill_in_starts(step, last_values)
            previous = number
            yield step

    def _check_complete(self, gaps: dict[int, int]) -> None:
        for number, following in itertools.pairwise(self._files):
            expected = gaps.get(number, number + 1)
            if following != expected:
                raise self._lacks(expected)

    def _check_unlisted_gap(self, step: Step) -> None:
        """After steps that were left out on purpose, the recorder stored what they changed."""
        if not step.weights_before and not step.state_before:
            warnings.warn(
                f"the trace {self.path} lacks step {step.number - 1}. If the file is lost, step "
                f"{step.number} starts from the wrong weights: copy or record the trace again. "
                "If the step was left out on purpose, it changed nothing, and all is well.",
                stacklevel=3,
            )

    def _lacks(self, number: int) -> ValueError:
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
    for file in folder.iterdir():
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


def _read_header(folder: Path) -> dict[str, Any]:
    file = folder / HEADER
    try:
        header = json.loads(file.read_bytes())
    except OSError:
        raise ValueError(f"{folder} is not a trace: it has no readable {HEADER}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{folder} is not a trace: its {HEADER} is not JSON ({error})") from None
    if not isinstance(header, dict):
        raise ValueError(f"{folder} is not a trace: its {HEADER} is not a JSON object")

    def require(name: str, is_valid: Callable[[Any], bool], expected: str) -> None:
        if name not in header:
            raise ValueError(f"{file} lacks the field {name!r}")
        if not is_valid(header[name]):
            raise ValueError(f"{file}: {name!r} must be {expected}")

    def allow(name: str, is_valid: Callable[[Any], bool], expected: str) -> None:
        if name in header:
            require(name, is_valid, expected)

    require("version", _is_positive, "a positive integer")
    if header["version"] > VERSION:
        raise ValueError(
            f"{folder} has trace version {header['version']}, and this release reads up to "
            f"{VERSION}. Upgrade functrain."
        )
    require("framework", lambda name: name in ("torch", "jax"), '"torch" or "jax"')
    require("shapes", _are_shapes, "an object from names to lists of sizes")
    allow("gaps", _are_gaps, "a list of pairs of step numbers")
    allow("buffers", _are_shapes, "an object from names to lists of sizes")
    allow("frozen", _are_names, "a list of names")
    allow("sample", lambda value: value is None or _is_positive(value), "a positive integer")
    return header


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
