"""Leaves that do not train, for a time or for good."""

from typing import Any, NamedTuple

import jax
import optax

from functrain._core import checks
from functrain._core.leaves import Leaves
from functrain._core.numerics import COUNT_LIMIT, both, increment
from functrain._core.placement import counter
from functrain._core.selectors import check_selector
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, Flag, Selector
from functrain.optim._optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim._stage import Call, Stage, Wrapper


@stored_as("FreezeState")
class FreezeState(NamedTuple):
    calls: jax.Array
    inner: Any


class FrozenForGood(Wrapper):
    def __init__(self, inner: Stage, selector: Selector, argument: str = "selector") -> None:
        super().__init__(inner)
        self.selector, self.argument = check_selector(argument, selector), argument

    def trained(self, params: Leaves) -> Leaves:
        return self.inner.trained(params.without(params.select(self.selector, self.argument)))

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

    def thawed(self, state: Any, params: Leaves) -> dict[str, Flag]:
        flags = super().thawed(state, params)
        due = state.calls >= min(self.until, COUNT_LIMIT)
        return flags | {n: both(flags.get(n, True), due) for n in params.select(self.selector)}

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        moved, inner = self.inner.step(grads, state.inner, params, call)
        return moved, FreezeState(increment(state.calls), inner)

    def at_call(self, state: Any, calls: int) -> tuple[Any, int]:
        return state._replace(calls=state.calls + calls), calls

    def __repr__(self) -> str:
        return f"freeze({self.inner!r}, {self.selector!r}, until={self.until})"


def freeze(
    opt: optax.GradientTransformation, selector: Selector, until: int | None = None
) -> Optimizer:
    """`opt` with the selected leaves frozen, like torch's `requires_grad = False`.

    With `until`, they are frozen on calls 0 to `until - 1`; then their bias correction starts at
    1, with the schedule where it stands. Without it they never move and get no state. A frozen
    leaf is in no norm and no finite check, whether those wrappers are inside or outside. optax's
    own rules keep one count for all leaves, so their bias correction does not start again.

    >>> from functrain import optim
    >>> opt = freeze(optim.adamw(1e-4), "encoder.*", until=1000)
    """
    if until is None:
        return as_optimizer(FrozenForGood(as_stage(opt), selector))
    return as_optimizer(_FrozenUntil(as_stage(opt), selector, checks.integer("until", until)))
