"""Autocast inside and outside JAX's transformations, and on the frameworks' models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

from functrain import make_trainer, optim
from functrain.precision import autocast
from parity_tests.optim.test_edges import compilations
from parity_tests.precision.test_autocast import B, W, X, product_dtypes

W = W / 3


def layer(x, w):
    return jnp.tanh(x @ w + B)


@jax.custom_jvp
def doubled_slope(x, w):
    return x @ w


@doubled_slope.defjvp
def _(primals, tangents):
    (x, w), (dx, dw) = primals, tangents
    return doubled_slope(x, w), 2 * (dx @ w + x @ dw)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def reversed_gradient(factor, x, w, ids):
    return x @ w, jnp.exp(x), ids + 1


def _forward(factor, x, w, ids):
    return reversed_gradient(factor, x, w, ids), (x, w)


def _backward(factor, saved, cotangents):
    (x, w), cotangent = saved, cotangents[0]
    return factor * cotangent @ w.T, factor * x.T @ cotangent, None


reversed_gradient.defvjp(_forward, _backward)


@jax.custom_vjp
def halved_gradient(x):
    return x, x


halved_gradient.defvjp(lambda x: ((x, x), None), lambda _, both: ((both[0] + both[1]) / 2,))


def scanned(x, w):
    def body(carry, row):
        half, total = carry
        half = layer(half, row)
        return (half, total + half), half

    (half, total), rows = lax.scan(body, (x @ w, x), jnp.stack([w, w.T]))
    widened, _ = lax.scan(lambda h, _: (h + x, None), x @ w, length=2)
    return half + total + rows.sum(0) + widened


def branching(x, w):
    both_half = lax.cond(x.sum() > 0, layer, jnp.matmul, x, w)
    return both_half + lax.switch(jnp.argmax(x) % 2, [lambda h: h @ w, jnp.exp], both_half)


def looping(x, w):
    def body(carry):
        return carry[0] + 1, layer(carry[1], lax.stop_gradient(w))

    start = 0, lax.stop_gradient(x @ w)
    return x @ w * lax.while_loop(lambda c: (c[0] < 2) & (c[1].max() < 99), body, start)[1]


SAVE_PRODUCTS = jax.checkpoint_policies.dots_saveable
MODELS = {
    "jit": lambda x, w: jax.jit(layer)(jax.jit(layer)(x, w), w),
    "vmap": lambda x, w: jax.vmap(layer, (0, None))(x, w),
    "scan": scanned,
    "cond": branching,
    "while": looping,
    "remat": lambda x, w: jax.checkpoint(jax.checkpoint(layer), policy=SAVE_PRODUCTS)(x @ w, w),
    "custom_jvp": lambda x, w: doubled_slope(doubled_slope(x, w), W),
    "custom_vjp": lambda x, w: reversed_gradient(-3.0, layer(x, w), w, jnp.arange(2))[0],
    "custom_vjp in scan": lambda x, w: lax.scan(
        lambda h, _: (reversed_gradient(-1.0, h, w, 0)[0], None), x, length=2
    )[0],
    "grad": lambda x, w: jax.grad(lambda x: jax.nn.softplus(layer(x, w)).sum())(x),
}


def loss_of(model):
    return lambda w, x: (model(x, w) * X).sum()


def assert_near(found, expected):
    for ours, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert ours.dtype == exact.dtype
        assert 0 < np.abs(ours - exact).max() <= 0.01 * max(np.abs(exact).max(), 1)


@pytest.mark.parametrize("name", MODELS)
def test_it_reaches_inside(name):
    loss = loss_of(MODELS[name])
    ours = jax.value_and_grad(autocast(loss, jnp.float16), (0, 1))
    assert product_dtypes(ours, W, X) == {"float16"}
    assert_near(jax.jit(ours)(W, X), jax.jit(jax.value_and_grad(loss, (0, 1)))(W, X))


@pytest.mark.parametrize("name", ["custom_jvp", "custom_vjp", "scan"])
def test_vmap_and_second_derivatives_from_outside(name):
    def transformed(loss):
        penalty = jax.grad(lambda w, x: jnp.square(jax.grad(loss, 1)(w, x)).mean())
        return jax.jit(jax.vmap(penalty, (None, 0)))(W, np.stack([X, -X / 2]))

    loss = loss_of(MODELS[name])
    assert_near(transformed(autocast(loss, jnp.float16)), transformed(loss))


def test_remat_still_saves_nothing_but_its_inputs():
    block = autocast(jax.checkpoint(lambda w: layer(layer(X, w), w).sum()), jnp.bfloat16)
    saved = jax.tree.leaves(jax.eval_shape(lambda w: jax.vjp(block, w)[1], W))
    assert {leaf.dtype.name for leaf in saved} == {"float32"}


@pytest.mark.parametrize(
    "policy", [SAVE_PRODUCTS, jax.checkpoint_policies.save_only_these_names("product")]
)
def test_a_product_that_a_policy_keeps_is_half(policy):
    block = jax.checkpoint(lambda w: jnp.tanh(checkpoint_name(X @ w, "product")), policy=policy)
    saved = jax.tree.leaves(jax.eval_shape(lambda w: jax.vjp(autocast(block, "float16"), w)[1], W))
    assert "float16" in {leaf.dtype.name for leaf in saved if leaf.shape == X.shape}


def test_a_jitted_block_is_rewritten_once():
    block = jax.jit(layer)
    jaxpr = jax.make_jaxpr(autocast(lambda x, w: [block(x, w) for _ in range(3)], "float16"))(X, W)
    assert len({id(e.params["jaxpr"]) for e in jaxpr.eqns}) == 1


def test_callbacks_and_references_see_float32_in_order():
    seen = []

    def model(x):
        total = jax.new_ref(jnp.zeros((4, 8)))
        total[...] += x @ W
        jax.debug.callback(lambda h: seen.append(h.dtype), x @ W, ordered=True)
        return total[...]

    assert_near(jax.jit(autocast(model, jnp.float16))(X), X @ W)
    jax.effects_barrier()
    assert seen == [np.float32]


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("place", ["inside", "outside", "nowhere"])
def test_sharded_arrays_and_shard_map(place, axis_type):
    def local(w, x):
        hidden = halved_gradient(jax.nn.gelu(x @ w + B))[0] * 0.3
        hidden, _ = lax.scan(lambda h, _: (jax.nn.relu(h @ w), None), hidden, length=2)
        return jnp.square(hidden).sum()

    def mapped(loss):
        def total(w, x):
            return lax.psum(loss(w, x), "rows")

        return jax.shard_map(total, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P())

    loss = {
        "inside": autocast(mapped(local), jnp.float16),
        "outside": mapped(autocast(local, jnp.float16)),
        "nowhere": autocast(local, jnp.float16),
    }[place]
    expected = jax.jit(jax.value_and_grad(local))(W, X)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))):
        arguments = jax.device_put(W, jax.P()), jax.device_put(X, jax.P("rows"))
        assert product_dtypes(jax.grad(loss), *arguments) == {"float16"}
        found = jax.jit(jax.value_and_grad(loss))(*arguments)
    assert_near(jax.device_get(found), jax.device_get(expected))


def test_a_loop_without_jit_stops_compiling():
    def loss(w, x):
        return jnp.square(jax.nn.gelu(jax.jit(layer)(jax.nn.relu(x @ w), w))).mean()

    trainer = make_trainer(loss, optim.sgd(0.1), jnp.bfloat16, autocast=True, accumulate=2)

    def run(state):
        for _ in range(3):
            state, _ = trainer.step(state, X)
        return trainer.flush(state)

    state = run(run(trainer.init(W)))
    with compilations() as events:
        run(state)
    assert not events


def test_an_nnx_module_keeps_what_the_call_changed():
    nnx = pytest.importorskip("flax.nnx")

    def trained_once(transform):
        rngs = nnx.Rngs(0)
        layers = [nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs)]
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
        loss = transform(lambda model, x: (model(x) * X).sum())
        value, _ = nnx.jit(nnx.value_and_grad(loss))(model, X)
        return value, nnx.state(model, nnx.BatchStat), nnx.state(model, nnx.RngCount)

    *found, counts = trained_once(lambda loss: autocast(loss, jnp.float16))
    *expected, expected_counts = trained_once(lambda loss: loss)
    assert_near(found, expected)
    assert jax.tree.leaves(counts) == jax.tree.leaves(expected_counts) == [1]


def test_linen_and_equinox_blocks_have_half_products():
    linen, eqx = pytest.importorskip("flax.linen"), pytest.importorskip("equinox")
    key, images = jax.random.key(0), np.ones((2, 8, 8, 8), np.float32)
    for module in (linen.Dense(3), linen.Conv(3, (3, 3)), linen.MultiHeadDotProductAttention(2)):
        variables = jax.eval_shape(module.init, key, images)
        assert product_dtypes(autocast(module.apply, "float16"), variables, images) == {"float16"}

    def equinox_outputs(key):
        mlp, conv = eqx.nn.MLP(8, 8, 8, 1, key=key), eqx.nn.Conv2d(8, 3, 3, key=key)
        call = autocast(lambda module, x: module(x), jnp.float16)
        return call(mlp, B), call(jax.vmap(mlp), X), jax.vmap(call, (None, 0))(conv, images)

    assert product_dtypes(equinox_outputs, key) == {"float16"}
