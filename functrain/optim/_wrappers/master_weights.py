"""Float32 master weights inside an optimizer's state."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from functrain._core.arithmetic import dtype_of, working_dtype
from functrain._core.leaves import Leaves, flatten
from functrain._core.placement import copy
from functrain._core.sharding import in_place_of
from functrain._core.types import Arrays
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.stage import Call, Child, Wrapper
from functrain.optim.stages.states import MasterState


class _MasterWeights(Wrapper):
    state_type = MasterState

    def init(self, params: Leaves) -> MasterState:
        masters = {name: copy(p, working_dtype(p)) for name, p in params.items()}
        inner = self.inner.init(params.holding(masters))
        return MasterState(params.state_tree(masters), inner)

    def children(self, state: MasterState, params: Leaves) -> list[Child]:
        inner = self._inner_state(state)
        masters = params.holding(params.match(state.master, "the state's master"))
        return [Child("", self.inner, inner, masters)]

    def step(
        self, grads: Arrays, state: MasterState, params: Leaves, call: Call
    ) -> tuple[Arrays, MasterState]:
        (child,) = self.children(state, params)
        masters, inner = self.inner.step(grads, child.state, child.params, call)
        return _round(state, params, masters, inner)

    def flush(
        self, state: MasterState, params: Leaves, extra: Mapping[str, Any]
    ) -> tuple[Arrays, MasterState]:
        (child,) = self.children(state, params)
        masters, inner = self.inner.flush(child.state, child.params, extra)
        return _round(state, params, masters, inner)

    def __repr__(self) -> str:
        return f"master_weights({self.inner!r})"


def _round(
    state: MasterState, params: Leaves, masters: Arrays, inner: optax.OptState
) -> tuple[Arrays, MasterState]:
    """The new masters in the parameters' dtypes, and the state that keeps them."""
    moved = {}
    for name, master in masters.items():
        # The barrier makes a float32 weight an array of its own, which can have its own sharding.
        weight = jax.lax.optimization_barrier(master).astype(dtype_of(params[name]))
        moved[name] = in_place_of(weight, params[name])
    return moved, MasterState(flatten(state.master).merge(masters), inner)


def master_weights(opt: optax.GradientTransformation) -> Optimizer:
    """`opt` on float32 copies of the weights, kept in `state.master`; `params` are their cast.

    Steps too small for half precision then add up. `make_trainer` keeps masters itself. To change
    a weight from outside, change its master.

    Args:
        opt: The optimizer that steps the masters.

    >>> from functrain import optim
    >>> opt = master_weights(optim.adamw(1e-4))
    """
    return as_optimizer(_MasterWeights(as_stage(opt)))
