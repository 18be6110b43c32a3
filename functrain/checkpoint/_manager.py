"""Saving as a run goes: every so often, in the background, and without filling the disk."""

import contextlib
import logging
import math
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self

import jax

from functrain._core import checks
from functrain._core.files import StrPath, temporary_of
from functrain._core.types import PyTree, Scalar
from functrain.checkpoint._latest import latest
from functrain.checkpoint._load import load, opened
from functrain.checkpoint._save import Snapshot, snapshot


class Manager:
    """Keeps a run's checkpoints in `directory`, as `{prefix}{step}.safetensors`.

    A background save that failed raises from the next call of any method.

    Args:
        directory: Made at the first save.
        every: Save at the steps that are multiples of this.
        keep_last: How many of the newest checkpoints to keep. `None` keeps all.
        keep_best: "min" or "max" also keeps the checkpoint with the best `metric`.
        prefix: The start of the names. Files with other names are never touched.
        background: Copy the state to the host, and write it while training goes on.

    >>> from functrain import checkpoint
    >>> with checkpoint.Manager(getfixture("tmp_path"), every=10, keep_last=2) as manager:
    ...     for step in range(1, 36):
    ...         _ = manager.save(step, {"step": step})
    >>> manager.load()
    {'step': 30}
    """

    def __init__(
        self,
        directory: StrPath,
        *,
        every: int = 1,
        keep_last: int | None = None,
        keep_best: Literal["min", "max"] | None = None,
        prefix: str = "step_",
        background: bool = True,
    ) -> None:
        checks.one_of("keep_best", keep_best, ("min", "max", None))
        if not isinstance(prefix, str) or Path(f"{prefix}0").name != f"{prefix}0":
            raise ValueError(f"prefix must be the start of a file name, got {prefix!r}")
        if keep_last is not None:
            keep_last = checks.integer("keep_last", keep_last, at_least=1)
        self._directory = Path(directory).absolute()
        self._every = checks.integer("every", every, at_least=1)
        self._keep_last, self._keep_best = keep_last, keep_best
        self._prefix, self._background = prefix, background
        self._pending: Future[None] | None = None

    def save(
        self, step: int | jax.Array, t: PyTree, *, metric: Scalar | None = None, force: bool = False
    ) -> bool:
        """Save `t` if `step` is due or `force` is set, and say whether it was.

        `t` may be donated or changed as soon as this returns.
        """
        number = checks.integer("step", step)
        due = force or number % self._every == 0
        if due or (self._pending and self._pending.done()):
            self.wait()
        if not due:
            return False
        taken = snapshot(t, None if metric is None else _metric(metric))
        # Hosts agree through collectives, which must not race with those of the next step.
        if self._background and not taken.spans_hosts:
            pool = ThreadPoolExecutor(1, "functrain-checkpoint")
            self._pending = pool.submit(self._write, number, taken.detached())
            self._pending.add_done_callback(_log_failure)
            pool.shutdown(wait=False)  # Python still waits for the write before it exits.
        else:
            self._write(number, taken)
        return True

    def latest(self) -> Path | None:
        """The newest whole checkpoint, or `None`. Waits for a save in progress."""
        self.wait()
        return latest(self._directory, self._prefix)

    def best(self) -> Path | None:
        """The checkpoint with the best metric, or `None`. Waits for a save in progress."""
        if self._keep_best is None:
            raise ValueError("best() needs keep_best='min' or keep_best='max'")
        self.wait()
        step = self._best_of(self._metrics())
        return None if step is None else self._path(step)

    def load(self, like: PyTree = None, *, step: int | None = None) -> PyTree:
        """`checkpoint.load` of `step`, or of the latest. Waits for a save in progress."""
        self.wait()
        path = self.latest() if step is None else self._path(checks.integer("step", step))
        if path is None:
            raise FileNotFoundError(f"{self._directory} has no whole {self._prefix}* checkpoint")
        return load(path, like)

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        if self._pending:
            error = self._pending.exception()  # If this is interrupted, the save stays pending.
            self._pending = None
            if error:
                raise error

    def close(self) -> None:
        """The same as `wait`: between saves a manager holds nothing open."""
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _path(self, step: int) -> Path:
        return self._directory / f"{self._prefix}{step}.safetensors"

    def _step(self, name: str | None) -> int | None:
        match = re.fullmatch(rf"{re.escape(self._prefix)}(0|[1-9][0-9]*)\.safetensors", name or "")
        return int(match[1]) if match else None

    def _write(self, step: int, taken: Snapshot) -> None:
        taken.write(self._path(step))
        if not taken.spans_hosts or jax.process_index() == 0:
            self._prune(step)

    def _prune(self, saved: int) -> None:
        for path in self._directory.iterdir():
            step = self._step(temporary_of(path))
            if step is not None and step <= saved:
                path.unlink(missing_ok=True)  # Left by a run that was killed.
        if self._keep_last is None:
            return
        metrics = self._metrics()
        best = self._best_of(metrics)
        # After a roll-back, higher steps must not push out the checkpoints of this run.
        for step in sorted(step for step in metrics if step <= saved)[: -self._keep_last]:
            if step != best:
                path = self._path(step)
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)

    def _metrics(self) -> dict[int, float | None]:
        """By step. A file that cannot be opened neither counts as kept nor is deleted."""
        metrics = {}
        for path in self._directory.glob("*"):
            if (step := self._step(path.name)) is not None:
                with contextlib.suppress(ValueError, FileNotFoundError), opened(path) as reader:
                    metrics[step] = reader.index.metric
        return metrics

    def _best_of(self, metrics: dict[int, float | None]) -> int | None:
        sign = -1 if self._keep_best == "max" else 1
        ranked = [(sign * metric, step) for step, metric in metrics.items() if metric is not None]
        return min(ranked)[1] if ranked and self._keep_best else None


def _metric(value: Scalar) -> float | None:
    """A diverged run still gets its checkpoint, which is never the best."""
    if jax.numpy.ndim(value) != 0:
        raise ValueError(f"metric must be a single number, got shape {jax.numpy.shape(value)}")
    return float(value) if math.isfinite(value) else None


def _log_failure(save: Future[None]) -> None:
    # The program may end without ever asking.
    if error := save.exception():
        logging.getLogger("functrain.checkpoint").error("a background save failed: %s", error)
