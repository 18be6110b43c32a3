"""Everything lowers for GPUs and TPUs, without float64, host callbacks or inexact functions."""

import re
import warnings

import jax
import jax.numpy as jnp
import pytest

from functrain import schedules
from parity_tests.helpers.compiled_programs import PROGRAMS, SCHEDULES

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


def check_lowering(function, *arguments):
    # Leaves only, since export refuses containers that it cannot serialize.
    leaves, structure = jax.tree.flatten(arguments)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*structure.unflatten(leaves))))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jaxpr = str(flat.trace(*leaves).jaxpr)
    # JAX narrows an explicit float64 with only a warning, so the program would not show it.
    assert not [w for w in caught if "float64" in str(w.message)], "float64 was asked for"
    assert not re.search(r"(callback|debug_print)\[", jaxpr), "host callback"
    module = jax.export.export(flat, platforms=("cuda", "tpu"))(*leaves).mlir_module()
    assert not re.search(r"[<x]f64>", module), "float64 in the program"
    for line in module.splitlines():
        if re.search(r"stablehlo\.(exponential|log|tanh)", line):
            assert "HIGHEST" in line, f"inexact on a TPU, so use _core.elementary: {line}"


@pytest.mark.quick_for_every_rule
@pytest.mark.parametrize("name", PROGRAMS)
def test_lowers(name):
    check_lowering(*PROGRAMS[name]())


def test_no_schedule_is_left_out():
    assert set(SCHEDULES) == set(schedules.__all__) - {"Plateau"}


def widened(x):
    return jnp.sin(x.astype(jnp.float64)).astype(x.dtype)


@pytest.mark.parametrize(
    ("function", "x64", "message"),
    [
        (widened, False, "float64 was asked for"),
        (widened, True, "float64 in the program"),
        (jnp.expm1, False, "inexact on a TPU"),
        (jax.nn.sigmoid, False, "inexact on a TPU"),
        (lambda x: jax.pure_callback(abs, SCALAR, x), False, "host callback"),
        (jax.jit(lambda x: jax.debug.print("{}", x)), False, "host callback"),
    ],
)
def test_a_planted_fault_is_caught(function, x64, message):
    with jax.enable_x64(x64), pytest.raises(AssertionError, match=message):
        check_lowering(function, SCALAR)
