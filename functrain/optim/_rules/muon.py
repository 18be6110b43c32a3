"""Muon (Jordan et al., 2024)."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core import checks, cpu
from functrain._core.arithmetic import lerp
from functrain._core.leaves import quoted
from functrain._core.types import Arrays, Scalar, ScalarOrSchedule, Selector, Shape
from functrain._mapping.entries import NameMapping
from functrain.optim._from_rule import from_rule
from functrain.optim._rules.common import (
    check_momentum,
    shrunk,
)
from functrain.optim.stages.optimizer import Optimizer
from functrain.optim.stages.rule import Options, Slot, Updated


def _matrix(name: str, shape: Shape) -> Shape:
    if len(shape) != 2:
        raise ValueError(
            f"muon takes matrices only, but {quoted(name)} has shape {shape}. "
            "Give the other leaves to another optimizer with optim.groups. If this one is a "
            "stack of matrices or has an axis for the heads, give muon the model's mapping=, "
            "or {} if it needs none."
        )
    return shape


def _update(
    param: jax.Array, grad: jax.Array, state: Arrays, options: Options, step: jax.Array
) -> Updated:
    buffer = lerp(state["momentum_buffer"], grad, 1 - options.momentum)
    direction = lerp(grad, buffer, options.momentum) if options.nesterov else buffer
    outputs, inputs = param.shape
    if options.adjust_lr_fn == "match_rms_adamw":
        gain = 0.2 * math.sqrt(max(outputs, inputs))
    else:
        gain = math.sqrt(max(1, outputs / inputs))
    change = _orthogonalised(direction, options).astype(param.dtype)
    return shrunk(param, options) - options.lr * gain * change, {"momentum_buffer": buffer}


def _orthogonalised(matrix: jax.Array, options: Options) -> jax.Array:
    """Newton-Schulz steps on bfloat16 matrices. Sums and coefficients stay in float32, as in
    torch's `addmm`; rounding the coefficients too would move the iteration's fixed point."""

    def wide(x: Scalar) -> jax.Array:
        return jnp.asarray(x, jnp.float32)

    def narrow(x: jax.Array) -> jax.Array:
        # A GPU's compiler drops a plain cast to bfloat16 whose result is widened again.
        rounded: jax.Array = jax.lax.reduce_precision(wide(x), exponent_bits=8, mantissa_bits=7)
        return rounded.astype(jnp.bfloat16)

    def product(x: jax.Array, y: jax.Array, summed: tuple[int, int]) -> jax.Array:
        axes = ((summed[:1], summed[1:]), ((), ()))
        return cpu.dot_in_float32(x, y, axes, _replicated_like(x))

    a, b, c = map(wide, options.ns_coefficients)
    tall = matrix.shape[0] > matrix.shape[1]
    x = narrow(matrix.T if tall else matrix)
    norm = jnp.sqrt(jnp.sum(jnp.square(wide(x))))
    divisor = narrow(jnp.maximum(norm, wide(options.eps)))  # torch rounds eps too
    x = narrow(wide(x) / wide(divisor))
    for _ in range(options.ns_steps):
        gram = narrow(product(x, x, (1, 1)))
        polynomial = narrow(b * wide(gram) + c * product(gram, gram, (1, 0)))
        x = narrow(a * wide(x) + product(polynomial, x, (1, 0)))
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
    mapping: NameMapping | None = None,
) -> Optimizer:
    """`torch.optim.Muon`: `p = p * (1 - lr * weight_decay) - lr * gain * orthogonalise(m)`.

    It takes matrices only. A leaf named `kernel` is taken as `(inputs, outputs)`, and any other as
    torch's `(outputs, inputs)`.

    Args:
        lr: The learning rate, or a schedule of it.
        weight_decay: `p` first shrinks by `lr` times this. It may be a schedule.
        momentum: The rate of `m`, the moving average of `g`. It may be a schedule.
        nesterov: Orthogonalise a blend of `g` and `m`, which looks one step ahead.
        ns_coefficients: The polynomial of each Newton-Schulz step.
        eps: The least norm that `m` is divided by.
        ns_steps: How many Newton-Schulz steps to take.
        adjust_lr_fn: `gain` is `sqrt(max(1, outputs / inputs))`, or with `"match_rms_adamw"`, `0.2
            * sqrt(max(outputs, inputs))`.
        no_decay: Selects the leaves that do not decay.
        mapping: The model's mapping, as for `interop.export_weights`. With it, each of torch's
            tensors takes its own step, also where leaves are stacked, joined or split, or have an
            axis for the heads. Entries for other leaves are ignored.

    >>> from functrain import optim
    >>> matrices = (lambda name, leaf: leaf.ndim == 2, muon(0.02))
    >>> opt = optim.groups({"matrices": matrices}, default=optim.adamw(3e-4))
    """
    checks.one_of("adjust_lr_fn", adjust_lr_fn, (None, "original", "match_rms_adamw"))
    checks.number("ns_steps", ns_steps, below=100)
    if np.shape(ns_coefficients) != (3,):
        raise ValueError(f"ns_coefficients must be three numbers, got {ns_coefficients!r}")
    return from_rule(
        "muon",
        _update,
        {"momentum_buffer": Slot(shape=_matrix)},
        no_decay=no_decay,
        whole_tensor=True,
        mapping=mapping,
        lr=lr,
        weight_decay=weight_decay,
        momentum=check_momentum(momentum),
        nesterov=nesterov,
        ns_coefficients=tuple(checks.number("ns_coefficients", c) for c in ns_coefficients),
        eps=checks.number("eps", eps),
        ns_steps=checks.integer("ns_steps", max(ns_steps, 0)),
        adjust_lr_fn=adjust_lr_fn,
    )
