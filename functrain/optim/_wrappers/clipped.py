"""Clipping by the global norm, before an optimizer."""

import optax

from functrain._core import norms
from functrain._core.leaves import Leaves
from functrain._core.types import Arrays, Scalar
from functrain.optim.stages.optimizer import Optimizer, as_optimizer, as_stage
from functrain.optim.stages.stage import Call, Stage, Wrapper, refuse_if_it_needs_loss


class _Clipped(Wrapper):
    def __init__(self, inner: Stage, max_norm: Scalar, norm_type: float) -> None:
        refuse_if_it_needs_loss(inner, "clipped")
        super().__init__(inner)
        self.max_norm, self.norm_type = max_norm, norm_type

    def step(
        self, grads: Arrays, state: optax.OptState, params: Leaves, call: Call
    ) -> tuple[Arrays, optax.OptState]:
        norm = norms.global_norm(grads, self.norm_type, call.active)
        clipped = norms.scaled(grads, norms.clip_factor(norm, self.max_norm))
        return self.inner.step(clipped, state, params, call)

    def leaves_by_norm(self, params: Leaves) -> dict[str, list[str]]:
        return {}  # the rules inside get other gradients, and take their norm themselves

    def __repr__(self) -> str:
        return f"clipped({self.inner!r}, {self.max_norm}, norm_type={self.norm_type})"


def clipped(
    opt: optax.GradientTransformation, max_norm: Scalar, *, norm_type: float = 2.0
) -> Optimizer:
    """`opt` after torch's `clip_grad_norm_`: gradients times `min(1, max_norm / (norm + 1e-6))`.

    Frozen and inactive leaves are not in the norm. It keeps no state of its own. Put it inside
    `accumulate` to clip once an update.

    Args:
        opt: The optimizer that gets the clipped gradients.
        max_norm: The largest norm of all gradients together.
        norm_type: The order of the norm, which may be infinite.

    >>> from functrain import optim
    >>> opt = clipped(optim.adamw(1e-3), 1.0)
    """
    max_norm = norms.check_max_norm("max_norm", max_norm)
    return as_optimizer(_Clipped(as_stage(opt), max_norm, norms.check_norm_type(norm_type)))
