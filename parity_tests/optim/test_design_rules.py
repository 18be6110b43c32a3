"""One table of optimizers, put through every rule of the design."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

pytest.importorskip("hypothesis")

from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from functrain import optim, tree
from parity_tests.helpers.harness import gradient_stream, random_weights
from parity_tests.helpers.optimizers import ENOUGH_FOR_THE_DRIVER, OPTIMIZERS, RULES, WRAPPERS
from parity_tests.helpers.rule_cases import SOME_OPTIMIZERS

SHAPES = {"w": (8, 4), "b": (8, 2)}
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)


def weights(dtype=np.float32):
    return jax.tree.map(jnp.array, random_weights(SHAPES, dtype))


def stream(dtype=np.float32, steps=4):
    return jax.tree.map(jnp.array, gradient_stream(SHAPES, dtype, steps))


@functools.cache
def compiled(name):
    opt = OPTIMIZERS[name]()
    return opt, jax.jit(opt.step)


def run(step, state, params, grads):
    for one in grads:
        params, state = step(one, state, params)
    return params, state


@functools.cache
def plain_run(name):
    opt, step = compiled(name)
    params, state = run(step, opt.init(weights()), weights(), stream())
    assert not np.allclose(params["b"], weights()["b"])
    return params, state


def assert_close(a, b, atol=1e-6):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(np.float64(x), np.float64(y), rtol=10 * atol, atol=atol)


def types(t):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), t)


@pytest.mark.slow_unless("name", SOME_OPTIMIZERS)
@every_optimizer
def test_scan_and_vmap_over_a_traced_rate(name):
    def train(lr):
        opt = OPTIMIZERS[name](lr)
        stacked = jax.tree.map(lambda *steps: jnp.stack(steps), *stream())
        start = weights(), opt.init(weights())
        return jax.lax.scan(lambda c, g: (opt.step(g, c[1], c[0]), None), start, stacked)[0][0]

    swept = jax.jit(jax.vmap(train))(jnp.array([0.01, 0.03]))
    assert_close(jax.tree.map(lambda x: x[1], swept), jax.jit(lambda: train(0.03))())
    assert not np.allclose(swept["w"][0], swept["w"][1])


@every_optimizer
def test_donation_and_one_trace(name):
    opt, traces = OPTIMIZERS[name](), []

    @functools.partial(jax.jit, donate_argnums=(1, 2))
    def step(*arguments):
        traces.append(1)
        return opt.step(*arguments)

    params = weights()
    assert_close(run(step, opt.init(params), params, stream()), plain_run(name), atol=0)
    assert len(traces) == 1


@pytest.mark.quick_for_every_rule
@every_optimizer
@pytest.mark.parametrize("leaf_dtype", [jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64])
@pytest.mark.parametrize("x64", [False, True])
def test_dtypes_never_change_and_state_is_wide(name, leaf_dtype, x64):
    with (
        jax.enable_x64(x64),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
    ):
        opt, leaf_dtype = OPTIMIZERS[name](), jax.dtypes.canonicalize_dtype(leaf_dtype)
        params = {key: jax.ShapeDtypeStruct(shape, leaf_dtype) for key, shape in SHAPES.items()}
        state = jax.eval_shape(opt.init, params)
        with jax.numpy_dtype_promotion("standard" if "optax" in name else "strict"):
            assert types(jax.eval_shape(opt.step, params, state, params)) == types((params, state))
    floats = {x.dtype.name for x in jax.tree.leaves(state) if jnp.issubdtype(x.dtype, jnp.floating)}
    assert floats == {"float64" if leaf_dtype == jnp.float64 else "float32"}


@pytest.mark.slow_unless("name", SOME_OPTIMIZERS)
@pytest.mark.parametrize("name", ENOUGH_FOR_THE_DRIVER)
@pytest.mark.parametrize("leaf_dtype", [jnp.bfloat16, jnp.float32])
def test_update_makes_the_same_step(name, leaf_dtype):
    opt, step = compiled(name)

    @jax.jit
    def through_update(grads, state, params):
        updates, state = opt.update(grads, state, params)
        assert {u.dtype for u in updates.values()} == {jnp.dtype("float32")}
        return optax.apply_updates(params, updates), state

    start = opt.init(weights(leaf_dtype)), weights(leaf_dtype), stream(leaf_dtype)
    assert_close(run(through_update, *start), run(step, *start))


@pytest.mark.slow_unless("name", SOME_OPTIMIZERS)
@every_optimizer
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_follows_its_parameter_and_is_compiled_once(name, axis_type):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    split, opt = NamedSharding(mesh, P("x")), OPTIMIZERS[name]()
    params, grads = jax.device_put((weights(), stream()), split)
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        step = jax.jit(lambda *arguments: opt.step(*arguments))
        states = [opt.init(params)] + ([] if "optax" in name else [jax.jit(opt.init)(params)])
        result = run(step, states[0], params, grads)
    assert_close(result, plain_run(name))
    for leaf in jax.tree.leaves((result, states)):
        if leaf.shape in SHAPES.values():
            assert leaf.sharding.is_equivalent_to(split, 2)
    for before, after in zip(jax.tree.leaves(states[0]), jax.tree.leaves(result[1]), strict=True):
        assert before.sharding.is_equivalent_to(after.sharding, before.ndim)


@pytest.mark.parametrize("name", [name for name in ENOUGH_FOR_THE_DRIVER if name not in WRAPPERS])
@given(pattern=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_inactive_is_the_same_as_none_whatever_the_gradient_holds(name, pattern):
    opt, step = compiled(name)
    by_none = by_flag = weights(), opt.init(weights())
    for grads, flags in zip(stream(steps=len(pattern)), pattern, strict=True):
        active = dict(zip(SHAPES, flags, strict=True))
        absent = {key: grad if active[key] else None for key, grad in grads.items()}
        spoilt = {key: grad if active[key] else grad * jnp.nan for key, grad in grads.items()}
        by_none = step(absent, by_none[1], by_none[0])
        by_flag = step(spoilt, by_flag[1], by_flag[0], active=active)
    assert_close(by_flag, by_none)


@pytest.mark.parametrize("name", RULES)
@given(pattern=st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=6))
def test_two_clocks_and_untouched_leaves(name, pattern):
    opt, step = compiled(name)
    params, state = weights(), opt.init(weights())
    for grads, (b, w) in zip(stream(steps=len(pattern)), pattern, strict=True):
        before = tree.named_leaves((params, state))
        params, state = step(grads, state, params, active={"b": b, "w": w})
        for key, value in tree.named_leaves((params, state)).items():
            if (key.endswith(".b") and not b) or (key.endswith(".w") and not w):
                np.testing.assert_array_equal(value, before[key])
    assert state.count == len(pattern)
    own_steps = np.sum(pattern, axis=0).tolist()
    assert state.step.tolist() == ([len(pattern)] * 2 if name == "lamb" else own_steps)


@given(
    every=st.integers(2, 3),
    grads=st.lists(st.sampled_from([1.0, -2.0, np.nan, np.inf]), min_size=1, max_size=12),
)
def test_skipping_inside_or_around_a_window_drops_the_same_windows(every, grads):
    windows = [grads[start : start + every] for start in range(0, len(grads), every)]
    kept = [n * np.mean(w) for n, w in enumerate(windows, 1) if np.isfinite(w).all()]
    for opt, step, flush in window_optimizers(every):
        param, state = run(step, opt.init(jnp.zeros(())), jnp.zeros(()), grads)
        assert flush(state, param)[0] == pytest.approx(-sum(kept), abs=1e-5)


@functools.cache
def window_optimizers(every):
    sgd = optim.sgd(lambda step: step + 1.0)
    inside = optim.accumulate(optim.skip_nonfinite(sgd), every)
    around = optim.skip_nonfinite(optim.accumulate(sgd, every))
    return [(opt, jax.jit(opt.step), jax.jit(opt.flush)) for opt in (inside, around)]


@given(order=st.permutations(["a", "b", "c"]))
def test_leaves_are_matched_by_name_across_containers(order):
    params, opt = {"a": 0.0, "b": 0.0, "c": 0.0}, optim.sgd(1.0)
    grads = collections.OrderedDict((key, float(ord(key))) for key in order)
    assert opt.step(grads, opt.init(params), params)[0] == {"a": -97, "b": -98, "c": -99}


def test_leaves_that_are_not_floating_pass_through():
    params = {"w": jnp.ones(2), "ids": jnp.arange(2), "mask": jnp.ones(2, bool)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    opt = optim.sgd(0.5)
    updated = optax.apply_updates(params, opt.update(grads, opt.init(params), params)[0])
    for moved in (updated, opt.step(grads, opt.init(params), params)[0]):
        assert_close(moved, {**params, "w": jnp.full(2, 0.5)}, atol=0)
        assert types(moved) == types(params)


def test_optax_can_inject_the_rate():
    opt, param = optax.inject_hyperparams(optim.sgd)(lr=0.5), jnp.ones(())
    state = opt.init(param)
    state.hyperparams["lr"] = jnp.asarray(0.25)
    assert jax.jit(opt.update)(param, state, param)[0] == -0.25
