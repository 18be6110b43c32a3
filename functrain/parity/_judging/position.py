"""The number of the update at which a replay starts. A trace tells where torch's scheduler stood,
and that may count epochs."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

from functrain.parity._trace import Step, Trace


class Positions:
    def __init__(self, trace: Trace, notes: list[str]) -> None:
        self._trace, self._notes = trace, notes

    def update_number(self, step: Step, names: Sequence[str], steps_per_epoch: float | None) -> int:
        """What to give the schedule of the leaves `names` at `step`."""
        names = [name for name in names if name in step.position]
        if not names or self._trace.framework == "jax":
            return max((step.position[name] for name in names), default=0)
        name = max(names, key=step.position.__getitem__)
        ticks = step.position[name]
        states = [step.state_before.get(one, {}) for one in names]
        updates = max((int(state["step"]) for state in states if "step" in state), default=None)
        if steps_per_epoch not in (None, 1):
            length = Fraction(steps_per_epoch).limit_denominator(1000)
            return self._in_epochs(step, name, updates, length)
        # A schedule of the user's own may divide by the epoch's length itself.
        if updates is not None and ticks < updates and self._stands_still(name):
            return updates
        return ticks

    def _in_epochs(self, step: Step, name: str, updates: int | None, length: Fraction) -> int:
        ticks = step.position[name]
        first, following = math.ceil(ticks * length), math.ceil((ticks + 1) * length)
        if updates is None and not ticks and step.state[name] and not step.state_before[name]:
            return 0  # the optimizer has only now made its state
        if length > 1 and self._counts_updates(step, name, updates):
            return ticks
        # A GradScaler's skipped steps count for the epoch, but not for the optimizer.
        if updates is not None and (step.loss_scale is None or length < 1):
            return updates
        if step.number and first <= step.number < following:
            return step.number
        number = max(first, updates or 0)
        for later, (before, after) in self._moves(name).items():
            if before != after and ticks in (before, after):
                number = max(first, math.ceil(after * length) - (later - step.number))
                break
        if number and not self._notes:
            self._notes.append(
                f"step {step.number} is taken to be update {number}, from the scheduler's epoch "
                "and steps_per_epoch. To be sure of it, record with first_step="
            )
        return number

    def _counts_updates(self, step: Step, name: str, updates: int | None) -> bool:
        """The position does, if the scheduler was not recorded, or steps at each update."""
        if self._stands_still(name):
            return False
        if updates is not None:
            return step.position[name] >= updates
        return step.position[name] == step.number or len(self._moves(name)) > 1

    def _stands_still(self, name: str) -> bool:
        return any(before == after for before, after in self._moves(name).values())

    def _moves(self, name: str) -> dict[int, tuple[int, int]]:
        """For each step that follows another, the leaf's position at that other and at itself."""
        moves = {}
        for (earlier, before), (later, after) in itertools.pairwise(self._recorded.items()):
            if later == earlier + 1 and name in before and name in after:
                moves[later] = before[name], after[name]
        return moves

    @functools.cached_property
    def _recorded(self) -> dict[int, dict[str, int]]:
        return {step.number: step.position for step in self._trace}
