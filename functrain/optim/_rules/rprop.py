"""Rprop (Riedmiller and Braun, 1993)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from functrain._core import checks
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot, pair


@stored_as("RpropState")
class RpropState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    prev: PyTree
    step_size: PyTree


class _Rprop(Rule):
    state_type = RpropState

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"prev": Slot(), "step_size": Slot()}

    def factors(self, o: Options, t: jax.Array) -> dict[str, Scalar]:
        return {"first": t == 1, "one": jnp.sign(t)}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        # Signs first: the product of two tiny gradients would be flushed to zero.
        agreement = jnp.sign(leaf.grad) * jnp.sign(leaf.state["prev"])
        size = jnp.where(o.first, o.lr, leaf.state["step_size"])
        size = jnp.where(
            agreement == 0, size, size * jnp.where(agreement < 0, o.etas[0], o.etas[1])
        )
        # XLA repeats cheap arithmetic for each result, and then copies the old state to do so.
        # It does not repeat a division, and the zero made from `size` orders the two writes.
        size = jnp.clip(size, *o.step_sizes) / o.one
        grad = jnp.where(agreement < 0, 0 * size, leaf.grad) / o.one
        return leaf.param - jnp.sign(grad) * size, {"prev": grad, "step_size": size}


def rprop(
    lr: ScalarOrSchedule = 1e-2,
    *,
    etas: tuple[Scalar, Scalar] = (0.5, 1.2),
    step_sizes: tuple[Scalar, Scalar] = (1e-6, 50.0),
    maximize: bool = False,
) -> Optimizer:
    """`torch.optim.Rprop`: `p -= sign(g) * size`, with a size of its own for each element.

    The size starts at `lr`, which has no later effect. It grows by `etas[1]` while the gradient
    keeps its sign, within `step_sizes`. At a change it shrinks by `etas[0]`, and the element rests.

    >>> opt = rprop(0.01)
    """
    (shrink, grow), (least, most) = pair("etas", etas), pair("step_sizes", step_sizes)
    rule = _Rprop(
        "rprop",
        lr=lr,
        etas=(
            checks.number("etas[0]", shrink, above=0, below=1),
            checks.number("etas[1]", grow, above=1),
        ),
        step_sizes=(
            checks.number("step_sizes[0]", least),
            checks.number("step_sizes[1]", most, finite=False),
        ),
        maximize=maximize,
    )
    return as_optimizer(Driver(rule, None))
