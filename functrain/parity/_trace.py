"""Version 1 of a trace: a folder with a header, and one checkpoint for each step."""

import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from functrain import checkpoint
from functrain._core.files import StrPath

VERSION = 1
HEADER = "trace.json"
STEP_FILE = re.compile(r"step_(\d+)\.safetensors")
# A step stores its starting values only where they are not the last ones stored.
STARTS = {"weights_before": "weights", "state_before": "state", "ema_before": "ema"}

Array = np.ndarray[Any, Any]


@dataclass
class Step:
    """One update. The dicts go by leaf name, and lack leaves whose optimizer did not step."""

    number: int
    grads: dict[str, Array | None] = field(default_factory=dict)
    """As the optimizer got them: unscaled, and `None` where there was none."""
    weights_before: dict[str, Array] = field(default_factory=dict)
    weights: dict[str, Array] = field(default_factory=dict)
    state_before: dict[str, dict[str, Array]] = field(default_factory=dict)
    state: dict[str, dict[str, Array]] = field(default_factory=dict)
    """Under torch's field names. A leaf that has never been updated may have none."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The leaf's `param_group`, with the name of its factory in `optim` as `rule`, if known."""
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


def encode(step: Step) -> dict[str, Any]:
    groups = list(dict.fromkeys(json.dumps(options) for options in step.options.values()))
    members = {name: groups.index(json.dumps(options)) for name, options in step.options.items()}
    return {
        **vars(step),
        "options": json.dumps([groups, members]),
        "position": json.dumps(step.position),
    }


def _decode(stored: dict[str, Any]) -> Step:
    texts, members = json.loads(stored["options"])
    groups = [
        {key: tuple(v) if isinstance(v, list) else v for key, v in json.loads(text).items()}
        for text in texts
    ]
    options = {name: groups[index] for name, index in members.items()}
    return Step(**{**stored, "options": options, "position": json.loads(stored["position"])})


class Trace:
    """A trace on disk. Iterating reads one step at a time."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)
        if not self.path.exists():
            raise FileNotFoundError(f"there is no trace at {path}")
        try:
            header = json.loads((self.path / HEADER).read_text(encoding="utf-8"))
            version = int(header["version"])
        except (OSError, ValueError, KeyError, TypeError):
            raise ValueError(f"{path} is not a trace: it has no readable {HEADER}") from None
        if version > VERSION:
            raise ValueError(
                f"{path} has trace version {version}, and this release reads up to {VERSION}. "
                "Upgrade functrain."
            )
        self.framework: str = header["framework"]
        self.shapes = {name: tuple(shape) for name, shape in header["shapes"].items()}
        """Of every leaf of the model, recorded or not."""
        found = ((STEP_FILE.fullmatch(file.name), file) for file in self.path.iterdir())
        self._files = dict(sorted((int(match[1]), file) for match, file in found if match))
        if not self._files:
            raise ValueError(f"the trace {path} has no whole step. Did the optimizer step?")

    def __iter__(self) -> Iterator[Step]:
        last: dict[str, dict[str, Any]] = {end: {} for end in STARTS.values()}
        for number, file in self._files.items():
            try:
                step = _decode(checkpoint.load(file))
            except ValueError as error:
                if number != max(self._files) or number == min(self._files):
                    raise
                warnings.warn(f"{error}. The trace is used up to the step before.", stacklevel=2)
                return
            for start, end in STARTS.items():
                stored, ends = getattr(step, start), getattr(step, end)
                if any(name not in stored and name not in last[end] for name in ends):
                    raise ValueError(f"the trace {self.path} lacks a step before step {number}")
                setattr(step, start, {n: stored[n] if n in stored else last[end][n] for n in ends})
                last[end] |= ends
            yield step
