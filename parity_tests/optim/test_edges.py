"""Optimizers inside optax's, without `jit`, and on trees with nothing in them."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functrain import gradients, make_trainer, optim, precision
from parity_tests.helpers.optimizers import ENOUGH_FOR_THE_DRIVER, OPTIMIZERS, WRAPPERS
from parity_tests.helpers.rule_cases import SOME_OPTIMIZERS

PARAMS = {"w": np.ones((2, 2), np.float32), "b": np.ones((2, 2), np.float32)}
INSIDE_OPTAX = {
    "chain": lambda opt: optax.chain(optax.zero_nans(), opt),
    "masked": lambda opt: optax.masked(opt, {"w": False, "b": True}),
    "partition": lambda opt: optax.partition({1: opt, 2: optax.sgd(0.1)}, {"w": 2, "b": 1}),
    "twice": lambda opt: optax.chain(optim.clipped(optax.chain(opt), 100.0)),
}


@pytest.mark.parametrize("inside", INSIDE_OPTAX.values(), ids=INSIDE_OPTAX)
def test_a_thawed_leaf_starts_afresh_inside_optax(inside):
    opt = optim.freeze(inside(optim.adam(0.1)), "b", until=1000)

    def step(carry, _):
        params, state = opt.step(PARAMS, carry[1], carry[0])
        return (params, state), params["b"][0, 0]

    _, path = jax.lax.scan(step, (PARAMS, opt.init(PARAMS)), length=1001)
    np.testing.assert_allclose(path[-2:], [1, 0.9], rtol=1e-6)


@pytest.mark.parametrize("missing", [{"grads": None}, {"active": False}], ids=["None", "inactive"])
def test_a_missing_gradient_is_missing_inside_optax(missing):
    opt = optim.clipped(INSIDE_OPTAX["chain"](optim.adam(0.1)), 100.0)
    grads = {**PARAMS, "b": missing.get("grads", PARAMS["b"])}
    active = {"w": True, "b": missing.get("active", True)}
    params, state = opt.step(grads, opt.init(PARAMS), PARAMS, active=active)
    np.testing.assert_allclose(opt.step(PARAMS, state, params)[0]["b"], 0.9, rtol=1e-6)


def needs_gain():
    def update(updates, state, params=None, *, gain):
        return jax.tree.map(lambda update: -gain * update, updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_keywords_reach_the_innermost_transformation(wrapper):
    opt = WRAPPERS[wrapper](optim.accumulate(needs_gain(), 3))
    trainer = make_trainer(lambda params, _: params["w"].sum() / 4, opt)
    state, _ = trainer.step(trainer.init(PARAMS), None, gain=100.0)
    state = trainer.flush(state, gain=2.0)
    np.testing.assert_allclose(state.params["w"], 0.5, rtol=1e-5)


def test_rows_that_accumulate_cannot_gather_are_refused():
    opt = optim.accumulate(optax.chain(optim.sparse_adam()), 2)
    with pytest.raises(ValueError, match="cannot gather rows"):
        opt.step(PARAMS, opt.init(PARAMS), PARAMS, rows={"w": jnp.array([0])})


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, seconds, **_):
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_compilations_are_counted():
    with compilations() as events:
        jax.jit(lambda x: x + 1)(1.0)
    assert events


@pytest.mark.slow_unless("name", SOME_OPTIMIZERS)
@pytest.mark.parametrize("name", ENOUGH_FOR_THE_DRIVER)
def test_a_loop_without_jit_stops_compiling(name):
    trainer = make_trainer(
        lambda params, x, key: (x @ params["w"] @ params["b"]).sum() * jax.random.uniform(key),
        OPTIMIZERS[name](),
        loss_scale=precision.LogScale(3.0) if name == "sgd" else precision.DynamicScale(8.0),
        max_grad_norm=gradients.PercentileClip(window=2),
        microbatches=2,
        ema_decay=0.9,
        has_key=True,
        microbatch_weight=jnp.sum,
    )

    def run(state):
        for _ in range(3):
            state, _ = trainer.step(state, jnp.ones((4, 2)))
        return trainer.flush(state)

    state = run(run(trainer.init(PARAMS, key=jax.random.key(0))))
    with compilations() as events:
        run(state)
    assert not events


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_a_leaf_of_size_0(name, shape):
    opt, params = OPTIMIZERS[name](), {"w": jnp.ones(shape), "b": jnp.ones(shape)}
    after, state = jax.jit(opt.step)(params, opt.init(params), params)
    assert after["w"].shape == shape
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("empty", [{}, None, [], {"a": {}}, {"ids": np.arange(2)}], ids=repr)
@pytest.mark.parametrize("rule", [optim.adamw, optim.muon, optim.sparse_adam, optax.adam])
def test_a_tree_with_nothing_to_train(rule, empty):
    opt = optim.groups({"none": (lambda name, leaf: False, rule(0.1))}, default=rule(0.1))
    opt = optim.master_weights(optim.accumulate(optim.clipped(opt, 1.0), 2))
    opt = optim.skip_nonfinite(optim.freeze(opt, "*", until=1))
    trainer = make_trainer(
        lambda params, x: x.sum(), opt, jnp.bfloat16, 8.0, 1.0, microbatches=2, ema_decay=0.9
    )
    state, metrics = jax.jit(trainer.step)(trainer.init(empty), jnp.ones(2))
    assert float(metrics["grad_norm"]) == 0
    assert jax.tree.structure(trainer.flush(state).params) == jax.tree.structure(empty)
    opt.update(empty, opt.init(empty), {} if empty is None else empty)


def test_adafactor_with_an_eps_whose_square_is_subnormal():
    opt, params = optim.adafactor(eps=(1e-20, 1e-3)), jnp.ones(2)
    assert opt.step(jnp.zeros(2), opt.init(params), params)[0].tolist() == [1, 1]
