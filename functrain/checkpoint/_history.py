"""Which checkpoints belong to a run, and which to keep, set aside or delete. No file is touched.

A run is a chain of *branches*. A branch is what one manager saves, at rising steps, from a start,
a resume or a roll-back to the next.
"""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Mode = Literal["min", "max"]

Lineage = Mapping[str, int]
"""The branches that lead to a state, each with the last step that the run took from it."""

UNRECORDED = ""
"""The branch of all files that record no origin."""


class Retention(NamedTuple):
    keep_last: int | None
    keep_best: Mode | None


class RunOrigin(NamedTuple):
    """What a manager records in each file."""

    prefix: str
    branch: str
    lineage: Lineage  # It includes `branch`, at this file's step.
    settings: tuple[Retention, ...]  # Several, if the same state was saved again under others.


class Saved(NamedTuple):
    """One checkpoint. It has no `origin` if its header cannot be read."""

    step: int
    metric: float | None = None
    origin: RunOrigin | None = None

    def leads_to(self, lineage: Lineage) -> bool:
        if self.origin is None:
            return False
        return self.step <= lineage.get(self.origin.branch, -1)


class Verdict(NamedTuple):
    """What becomes of a folder's checkpoints. Those that it does not list stay as they are."""

    set_aside: list[Saved]
    delete: list[Saved]
    best: list[Saved]  # Those that a `keep_best` protects.


def judge(
    checkpoints: Sequence[Saved],
    lineage: Lineage,
    settings: Retention,
    branched_after: int | None = None,
) -> Verdict:
    """The fate of `checkpoints`, for the run that has this lineage and these settings.

    `branched_after` is given while a new branch has not saved yet. The files above that step
    that are not the run's own would then pass for its future.
    """
    own, set_aside = [], []
    for saved in sorted(checkpoints, key=lambda saved: saved.step):
        if saved.leads_to(lineage):
            own.append(saved)
        elif branched_after is not None and saved.step > branched_after:
            set_aside.append(saved)

    best = best_first(own, settings.keep_best)[:1]
    for mode in ("min", "max"):
        rivals = [saved for saved in own if mode in _modes(saved)]
        best += [saved for saved in best_first(rivals, mode)[:1] if saved not in best]

    delete = []
    for newer_count, saved in enumerate(reversed(own)):
        limits = [each.keep_last for each in (settings, *_settings(saved))]
        is_recent = any(limit is None or newer_count < limit for limit in limits)
        if not is_recent and saved not in best:
            delete.append(saved)
    return Verdict(set_aside, delete, best)


def best_first(checkpoints: Sequence[Saved], mode: Mode | None) -> list[Saved]:
    """Those that have a metric. Of two equal ones, the earlier is the better."""
    if mode is None:
        return []
    ranked = []
    for saved in checkpoints:
        if saved.metric is not None:
            # A metric that was to go the other way is another quantity, as loss is to accuracy.
            is_other_quantity = bool(_modes(saved)) and mode not in _modes(saved)
            ranked.append(((is_other_quantity, cost(saved.metric, mode), saved.step), saved))
    return [saved for _, saved in sorted(ranked, key=lambda pair: pair[0])]


def cost_to_beat(checkpoints: Sequence[Saved], mode: Mode) -> float:
    """A metric with a lower cost than this would be the best."""
    costs = [float("inf")]
    for saved in checkpoints:
        if saved.metric is not None and (mode in _modes(saved) or not _modes(saved)):
            costs.append(cost(saved.metric, mode))
    return min(costs)


def cost(metric: float, mode: Mode) -> float:
    return metric if mode == "min" else -metric


def assumed_origin(prefix: str, step: int, settings: Retention) -> RunOrigin:
    """For a file that records none. Its metric may have been kept as the lowest or the highest."""
    possible: tuple[Retention, ...] = (settings,)
    if settings.keep_best is None:
        possible = (settings._replace(keep_best="min"), settings._replace(keep_best="max"))
    return RunOrigin(prefix, UNRECORDED, {UNRECORDED: step}, possible)


def saved_again(old: RunOrigin, new: RunOrigin) -> RunOrigin:
    """The origin of a state that was saved twice. It keeps both pasts, and both protections."""
    lineage = dict(old.lineage)
    for branch, step in new.lineage.items():
        lineage[branch] = max(step, lineage.get(branch, step))
    settings = tuple(dict.fromkeys(old.settings + new.settings))
    return old._replace(lineage=lineage, settings=settings)


def _settings(saved: Saved) -> tuple[Retention, ...]:
    return saved.origin.settings if saved.origin else ()


def _modes(saved: Saved) -> set[Mode]:
    return {each.keep_best for each in _settings(saved) if each.keep_best}
