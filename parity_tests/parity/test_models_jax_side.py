"""The half of `compare_models` that needs no torch: following and finding JAX's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from functrain.parity._models.jax_program import Node, node_gradients
from functrain.parity._models.jax_recording import record_program, trace_model
from functrain.parity._models.matching import Sketches
from functrain.parity._models.reference import Reference
from parity_tests.helpers.generated import effort

X = np.linspace(-1, 1, 6, dtype="float32").reshape(2, 3)


@jax.custom_vjp
def reversed_gradient(x):
    return jnp.sin(x)


reversed_gradient.defvjp(lambda x: (jnp.sin(x), None), lambda _, g: (-g,))


def step(carry, row):
    carry = jax.lax.cond(row[0] < 0, jax.checkpoint(jnp.cos), jax.nn.relu, carry + row)
    return carry, reversed_gradient(carry) * jax.lax.stop_gradient(row)


def model(x):
    last, rows = jax.lax.scan(step, x[0], x, reverse=True)
    return jax.jit(jnp.add)(rows, last)


def recorded(function, float64=False):
    seen = {}
    program = record_program(trace_model(function, ((X,), {})), float64, seen.__setitem__)
    return program, seen


def test_the_steps_give_the_result_and_the_gradient_of_the_function():
    program, seen = recorded(model)
    ((_, output),), (given_input,) = program.outputs, program.inputs
    expected, pullback = jax.vjp(model, X)
    np.testing.assert_allclose(seen[output], expected, rtol=1e-6)
    np.testing.assert_array_equal(program.array(output), seen[output])
    gradients = dict(node_gradients(program, {output: X}, {}))
    np.testing.assert_allclose(gradients[given_input], pullback(X)[0], rtol=1e-5)


def test_each_iteration_has_its_values_and_their_lines():
    program, _ = recorded(model)
    assert not program.closed
    lines = [own.line.code for own in program.steps if own.name in ("cos", "sin")]
    assert [line.split("(")[0] for line in lines] == [
        "return jnp.sin",
        "carry = jax.lax.cond",
        "return jnp.sin",
    ]


def test_a_while_loop_is_followed():
    program, seen = recorded(
        lambda x: jax.lax.while_loop(lambda y: y[0, 0] > -4, lambda y: 2 * y, x)
    )
    assert [own.name for own in program.steps].count("mul") == 2
    np.testing.assert_array_equal(seen[program.outputs[0][1]], 4 * X)


def test_float64_widens_every_step():
    program, seen = recorded(lambda x: jnp.sin(x.astype(jnp.bfloat16)), float64=True)
    np.testing.assert_allclose(seen[program.outputs[0][1]], np.sin(X.astype(float)), rtol=1e-14)


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo("float32").min, -np.inf])
def test_masked_scores_are_equal_whatever_their_fill(fill):
    reference = Reference(np.where(X < 0, fill, X).astype("float32"))
    assert reference.error(np.where(X < 0, -1e30, X)) == 0
    assert reference.error(np.where(X < 0, -1e30, 1.5 * X)) == pytest.approx(0.5)
    assert reference.error(X) == np.inf


@effort(40, 2000)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.randoms(), st.booleans())
def test_an_array_is_found_after_any_transposition_and_merge(shape, random, torch_merges):
    numbers = np.random.default_rng(0)
    fine = numbers.standard_normal(shape)
    moved = fine.transpose(random.sample(range(fine.ndim), fine.ndim))
    merged = moved.reshape(*moved.shape[: random.randrange(fine.ndim)], -1)
    theirs, ours = (merged, fine) if torch_merges else (fine, merged)
    sketches = Sketches()
    for index, array in enumerate([numbers.standard_normal(ours.shape), ours]):
        sketches.add(Node(index, ours.shape, ours.dtype), array)
    node, layout, _ = sketches.equal(Reference(theirs), 1e-9)[0]
    assert node.index == 1
    np.testing.assert_array_equal(layout.to_torch(ours, theirs.shape), theirs)
    np.testing.assert_array_equal(layout.to_jax(theirs, ours.shape), ours)
