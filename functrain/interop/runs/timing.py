"""How many updates a run has made, and what each of its schedulers counts."""

from fractions import Fraction

from functrain.interop._optimizer_parts import StateDict
from functrain.interop._plateau import is_plateau
from functrain.interop._saved_parameters import updates_of
from functrain.interop.classes.schedulers import position_of
from functrain.interop.runs.report import Fact, RunReport
from functrain.interop.runs.saved_run import SavedRun


class Timing:
    def __init__(self, run: SavedRun, steps_per_epoch: int | None, report: RunReport) -> None:
        self._run, self._report = run, report
        self.schedulers = paired_schedulers(run)
        self._length = run.steps_per_epoch()
        if steps_per_epoch is not None:
            self._length = Fact(steps_per_epoch, "steps_per_epoch=")
        self._counts = [updates_of(found.value) for found in run.optimizers]
        self._ticks = [_ticks_of(scheduler) for scheduler in self.schedulers]
        self._step: Fact | None = None  # while it is looked for, no length follows from it
        self._step = self._find_step()
        if self._step is None:
            report.assume("the file counts no updates, so the trainer's step starts at 0")
        else:
            report.facts["step"] = self._step

    @property
    def step(self) -> int:
        """The number of updates so far, skipped ones included."""
        return 0 if self._step is None else int(self._step.value)

    @property
    def skipped_steps(self) -> int:
        counts = [count for count in self._counts if count is not None]
        return max(self.step - max(counts), 0) if counts and self._run.scalers else 0

    def steps_per_epoch(self) -> int:
        length = self.known_steps_per_epoch()
        if length is None:
            raise ValueError(
                f"{self._run.path} counts epochs, and does not tell how many updates make one. "
                "Pass steps_per_epoch=, the number of optimizer steps in an epoch."
            )
        return length

    def known_steps_per_epoch(self) -> int | None:
        epochs = self._run.epochs_done()
        if self._length is None and len(epochs) == 1:
            self._length = self._divided_by(epochs[0])
        if self._length is not None:
            self._report.facts["steps per epoch"] = self._length
        return None if self._length is None else int(self._length.value)

    def position(self, index: int) -> int | None:
        """The number of an optimizer's next update, as its schedule counts, if the file tells."""
        ticks, updates = self._ticks[index], self._updates_of(index)
        # Some loops let the scheduler wait on a skipped update, or step it once before the first.
        if (
            updates is not None
            and ticks is not None
            and ticks in (self._counts[index], updates + 1)
        ):
            return ticks
        return updates

    def tick_length(self, index: int) -> Fraction:
        """How many updates make one step of an optimizer's scheduler."""
        ticks, updates = self._ticks[index], self.position(index)
        if ticks is None or updates is None or ticks == updates:
            return Fraction(1)
        if ticks > updates:
            if not updates or ticks % updates:
                raise ValueError(self._misfit(ticks, updates))
            return Fraction(updates, ticks)
        if ticks == updates - 1 and ticks > 1:  # saved between the two steps
            return Fraction(1)
        if self.known_steps_per_epoch() is None:
            self._length = self._length_from(ticks)
        length = self.steps_per_epoch()
        if not ticks * length <= updates <= (ticks + 1) * length:
            raise ValueError(self._misfit(ticks, updates, f", with {length} updates an epoch"))
        return Fraction(length)

    def _updates_of(self, index: int) -> int | None:
        count = self._counts[index]
        if count is not None and len(self._counts) > 1 and not self._run.scalers:
            return count  # optimizers that take turns need not step equally often
        return None if self._step is None else self.step

    def _find_step(self) -> Fact | None:
        written = self._run.step()
        if written is not None and self._run.step_is_exact:
            return written
        ticks = max((one for one in self._ticks if one is not None), default=None)
        count = max((one for one in self._counts if one is not None), default=None)
        if count is not None:
            return self._with_skips(count, written, ticks)
        if written is not None and ticks == written.value + 1:  # the index of the last update
            return Fact(ticks, "the scheduler")
        return written or self._without_counts(ticks)

    def _with_skips(self, count: int, written: Fact | None, ticks: int | None) -> Fact:
        """An optimizer does not count the updates that a scaler skipped, and a loop does."""
        counters = [] if ticks is None else [Fact(ticks, "the scheduler")]
        counters += [] if written is None else [written]
        if self._length is not None:
            whole_epochs = [epochs * self._length.value for epochs in self._run.epochs_done()]
            counters += [Fact(steps, "epoch") for steps in whole_epochs[:1]]
        for counter in counters:
            # A scaler finds its level in a few skips, so a counter far ahead counts something else.
            if self._run.scalers and count <= counter.value < max(2 * count, count + 20):
                return counter
        return Fact(count, "the optimizer's state")

    def _without_counts(self, ticks: int | None) -> Fact | None:
        """SGD and Muon count no steps, so only the scheduler and the epoch are left."""
        epochs = self._run.epochs_done()
        if ticks is None:
            if self._length is None or not epochs:
                return None
            return Fact(epochs[0] * self._length.value, "epoch and steps_per_epoch=")
        if epochs and ticks > max(epochs):
            return Fact(ticks, "the scheduler")
        if epochs or self._length is not None:
            return Fact(ticks * self.steps_per_epoch(), "the scheduler and steps_per_epoch=")
        self._report.assume(
            f"the scheduler's {ticks} steps count updates. If they count epochs, pass "
            "steps_per_epoch=; if not, steps_per_epoch=1 says so",
            in_doubt=True,
        )
        return Fact(ticks, "the scheduler")

    def _length_from(self, ticks: int) -> Fact | None:
        """The scheduler has stepped `ticks` times, taken to be once after each whole epoch."""
        length, epochs = self._divided_by(ticks), self._run.epochs_done()
        if length is None or (epochs and ticks not in epochs):
            return None
        # It may also have been saved before the last epoch's step, unless `epoch` counts from 0.
        other = None if epochs and ticks == epochs[0] else self._divided_by(ticks + 1)
        self._report.assume(
            f"the file was saved at the end of an epoch, after its scheduler's step, so an epoch "
            f"has {length.value} updates. If not, pass steps_per_epoch=",
            in_doubt=other is not None or not epochs,
        )
        return length

    def _divided_by(self, epochs: int) -> Fact | None:
        may_have_skipped = bool(self._run.scalers) and self._run.step() is None
        if self._step is None or may_have_skipped or not epochs or self.step % epochs:
            return None
        return Fact(self.step // epochs, f"{self.step} updates in {epochs} epochs")

    def _misfit(self, ticks: int, updates: int, detail: str = "") -> str:
        return (
            f"the scheduler of {self._run.path} has stepped {ticks} times in {updates} updates"
            f"{detail}, so it counts neither. Pass schedule=, a function of the update's number."
        )


def paired_schedulers(run: SavedRun) -> list[StateDict | None]:
    """Each optimizer's scheduler."""
    optimizers = [found.value for found in run.optimizers]
    schedulers = [found.value for found in run.schedulers]
    if len(schedulers) == len(optimizers) and all(map(_may_drive, schedulers, optimizers)):
        return list(schedulers)
    paired: list[StateDict | None] = [None] * len(optimizers)
    for found in run.schedulers:
        driven = [i for i, one in enumerate(optimizers) if _may_drive(found.value, one)]
        if len(optimizers) == 1:
            driven = [0]  # whether its rates fit is checked, and worded, later
        if len(driven) != 1 or paired[driven[0]] is not None:
            raise ValueError(
                f"cannot tell which optimizer the scheduler {found.place} belongs to, or that one "
                "has several. Hand the parts over with interop.import_optimizer_state."
            )
        paired[driven[0]] = found.value
    return paired


def _may_drive(scheduler: StateDict, optimizer: StateDict) -> bool:
    groups = optimizer["param_groups"]
    if not is_plateau(scheduler) and not all("initial_lr" in group for group in groups):
        return False
    rates = [float(group["lr"]) for group in groups]
    return [float(rate) for rate in scheduler.get("_last_lr", rates)] == rates


def _ticks_of(scheduler: StateDict | None) -> int | None:
    if scheduler is None or is_plateau(scheduler) or "base_values" in scheduler:
        return None  # a plateau counts metrics, and timm's schedulers keep no count
    return position_of(scheduler)
