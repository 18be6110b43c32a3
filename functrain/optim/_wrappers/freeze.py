"""Leaves that do not train, for a time or for good."""

import optax

from functrain._core import checks
from functrain._core.arithmetic import COUNT_LIMIT, both, increment
from functrain._core.leaves import Leaves
from functrain._core.placement import counter
from functrain._core.selectors import check_selector
from functrain._core.types import Arrays, Flag, Selector
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.stage import Call, Stage, Wrapper
from functrain.optim.stages.states import FreezeState


class _FrozenForGood(Wrapper):
    def __init__(self, inner: Stage, selector: Selector) -> None:
        super().__init__(inner)
        self.selector = check_selector("selector", selector)

    def trained(self, params: Leaves) -> Leaves:
        return self.inner.trained(params.without(params.select(self.selector)))

    def __repr__(self) -> str:
        return f"freeze({self.inner!r}, {self.selector!r})"


class _FrozenUntil(Wrapper):
    state_type = FreezeState

    def __init__(self, inner: Stage, selector: Selector, until: int) -> None:
        super().__init__(inner)
        self.selector, self.until = check_selector("selector", selector), until

    def init(self, params: Leaves) -> FreezeState:
        params.select(self.selector)  # a bad glob fails here, before the first step
        return FreezeState(counter(), self.inner.init(params))

    def unfrozen(self, state: FreezeState, params: Leaves) -> dict[str, Flag]:
        flags = super().unfrozen(state, params)
        has_ended = state.calls >= min(self.until, COUNT_LIMIT)
        for name in params.select(self.selector):
            flags[name] = both(flags.get(name, True), has_ended)
        return flags

    def step(
        self, grads: Arrays, state: FreezeState, params: Leaves, call: Call
    ) -> tuple[Arrays, FreezeState]:
        moved, inner = self.inner.step(grads, state.inner, params, call)
        return moved, FreezeState(increment(state.calls), inner)

    def __repr__(self) -> str:
        return f"freeze({self.inner!r}, {self.selector!r}, until={self.until})"


def freeze(
    opt: optax.GradientTransformation, selector: Selector, until: int | None = None
) -> Optimizer:
    """`opt` with the selected leaves frozen, like torch's `requires_grad = False`.

    A frozen leaf is in no norm and no finite check, whether those wrappers are inside or outside.

    Args:
        opt: The optimizer of all leaves.
        selector: Selects the frozen ones. Without `until` they never move and get no state.
        until: They are frozen on calls 0 to `until - 1`. Then their bias correction starts at 1,
            with the schedule where it stands. optax's own rules keep one count for all leaves,
            so theirs does not start again.

    >>> from functrain import optim
    >>> opt = freeze(optim.adamw(1e-4), "encoder.*", until=1000)
    """
    if until is None:
        return as_optimizer(_FrozenForGood(as_stage(opt), selector))
    return as_optimizer(_FrozenUntil(as_stage(opt), selector, checks.integer("until", until)))
