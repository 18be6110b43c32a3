"""Saving as a run goes: every so often, in the background, and without filling the disk."""

import contextlib
import logging
import math
import secrets
import sys
import threading
import warnings
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import jax
import numpy as np

from functrain._core import checks
from functrain._core.transfer import submit
from functrain._core.types import PyTree, Scalar
from functrain._io.files import AnyPath, StrPath, any_path
from functrain.checkpoint import _history, _hosts
from functrain.checkpoint._folder import Folder
from functrain.checkpoint._history import Lineage, Retention, RunOrigin, Saved
from functrain.checkpoint._latest import first_whole
from functrain.checkpoint._load import read_tree
from functrain.checkpoint._save import Snapshot, take_snapshot
from functrain.checkpoint._triggers import PreemptionNotice, SaveTimer

# These start no thread once the program ends, so a save that orbax or a store's driver has begun
# in the background would be lost.
_DROPS_LATE_THREADS = (3, 12) <= sys.version_info[:3] < (3, 12, 3)


@dataclass
class _Branch:
    """Where the run stands since it last started, resumed or rolled back."""

    lineage: Lineage
    branched_after: int | None  # `None` once the files above that step are set aside.
    step: int  # The last that was passed to `save`.
    stride: int = 1  # The longest way from one such step to the next.
    cost_to_beat: float = math.inf  # That of a file on the disk. A better one may have come since.
    name: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def last_saved(self) -> int | None:
        return self.lineage.get(self.name)


class Manager:
    """Keeps a run's checkpoints in `directory`, as `{prefix}{step}.safetensors`.

    A run goes on from the checkpoint that the program loaded from the folder, or else is a new
    one. Only its own earlier states are ever deleted, and only they count as latest or best. Other
    files that are in its way go to `set_aside/` in the folder, with a warning. A background save
    that failed raises from the next call of any method.

    Args:
        directory: A folder, made at the first save, or a URL such as `gs://bucket/run`.
        every: Save at the steps that are multiples of this. It is 1 if `every_minutes` is not
            given either.
        every_minutes: Also save once this much time has passed since the last save.
        preemption: Catch SIGTERM until the manager is closed. The next call of `save` then writes
            at any step, waits for the write, and sets `preempted`.
        keep_last: How many of the newest checkpoints to keep. `None` keeps all.
        keep_best: "min" or "max" also saves and keeps the state with the best `metric`.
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
        every: int | None = None,
        every_minutes: float | None = None,
        preemption: bool = False,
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
        self._settings = Retention(keep_last, keep_best)
        self._folder = Folder(any_path(directory).absolute(), prefix, self._settings)
        if every is None and every_minutes is None:
            every = 1
        self._every = None if every is None else checks.integer("every", every, at_least=1)
        self._timer = None
        if every_minutes is not None:
            self._timer = SaveTimer(checks.number("every_minutes", every_minutes, above=0))
        self._background, self._will_be_closed = background, False
        self._pending: Future[None] | None = None
        self._branch: _Branch | None = None  # Until the first call of `save`.
        self._loaded_steps: list[int] = []  # Since the last one.
        self._preempted = False
        self._notice = PreemptionNotice() if preemption else None

    @property
    def preempted(self) -> bool:
        """Whether the save that a SIGTERM asked for is complete. The loop should then end."""
        return self._preempted

    def save(
        self, step: int | jax.Array, t: PyTree, *, metric: Scalar | None = None, force: bool = False
    ) -> bool:
        """Save `t` if `step` is due, `metric` is the best or `force` is set. Says if it did.

        Args:
            step: The number in the file's name.
            t: The tree to save. It may be donated or changed as soon as this returns.
            metric: What `keep_best` ranks this state by. The call waits for its value.
            force: Save even if `step` is not due. Forcing the newest step again, without a
                metric, keeps the one that it has.
        """
        step = checks.integer("step", step)
        if self._pending and self._pending.done():
            self.wait()
        branch = self._follow(step, t, force)
        is_last = self._notice is not None and self._notice.has_come()
        if not (force or is_last or self._is_due(step, t) or self._is_best(branch, t, metric)):
            return False

        self.wait()
        snapshot, replaced = take_snapshot(t), None
        with _on_all_hosts(snapshot, self._folder.directory):
            if _tends_folder(snapshot):
                snapshot, replaced = self._make_room(branch, step, snapshot, metric, force)
        needs_threads = snapshot.spans_hosts or not isinstance(self._folder.directory, Path)
        may_be_lost = _DROPS_LATE_THREADS and needs_threads and not self._will_be_closed
        if self._background and not is_last and not may_be_lost:
            self._start_write(branch, step, self._folder.detach(step, snapshot), replaced)
        else:
            self._write(branch, step, snapshot, replaced)
        if self._timer:
            self._timer.restart()
        if self._notice and is_last:
            self._notice.is_pending, self._preempted = False, True
        return True

    def latest(self) -> AnyPath | None:
        """The run's newest whole checkpoint, or `None`. Waits for a save in progress.

        Before the first call of `save`, the run is the one with the highest step in the folder.
        """
        return first_whole(self._newest_first())

    def best(self) -> AnyPath | None:
        """The run's whole checkpoint with the best metric, or `None`. It waits as `latest` does."""
        if self._settings.keep_best is None:
            raise ValueError("best() needs keep_best='min' or keep_best='max'")
        checkpoints = self._of_this_run()
        # A file without a readable header may have been the best, so it gets its warning too.
        unreadable = [saved for saved in checkpoints if saved.origin is None]
        ranked = _history.best_first(checkpoints, self._settings.keep_best)
        return first_whole(self._folder.path(saved.step) for saved in unreadable + ranked)

    def load(self, like: PyTree = None, *, step: int | None = None) -> PyTree:
        """Load one of the run's checkpoints. Waits for a save in progress.

        Args:
            like: The template, as for `checkpoint.load`.
            step: The step to load. `None` loads the latest.
        """
        self.wait()
        if step is None:
            path = first_whole(self._newest_first())
        else:
            path = self._folder.path(checks.integer("step", step))
        if path is None:
            files = self._folder.directory / f"{self._folder.prefix}*"
            raise FileNotFoundError(f"this run has no whole checkpoint among {files}")
        t = read_tree(path, like)
        self._loaded_steps += self._folder.take_loaded_steps()
        loaded_step = self._folder.step_of(path.name)
        if loaded_step is not None:
            self._loaded_steps.append(loaded_step)
        return t

    def wait(self) -> None:
        """Return once the last save is on the disk, or raise its error."""
        if self._pending:
            error = self._pending.exception()  # If this is interrupted, the save stays pending.
            self._pending = None
            if error:
                raise error

    def close(self) -> None:
        """Wait for the last save, and give SIGTERM back to its old handler."""
        try:
            self.wait()
        finally:
            if self._notice:
                self._notice.close()

    def __enter__(self) -> Self:
        self._will_be_closed = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _of_this_run(self) -> list[Saved]:
        """The run's checkpoints, and those whose header cannot say whose they are."""
        self.wait()
        checkpoints = self._folder.checkpoints()
        lineage: Lineage = {}
        if self._branch:
            lineage = self._branch.lineage
        else:
            for saved in checkpoints:
                if saved.origin:
                    lineage = saved.origin.lineage
        return [saved for saved in checkpoints if saved.origin is None or saved.leads_to(lineage)]

    def _newest_first(self) -> list[AnyPath]:
        paths = [self._folder.path(saved.step) for saved in reversed(self._of_this_run())]
        return paths or self._folder.named_by_hand()

    def _follow(self, step: int, t: PyTree, force: bool) -> _Branch:
        """The branch that has the state `t` at `step`."""
        self._loaded_steps += self._folder.take_loaded_steps()
        branch = self._branch
        if branch and self._goes_on(branch, step, t, force):
            branch.stride = max(branch.stride, step - branch.step)
            branch.step = step
        else:
            self.wait()
            branch = self._new_branch(step, t)
        self._branch, self._loaded_steps = branch, []
        return branch

    def _goes_on(self, branch: _Branch, step: int, t: PyTree, force: bool) -> bool:
        """Whether `t` follows from the state that was last passed to `save`."""
        if step < branch.step:
            return False
        if step > branch.step and not self._loaded_steps:
            return True
        self.wait()
        has_loaded_other = bool(self._loaded_steps) and self._loaded_steps[-1] != branch.last_saved
        if step != branch.last_saved:
            # A load may have been for an evaluation. Then the steps go on as they did before it.
            return not has_loaded_other or step <= branch.step + branch.stride
        if force and not has_loaded_other:
            return True
        snapshot = take_snapshot(t)
        return snapshot.spans_hosts or self._folder.holds(step, snapshot)

    def _new_branch(self, step: int, t: PyTree) -> _Branch:
        parents = [each for each in reversed(self._loaded_steps) if each <= step]
        if step - 1 in parents:  # Whatever was loaded after it was only looked at.
            parents.insert(0, step - 1)
        if self._folder.read(step) and self._folder.holds(step, take_snapshot(t)):
            parents.insert(0, step)
        for parent_step in parents:
            parent = self._folder.read(parent_step)
            if parent and parent.origin:
                return _Branch(parent.origin.lineage, parent_step, step, max(1, step - parent_step))

        # A new run or, if this manager has one already, a return to a state that it kept in memory.
        lineage = self._branch.lineage if self._branch else {}
        earlier = {name: min(last, step - 1) for name, last in lineage.items()}
        return _Branch(earlier, step - 1, step)

    def _is_due(self, step: int, t: PyTree) -> bool:
        if self._every is not None and step % self._every == 0:
            return True
        return self._timer is not None and self._timer.is_due(t)

    def _is_best(self, branch: _Branch, t: PyTree, metric: Scalar | None) -> bool:
        mode = self._settings.keep_best
        if mode is None:
            return False
        value = _finite_metric(metric)
        cost = math.inf if value is None else _history.cost(value, mode)
        if cost < branch.cost_to_beat:
            branch.cost_to_beat = _history.cost_to_beat(self._of_this_run(), mode)
        is_best = cost < branch.cost_to_beat
        return bool(_hosts.from_first_process(is_best)) if _hosts.is_shared(t) else is_best

    def _make_room(
        self, branch: _Branch, step: int, snapshot: Snapshot, metric: Scalar | None, force: bool
    ) -> tuple[Snapshot, Saved | None]:
        """Set aside what is in the way. Returns what to write, and the file that it replaces."""
        value = _finite_metric(metric)
        lineage = {**branch.lineage, branch.name: step}
        origin = RunOrigin(self._folder.prefix, branch.name, lineage, (self._settings,))
        in_the_way = []
        if branch.branched_after is not None:
            checkpoints = self._folder.checkpoints()
            verdict = _history.judge(checkpoints, lineage, self._settings, branch.branched_after)
            in_the_way = [saved for saved in verdict.set_aside if saved.step != step]

        old, is_redundant = self._folder.read(step), False
        if old and old.origin:
            is_unchanged = self._folder.holds(step, snapshot)
            # States that span hosts cannot be compared, and count as forced.
            is_correction = (force or snapshot.spans_hosts) and old.leads_to(branch.lineage)
            if metric is None and (is_unchanged or is_correction):
                value = old.metric
            if old.metric in (None, value):
                is_redundant = is_unchanged or (is_correction and old.origin.branch == branch.name)
            if is_redundant:
                origin = _history.saved_again(old.origin, origin)

        # The newest file is copied, so that a kill during the save leaves one to resume from.
        replace = old is not None and (is_redundant or not in_the_way)
        if old and not is_redundant:
            self._set_aside([old, *in_the_way], step, copy=replace)
        elif in_the_way:
            self._set_aside(in_the_way, step, copy=False)
        branch.branched_after = None
        if old:
            branch.cost_to_beat = math.inf  # It may have been the best.
        return snapshot.recording(value, origin), old if replace else None

    def _set_aside(self, checkpoints: list[Saved], saving: int, *, copy: bool) -> None:
        best = _history.best_first(self._folder.checkpoints(), self._settings.keep_best)[:1]
        steps = sorted(saved.step for saved in checkpoints)
        folder = self._folder.set_aside(steps, copy=copy)
        if len(steps) == 1:
            which = f"checkpoint of step {steps[0]}"
        else:
            which = f"{len(steps)} checkpoints of steps {steps[0]} to {steps[-1]}"
        message = f"saving step {saving} sets aside the earlier {which}, in {folder}."
        if best and best[0].step in steps:
            message += f" Step {best[0].step} had the best metric."
        warnings.warn(f"{message} Delete that folder if you do not need it.", stacklevel=4)

    def _start_write(
        self, branch: _Branch, step: int, snapshot: Snapshot, replaced: Saved | None
    ) -> None:
        pool = ThreadPoolExecutor(1, "functrain-checkpoint")
        self._pending = submit(pool, self._write, branch, step, snapshot, replaced)
        self._pending.add_done_callback(_log_failure)
        pool.shutdown(wait=False)  # Python still waits for the write before it exits.
        if snapshot.spans_hosts or not isinstance(self._folder.directory, Path):
            _finish_before_exit(self._pending)

    def _write(
        self, branch: _Branch, step: int, snapshot: Snapshot, replaced: Saved | None
    ) -> None:
        try:
            self._folder.write(step, snapshot, replaced)
        except FileExistsError:  # Another writer has saved this step meanwhile.
            if snapshot.spans_hosts:
                raise
            metric = snapshot.contents.metric
            snapshot, replaced = self._make_room(branch, step, snapshot, metric, force=False)
            self._folder.write(step, snapshot, replaced)
        origin = snapshot.contents.origin
        if origin is None:  # The first host has chosen it.
            saved = self._folder.read(step)
            origin = saved.origin if saved else None
        if origin:
            branch.lineage = origin.lineage
        if _tends_folder(snapshot):
            self._folder.delete_unfinished(step)
            self._prune(branch.lineage, step)

    def _prune(self, lineage: Lineage, just_saved: int) -> None:
        if self._settings.keep_last is None:
            return
        checkpoints = self._folder.checkpoints()
        verdict = _history.judge(checkpoints, lineage, self._settings)
        # A runner-up may go only if the best is whole, which takes reading it through.
        while any(saved.metric is not None for saved in verdict.delete):
            older_best = [saved for saved in verdict.best if saved.step != just_saved]
            damaged = [saved for saved in older_best if not self._folder.is_whole(saved.step)]
            if not damaged:
                break
            checkpoints = [saved for saved in checkpoints if saved not in damaged]
            verdict = _history.judge(checkpoints, lineage, self._settings)
        for saved in verdict.delete:
            self._folder.delete(saved.step)


def _tends_folder(snapshot: Snapshot) -> bool:
    """Where several processes save together, only the first moves and deletes files."""
    return not snapshot.spans_hosts or jax.process_index() == 0


def _on_all_hosts(snapshot: Snapshot, folder: AnyPath) -> contextlib.AbstractContextManager[None]:
    if not snapshot.spans_hosts:
        return contextlib.nullcontext()
    _hosts.check_reach(folder)
    return _hosts.Meeting().after(f"make room in {folder}")


def _finish_before_exit(save: Future[None]) -> None:
    """orbax and the stores' drivers need thread pools, which Python closes before `atexit`."""
    if not save.done():
        threading._register_atexit(wait, [save])  # type: ignore[attr-defined]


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
