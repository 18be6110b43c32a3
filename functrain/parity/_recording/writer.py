"""Streaming a trace to disk, within limits."""

import math
import warnings
import zlib
from collections.abc import Callable, Container, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from functrain import checkpoint
from functrain._core import checks
from functrain._core.arithmetic import dtype_of
from functrain._core.tensors import is_tensor, to_numpy
from functrain._core.types import Shape
from functrain._io.files import StrPath, local_path
from functrain.parity import _trace
from functrain.parity._trace import STARTS, Array, State, Step, encode

DEFAULT_BUDGET = 10 * 2**30


@dataclass
class SampleReader:
    """Copies JAX's arrays or torch's tensors: whole, or the `elements` that `gather` picks."""

    shapes: Mapping[str, Shape]
    elements: Mapping[str, Array]
    gather: Callable[[Any, Array], Any]

    def size(self, name: str) -> int:
        return self.elements[name].size if name in self.elements else math.prod(self.shapes[name])

    def copy(self, name: str, array: Any) -> Array:
        return host_copy(
            self.gather(array, self.elements[name]) if name in self.elements else array
        )

    def copies(self, arrays: Mapping[str, Any]) -> dict[str, Array]:
        return {name: self.copy(name, array) for name, array in arrays.items()}

    def state(self, name: str, state: Mapping[str, Any]) -> State:
        """Of a sampled leaf's other slots, only numbers and means along an axis are kept."""
        copied, leaf = {}, self.shapes[name]
        for field, slot in state.items():
            if isinstance(slot, int | float):
                copied[field] = np.array(slot)
            elif hasattr(slot, "shape") and slot.shape == leaf:
                copied[field] = self.copy(name, slot)
            elif hasattr(slot, "shape"):
                is_mean = len(slot.shape) == len(leaf) > 1 and 1 in slot.shape
                if name not in self.elements or not slot.shape or is_mean:
                    copied[field] = host_copy(slot)
        return copied


def host_copy(array: Any) -> Array:
    return np.array(to_numpy(array)) if is_tensor(array) else np.array(array, dtype_of(array))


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
            if not (self._path / _trace.HEADER).exists():
                raise FileExistsError(f"{path} exists and is not a trace")
            if not overwrite:
                raise FileExistsError(
                    f"{path} already holds a trace. To replace it, pass overwrite=True."
                )

    def start(self, reader: SampleReader, bytes_per_step: int, **fields: object) -> None:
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
            if _trace.STEP_FILE.fullmatch(file.name):
                file.unlink()
        self._header = {"version": _trace.VERSION, "shapes": reader.shapes, "sample": self.sample}
        self._header |= {"frozen": [], "gaps": [], **fields}
        checkpoint.write_json(self._path / _trace.HEADER, self._header)
        (self._path / _trace.ELEMENTS).unlink(missing_ok=True)
        if self.sample:
            checkpoint.save(self._path / _trace.ELEMENTS, dict(reader.elements))
            self._written = (self._path / _trace.ELEMENTS).stat().st_size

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
            checkpoint.write_json(self._path / _trace.HEADER, self._header)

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
