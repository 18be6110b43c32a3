"""Streaming a trace to disk, within limits."""

import warnings
import zlib
from collections.abc import Container, Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from functrain import checkpoint
from functrain._core import checks
from functrain._core.types import Shape
from functrain._io.files import StrPath, local_path
from functrain.parity._trace import (
    ELEMENTS,
    HEADER,
    STARTS,
    STEP_FILE,
    VERSION,
    Array,
    Step,
    encode,
)

DEFAULT_BUDGET = 10 * 2**30


class TraceWriter:
    """Counts the steps, and stores those that are asked for while the budget lasts."""

    def __init__(
        self,
        path: StrPath,
        steps: int | Container[int] | None,
        first_step: int,
        max_bytes: int,
        overwrite: bool,
        sample: int | None,
    ) -> None:
        self.sample = None if sample is None else checks.integer("sample", sample, at_least=1)
        self._path = local_path(path)
        self._budget = checks.integer("max_bytes", max_bytes)
        self.number = checks.integer("first_step", first_step)
        if steps is not None and not isinstance(steps, Container):
            steps = range(self.number, self.number + checks.integer("steps", steps, at_least=1))
        self._steps = steps
        self._digests: dict[tuple[str, str], int] = {}
        self._stopped, self._written = False, 0
        self._header: dict[str, Any] = {}
        self._last_stored: int | None = None
        if self._path.exists() and not (self._path.is_dir() and not any(self._path.iterdir())):
            if not (self._path / HEADER).exists():
                raise FileExistsError(f"{path} exists and is not a trace")
            if not overwrite:
                raise FileExistsError(
                    f"{path} already holds a trace. To replace it, pass overwrite=True."
                )

    def start(
        self,
        framework: str,
        shapes: Mapping[str, Shape],
        bytes_per_step: int,
        elements: Mapping[str, Array],
        buffer_shapes: Mapping[str, Shape],
        frozen: Sequence[str] = (),
    ) -> None:
        """Write the header. `Trace` explains its fields."""
        if bytes_per_step > self._budget:
            raise ValueError(
                f"one step takes about {bytes_per_step:,} bytes, more than max_bytes="
                f"{self._budget:,}. Raise it, record fewer leaves, or pass sample=1024."
            )
        if isinstance(self._steps, Sized) and len(self._steps) * bytes_per_step > self._budget:
            warnings.warn(
                f"{len(self._steps)} steps take about {len(self._steps) * bytes_per_step:,} bytes; "
                f"recording will stop at max_bytes={self._budget:,}",
                stacklevel=4,
            )
        for file in self._path.glob("step_*"):
            if STEP_FILE.fullmatch(file.name):
                file.unlink()
        self._header = {
            "version": VERSION,
            "framework": framework,
            "shapes": shapes,
            "buffers": buffer_shapes,
            "frozen": frozen,
            "sample": self.sample,
            "gaps": [],
        }
        checkpoint.write_json(self._path / HEADER, self._header)
        (self._path / ELEMENTS).unlink(missing_ok=True)
        if self.sample:
            checkpoint.save(self._path / ELEMENTS, dict(elements))
            self._written = (self._path / ELEMENTS).stat().st_size

    def wants(self, number: int) -> bool:
        return not self._stopped and (self._steps is None or number in self._steps)

    @property
    def wants_weight_norms(self) -> bool:
        """They take a pass over all weights, and only the start of a comparison needs them."""
        return self.sample is not None and self._last_stored is None

    def write(self, step: Step) -> None:
        """A failure stops the recording with a warning, and never the run."""
        changed = {start: self._changed(getattr(step, start), end) for start, end in STARTS.items()}
        stored = encode(replace(step, **changed))  # type: ignore[arg-type]
        size = sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(stored))
        file = self._path / f"step_{step.number:06}.safetensors"
        try:
            if self._written + size <= self._budget:
                self._note_gap(step.number)
                checkpoint.save(file, stored)
                size = file.stat().st_size  # with its header
        except OSError as error:
            self._stop(step, str(error))
            return
        self._written += size
        if self._written > self._budget:
            file.unlink(missing_ok=True)
            self._stop(step, f"it would pass max_bytes={self._budget:,}")
            return
        for end in STARTS.values():
            for name, value in getattr(step, end).items():
                self._digests[end, name] = _digest(value)
        self._last_stored = step.number

    def _changed(self, starts: dict[str, Any], end: str) -> dict[str, Any]:
        """The starting values that differ from what the last stored step ended with."""
        changed = {}
        for name, value in starts.items():
            if self._digests.get((end, name)) != _digest(value):
                changed[name] = value
        return changed

    def _note_gap(self, number: int) -> None:
        """List steps that are left out on purpose, for a reader to tell them from lost ones."""
        if self._last_stored not in (None, number - 1):
            self._header["gaps"].append([self._last_stored, number])
            checkpoint.write_json(self._path / HEADER, self._header)

    def _stop(self, step: Step, reason: str) -> None:
        self._stopped = True
        warnings.warn(
            f"the trace {self._path} ends before step {step.number}: {reason}", stacklevel=2
        )


def _digest(value: Any) -> int:
    digest = 0
    for array in jax.tree.leaves(value):
        digest = zlib.crc32(np.ravel(array).view(np.uint8).data, digest)
    return digest
