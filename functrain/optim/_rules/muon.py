"""Muon (Jordan et al., 2024)."""

import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks, cpu
from functrain._core.layers import is_kernel
from functrain._core.leaves import shown
from functrain._core.numerics import lerp
from functrain._core.stored_types import stored_as
from functrain._core.types import Arrays, PyTree, Scalar, ScalarOrSchedule, Selector
from functrain.optim._driver import Driver
from functrain.optim._optimizer import Optimizer, as_optimizer
from functrain.optim._rule import Leaf, Options, Rule, Slot


@stored_as("MuonState")
class MuonState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    step: jax.Array
    momentum_buffer: PyTree


class _Muon(Rule):
    state_type = MuonState
    needs_whole_leaf = True
    torch_flags = ()
    torch_step = None

    @property
    def decay(self) -> Literal["weight"]:
        return "weight"

    def slots(self, name: str, shape: tuple[int, ...]) -> dict[str, Slot]:
        if len(shape) != 2:
            raise ValueError(
                f"muon takes matrices only, but {shown(name)} has shape {shape}. "
                "Give the other leaves to another optimizer with optim.groups."
            )
        return {"momentum_buffer": Slot()}

    def update(self, leaf: Leaf, o: Options) -> tuple[jax.Array, Arrays]:
        buffer = lerp(leaf.state["momentum_buffer"], leaf.grad, 1 - o.momentum)
        direction = lerp(leaf.grad, buffer, o.momentum) if o.nesterov else buffer
        shape = leaf.param.shape
        outputs, inputs = shape[::-1] if is_kernel(leaf.name) else shape
        if o.adjust_lr_fn == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(outputs, inputs))
        else:
            gain = math.sqrt(max(1, outputs / inputs))
        step = _orthogonalised(direction, o).astype(leaf.param.dtype)
        return leaf.param - o.lr * gain * step, {"momentum_buffer": buffer}


def _orthogonalised(matrix: jax.Array, o: Options) -> jax.Array:
    """Newton-Schulz steps on bfloat16 matrices. Sums and coefficients stay in float32, as in
    torch's `addmm`; rounding the coefficients too would move the iteration's fixed point."""

    def wide(x: Scalar) -> jax.Array:
        return jnp.asarray(x, jnp.float32)

    def product(x: jax.Array, y: jax.Array, summed: tuple[int, int]) -> jax.Array:
        axes = ((summed[:1], summed[1:]), ((), ()))
        return cpu.dot_in_float32(x, y, axes, _replicated_like(x))

    a, b, c = map(wide, o.ns_coefficients)
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).astype(jnp.bfloat16)
    norm = jnp.sqrt(jnp.sum(jnp.square(wide(x)))).astype(jnp.bfloat16)
    x = (wide(x) / jnp.maximum(wide(norm), wide(o.eps))).astype(jnp.bfloat16)
    for _ in range(o.ns_steps):
        gram = product(x, x, (1, 1)).astype(jnp.bfloat16)
        polynomial = (b * wide(gram) + c * product(gram, gram, (1, 0))).astype(jnp.bfloat16)
        x = (a * wide(x) + product(polynomial, x, (1, 0))).astype(jnp.bfloat16)
    return x.T if tall else x


def _replicated_like(x: jax.Array) -> jax.sharding.NamedSharding | None:
    """Explicit mesh axes want to be told where a sum over a split axis goes."""
    mesh = jax.typeof(x).sharding.mesh
    return jax.NamedSharding(mesh, jax.P()) if mesh.explicit_axes else None


def muon(
    lr: ScalarOrSchedule = 1e-3,
    *,
    weight_decay: ScalarOrSchedule = 0.1,
    momentum: ScalarOrSchedule = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: Scalar = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None,
    no_decay: Selector | None = None,
) -> Optimizer:
    """`torch.optim.Muon`: `p = p * (1 - lr * weight_decay) - lr * gain * orthogonalise(m)`.

    It takes matrices only. `gain` is `sqrt(max(1, outputs / inputs))`, or with
    `"match_rms_adamw"`, `0.2 * sqrt(max(outputs, inputs))`. A leaf named `kernel` is taken as
    `(inputs, outputs)`, and any other as torch's `(outputs, inputs)`.

    >>> from functrain import optim
    >>> matrices = (lambda name, leaf: leaf.ndim == 2, muon(0.02))
    >>> opt = optim.groups({"matrices": matrices}, default=optim.adamw(3e-4))
    """
    checks.one_of("adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw"))
    checks.number("ns_steps", ns_steps, below=100)
    if np.shape(ns_coefficients) != (3,):
        raise ValueError(f"ns_coefficients must be three numbers, got {ns_coefficients!r}")
    rule = _Muon(
        "muon",
        lr=lr,
        weight_decay=weight_decay,
        momentum=momentum,
        nesterov=nesterov,
        ns_coefficients=tuple(checks.number("ns_coefficients", c) for c in ns_coefficients),
        eps=eps,
        ns_steps=checks.integer("ns_steps", ns_steps),
        adjust_lr_fn=adjust_lr_fn,
    )
    return as_optimizer(Driver(rule, no_decay))
