"""Saving as a run goes: every so often, in the background, and without filling the disk."""

import contextlib
import logging
import math
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Literal, Self

import jax
import numpy as np

from functrain._core import checks
from functrain._core.threads import submit
from functrain._core.types import PyTree, Scalar
from functrain._io.files import StrPath, local_path
from functrain.checkpoint import _hosts
from functrain.checkpoint._latest import first_whole
from functrain.checkpoint._load import load
from functrain.checkpoint._save import Snapshot, take_snapshot
from functrain.checkpoint._series import Series


class Manager:
    """Keeps a run's checkpoints in `directory`, as `{prefix}{step}.safetensors`.

    A save below the folder's highest step means that the run was rolled back or begun anew. The
    files of the abandoned run then go to `set_aside/` in the folder, with a warning, and no longer
    count as latest or best. A background save that failed raises from the next call of any method.

    Args:
        directory: A local folder, made at the first save.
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
        _check_prefix(prefix)
        if keep_last is not None:
            keep_last = checks.integer("keep_last", keep_last, at_least=1)
        self._series = Series(local_path(directory).absolute(), prefix)
        self._every = checks.integer("every", every, at_least=1)
        self._keep_last = keep_last
        self._keep_best = keep_best
        self._background = background
        self._pending: Future[None] | None = None

        self._last_saved: int | None = None
        # Since that save: the step last loaded, and the one that the run has gone on from.
        self._loaded: int | None = None
        self._went_on_from: int | None = None
        # The steps that were there when this run began to save, and those that it has saved.
        self._own_steps: set[int] | None = None
        self._has_warned_of_writer = False
        self._has_dropped_metric = False
        self._should_warn_of_metrics = keep_best is not None

    def save(
        self, step: int | jax.Array, t: PyTree, *, metric: Scalar | None = None, force: bool = False
    ) -> bool:
        """Save `t` if `step` is due or `force` is set, and say whether it was.

        Args:
            step: The number in the file's name.
            t: The tree to save. It may be donated or changed as soon as this returns.
            metric: What `keep_best` ranks this checkpoint by. It is dropped if nothing is saved.
            force: Save even if `step` is not due. Forcing the newest step again, without a
                metric, keeps the one that it has.
        """
        step = checks.integer("step", step)
        if not force and step % self._every != 0:
            self._pass_over(step, t, metric)
            return False

        self.wait()
        snapshot = take_snapshot(t, _finite_metric(metric))
        if metric is not None:
            self._should_warn_of_metrics = False
        self._warn_of_dropped_metrics()
        with _on_all_hosts(snapshot, f"make room in {self._series.directory}"):
            if _tends_folder(snapshot):
                snapshot = self._make_room(step, snapshot, metric is not None, force)
                self._note_own_step(step)
        self._last_saved, self._loaded, self._went_on_from = step, None, None

        # Hosts agree through collectives, which must not race with those of the next step.
        if self._background and not snapshot.spans_hosts:
            pool = ThreadPoolExecutor(1, "functrain-checkpoint")
            self._pending = submit(pool, self._write, step, snapshot.detached())
            self._pending.add_done_callback(_log_failure)
            pool.shutdown(wait=False)  # Python still waits for the write before it exits.
        else:
            self._write(step, snapshot)
        return True

    def latest(self) -> Path | None:
        """The newest whole checkpoint, or `None`. Waits for a save in progress."""
        self.wait()
        return first_whole(self._series.newest_first())

    def best(self) -> Path | None:
        """The whole checkpoint with the best metric, or `None`. Waits for a save in progress."""
        if self._keep_best is None:
            raise ValueError("best() needs keep_best='min' or keep_best='max'")
        self.wait()
        self._warn_of_dropped_metrics()
        steps = self._series.steps()
        metrics = self._series.metrics(steps)
        # A file without a readable header may have been the best, so it gets its warning too.
        unreadable = [step for step in steps if step not in metrics]
        return first_whole(map(self._series.path, unreadable + self._best_first(metrics)))

    def load(self, like: PyTree = None, *, step: int | None = None) -> PyTree:
        """Load one of the run's checkpoints. Waits for a save in progress.

        Args:
            like: The template, as for `checkpoint.load`.
            step: The step to load. `None` loads the latest.
        """
        self.wait()
        if step is None:
            path = first_whole(self._series.newest_first())
        else:
            step = checks.integer("step", step)
            path = self._series.path(step)
        if path is None:
            raise FileNotFoundError(
                f"{self._series.directory} has no whole {self._series.prefix}* checkpoint"
            )
        t = load(path, like)
        self._loaded, self._went_on_from = step, None
        return t

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        if self._pending:
            error = self._pending.exception()  # If this is interrupted, the save stays pending.
            self._pending = None
            if error:
                raise error

    def close(self) -> None:
        """Wait for the last save. Between saves a manager holds nothing open."""
        self.wait()
        self._warn_of_dropped_metrics()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pass_over(self, step: int, t: PyTree, metric: Scalar | None) -> None:
        if self._pending and self._pending.done():
            self.wait()
        if metric is not None:
            self._has_dropped_metric = True
        if self._went_on_from is None or not 0 < step - self._went_on_from <= self._every:
            # Some loops offer the state that they resumed from before they take a step.
            self._went_on_from = step if self._is_saved(step, t) else step - 1

    def _is_saved(self, step: int, t: PyTree) -> bool:
        if step == self._last_saved:
            self.wait()
        if not self._series.path(step).exists():
            return False
        snapshot = take_snapshot(t)
        return snapshot.spans_hosts or self._series.holds(step, snapshot)

    def _warn_of_dropped_metrics(self) -> None:
        if self._has_dropped_metric and self._should_warn_of_metrics:
            self._should_warn_of_metrics = False
            warnings.warn(
                f"metrics have come only between the saves of every={self._every}, so keep_best "
                "has seen none of them. Pass force=True with a metric to save that step.",
                stacklevel=3,
            )

    def _branch_point(self, step: int, steps: list[int]) -> int:
        """The step after which the folder's files cannot belong to the run that saves `step`."""
        point = step
        if self._went_on_from is not None and 0 < step - self._went_on_from <= self._every:
            point = self._went_on_from
        # A load alone proves no roll-back: it may have been for an evaluation.
        if self._loaded is not None and steps and steps[-1] > step:
            point = min(point, self._loaded)
        return point

    def _make_room(self, step: int, snapshot: Snapshot, has_metric: bool, force: bool) -> Snapshot:
        """Set aside what this save abandons or replaces. Returns `snapshot` with its metric."""
        steps = self._series.steps()
        branch_point = self._branch_point(step, steps)
        later = [each for each in steps if each > branch_point and each != step]
        if step not in steps:
            self._set_aside(later, step)
            return snapshot

        old_metric = self._series.metrics([step]).get(step)
        has_loaded_earlier = self._loaded is not None and self._loaded < step
        went_back = bool(later) or branch_point < step or has_loaded_earlier
        is_unchanged = self._series.holds(step, snapshot)
        keeps_metric = not has_metric and (is_unchanged or (force and not went_back))
        if keeps_metric:
            snapshot = snapshot.with_metric(old_metric)
        loses_metric = old_metric not in (None, snapshot.contents.metric)
        if step == self._last_saved and not went_back:
            # Another state at the step just saved is a correction if it is forced, and else comes
            # from a roll-back. States that span hosts cannot be compared, and count as forced.
            is_correction = (force or snapshot.spans_hosts) and not loses_metric
            may_replace = is_unchanged or is_correction
        else:
            may_replace = is_unchanged and not loses_metric
        if may_replace:
            self._set_aside(later, step)
        else:
            # The newest file is copied, so that a kill during the save leaves one to resume from.
            self._set_aside(sorted([step, *later]), step, copy=not later)
        return snapshot

    def _set_aside(self, steps: list[int], saving: int, *, copy: bool = False) -> None:
        if not steps:
            return
        ranked = self._best_first(self._series.metrics(self._series.steps()))
        folder = self._series.set_aside(steps, copy=copy)
        if len(steps) == 1:
            which = f"checkpoint of step {steps[0]}"
        else:
            which = f"{len(steps)} checkpoints of steps {steps[0]} to {steps[-1]}"
        message = f"saving step {saving} sets aside the earlier {which}, in {folder}."
        if ranked and ranked[0] in steps:
            message += f" Step {ranked[0]} had the best metric."
        warnings.warn(f"{message} Delete that folder if you do not need it.", stacklevel=4)

    def _note_own_step(self, step: int) -> None:
        steps = set(self._series.steps())
        if self._own_steps is None:
            self._own_steps = steps
        self._own_steps = (self._own_steps & steps) | {step}
        others = steps - self._own_steps
        if others and not self._has_warned_of_writer:
            self._has_warned_of_writer = True
            warnings.warn(
                f"another writer has saved {self._series.path(max(others))}. This manager will "
                "not delete such files, but latest and best may mix two runs. Give each writer "
                "its own prefix or folder.",
                stacklevel=3,
            )

    def _write(self, step: int, snapshot: Snapshot) -> None:
        snapshot.write(self._series.path(step))
        if _tends_folder(snapshot):
            self._series.remove_unfinished(step)
            self._prune(step)

    def _prune(self, saved: int) -> None:
        if self._keep_last is None:
            return
        # A file whose header cannot be read neither counts as kept nor is deleted.
        metrics = self._series.metrics(sorted(self._own_steps or ()))
        old = set(sorted(metrics)[: -self._keep_last])
        for step in self._best_first(metrics):
            old.discard(step)
            # The runner-up may go only if the best is whole, which takes reading it through.
            has_runner_up = any(metrics[each] is not None for each in old)
            if not has_runner_up or step == saved or self._series.is_whole(step):
                break
        for step in old:
            self._series.remove(step)

    def _best_first(self, metrics: dict[int, float | None]) -> list[int]:
        """The steps that have a metric. Of two equal ones, the earlier is the better."""
        if self._keep_best is None:
            return []
        sign = -1 if self._keep_best == "max" else 1
        ranked = [(sign * metric, step) for step, metric in metrics.items() if metric is not None]
        return [step for _, step in sorted(ranked)]


def _check_prefix(prefix: str) -> None:
    if not isinstance(prefix, str) or Path(f"{prefix}0").name != f"{prefix}0":
        raise ValueError(f"prefix must be the start of a file name, got {prefix!r}")
    if prefix[-1:].isdigit():
        warnings.warn(
            f"the prefix {prefix!r} ends in a digit, so a manager with the prefix {prefix[:-1]!r} "
            f"would take its files for its own. Use {prefix + '_'!r}.",
            stacklevel=3,
        )


def _tends_folder(snapshot: Snapshot) -> bool:
    """Where several processes save together, only the first moves and deletes files."""
    return not snapshot.spans_hosts or jax.process_index() == 0


def _on_all_hosts(snapshot: Snapshot, action: str) -> contextlib.AbstractContextManager[None]:
    return _hosts.barrier(action) if snapshot.spans_hosts else contextlib.nullcontext()


def _finite_metric(value: Scalar | None) -> float | None:
    """A diverged run still gets its checkpoint, which is never the best."""
    if value is None:
        return None
    if np.ndim(value) != 0:
        raise ValueError(f"metric must be a single number, got shape {np.shape(value)}")
    return float(value) if math.isfinite(value) else None


def _log_failure(save: Future[None]) -> None:
    # The program may end without ever asking.
    error = save.exception()
    if error:
        logging.getLogger("functrain.checkpoint").error("a background save failed: %s", error)
