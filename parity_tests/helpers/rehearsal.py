"""Makes this process's CPU behave like a GPU or a TPU, as far as their documents tell.

The library takes that platform's branches, torch takes the branches that it takes on CUDA, and
float32 functions are as wrong as that platform's may be. This is no substitute for a real run.
Each cast to half precision that is cast straight back is dropped, as the GPU's compiler does.

Three figures are assumptions, from the instructions that the TPU's compiler emits. A division
refines the inexact reciprocal with one Newton step. A power is as inexact as `exp`. A function with
the highest accuracy is a polynomial, which is put 3 units off.

On a CPU, the fused kernels of jax 0.11.2 lose digits in bfloat16, so the bfloat16 transformer under
autocast fails there, unless `XLA_FLAGS=--xla_cpu_experimental_ynn_fusion_type=` turns them off.
"""

import importlib
import importlib.util
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

PLATFORMS = ("gpu", "tpu")
# The largest float32 errors in ULP, from https://docs.jax.dev/en/latest/accuracy.html, on an H100
# and on the worst TPU. The page lacks `pow`, which a TPU ends with the instruction of `exp`. For a
# GPU's `pow` and `div`, the figures are CUDA's own.
ULPS = {
    lax.cos_p: {"gpu": 2, "tpu": 3.5},
    lax.div_p: {"gpu": 2, "tpu": 198},
    lax.erf_inv_p: {"gpu": 65, "tpu": 427},
    lax.erf_p: {"gpu": 6.5, "tpu": 8.5},
    lax.erfc_p: {"gpu": 66.5, "tpu": 157},
    lax.exp2_p: {"gpu": 69, "tpu": 141.5},
    lax.exp_p: {"gpu": 2, "tpu": 116},
    lax.expm1_p: {"gpu": 1.5, "tpu": 1772},
    lax.log1p_p: {"gpu": 1, "tpu": 4034},
    lax.log_p: {"gpu": 1, "tpu": 4030.5},
    lax.logistic_p: {"gpu": 4, "tpu": 243},
    lax.pow_p: {"gpu": 4, "tpu": 116},
    lax.rsqrt_p: {"gpu": 2, "tpu": 2.5},
    lax.sin_p: {"gpu": 1.5, "tpu": 3.5},
    lax.sqrt_p: {"gpu": 1, "tpu": 3},
    lax.tanh_p: {"gpu": 5.5, "tpu": 1365.5},
}
# With `AccuracyMode.HIGHEST`, a TPU's compiler writes a polynomial. JAX measures 1.5 for `exp` and
# 2 for `expm1`, and gives no figure for the logarithms.
HIGHEST_ULPS = 3.5


def begin(platform):
    """Call it before anything is traced. It lasts until the process ends."""
    _take_branches_of({"gpu": "cuda", "tpu": "tpu"}[platform])
    for primitive, ulps in ULPS.items():
        _make_wrong(primitive, ulps[platform], platform)
    _allow_mixed_products()
    if platform == "gpu":
        _drop_round_trips()
    if platform == "gpu" and importlib.util.find_spec("torch"):
        # These choose their `foreach` forms for tensors on the devices that this function lists.
        for name in ("torch.optim.optimizer", "torch.optim.swa_utils"):
            module = importlib.import_module(name)
            assert hasattr(module, "_get_foreach_kernels_supported_devices")
            module._get_foreach_kernels_supported_devices = lambda: ["cpu"]


def _take_branches_of(platform):
    def platform_dependent(*arguments, default=None, **branches):
        return branches.get(platform, default)(*arguments)

    jax.lax.platform_dependent = platform_dependent


def _make_wrong(primitive, ulps, platform):
    right = _twin(primitive)

    def wrong(*operands, **params):
        result = right.bind(*operands, **params)
        if result.dtype != jnp.float32:
            return result
        if primitive is lax.div_p:
            dividend, divisor = operands
            inverse = right.bind(jnp.ones_like(divisor), divisor)
            return dividend * _inverse(divisor, inverse, ulps, platform)
        if params.get("accuracy") is lax.AccuracyMode.HIGHEST:
            return _off_by(min(ulps, HIGHEST_ULPS), result)
        return _off_by(ulps, result)

    mlir.register_lowering(primitive, mlir.lower_fun(wrong, multiple_results=False), "cpu")


def _allow_mixed_products():
    """The CPU lacks some products of bfloat16 into float32, which an accelerator's branch has."""
    right = _twin(lax.dot_general_p)

    def product(*operands, **params):
        if params["preferred_element_type"] == jnp.float32:
            operands = [operand.astype(jnp.float32) for operand in operands]
        return right.bind(*operands, **params)

    mlir.register_lowering(
        lax.dot_general_p, mlir.lower_fun(product, multiple_results=False), "cpu"
    )


def _drop_round_trips():
    """A GPU's compiler removes a cast to half precision whose result is cast back to float32."""
    usual = _lowering_rule(lax.convert_element_type_p)

    def convert(context, operand, **params):
        is_half = context.avals_in[0].dtype in (jnp.bfloat16, jnp.float16)
        made_by = getattr(operand.owner, "name", None)
        if is_half and params["new_dtype"] == jnp.float32 and made_by == "stablehlo.convert":
            (original,) = operand.owner.operands
            if str(original.type.element_type) == "f32":
                return [original]
        return usual(context, operand, **params)

    # A cached rule would not see where its operand comes from.
    mlir.register_lowering(lax.convert_element_type_p, convert, "cpu", cacheable=False)


def _lowering_rule(primitive):
    from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings

    return (_platform_specific_lowerings["cpu"].get(primitive) or _lowerings[primitive]).rule


def _twin(primitive):
    """A primitive that goes on compiling as `primitive` does now."""
    twin = Primitive(f"right_{primitive.name}")
    twin.def_effectful_abstract_eval(primitive.abstract_eval)
    mlir.register_lowering(twin, _lowering_rule(primitive))
    return twin


def _inverse(x, right, ulps, platform):
    """Both platforms divide by multiplying with an inverse, which is exact for a power of two."""
    if platform == "gpu":
        is_power_of_two = lax.bitcast_convert_type(x, jnp.uint32) << 9 == 0
        return jnp.where(is_power_of_two, right, _off_by(ulps - 1, right))
    # A TPU's compiler follows the estimate with one step of Newton's method. For a huge `x`, the
    # correction underflows, and the estimate's whole error is left.
    estimate = _off_by(ulps, right)
    refined = estimate + lax.optimization_barrier(estimate * (1 - x * estimate))
    return jnp.where(jnp.isfinite(refined), refined, right)


def _off_by(ulps, value):
    """`value`, moved by the whole error, up or down as its own bits decide."""
    bits = lax.bitcast_convert_type(value, jnp.int32)
    distance = max(1, math.floor(ulps - 0.5))  # `value` is rounded already
    is_up = (bits * 0x2545F491) >> 20 & 1 == 1
    moved = lax.bitcast_convert_type(bits + jnp.where(is_up, distance, -distance), jnp.float32)
    return jnp.where(jnp.isfinite(value) & jnp.isfinite(moved) & (value != 0), moved, value)
