"""`accumulate=k`: k calls, and one update from their mean gradient."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functrain import checkpoint, gradients, make_trainer, optim, precision, schedules, tree
from functrain.train import TrainerState

ZERO = {"w": jnp.zeros(())}


def linear(params, batch):
    """Its gradient is the mean of the batch."""
    return (params["w"] * batch).mean()


def run(trainer, batches, state=None):
    state = trainer.init(ZERO) if state is None else state
    step, history = jax.jit(trainer.step, donate_argnums=0), []
    for batch in batches:
        state, metrics = step(state, jax.tree.map(jnp.float32, batch))
        history.append(metrics)
    assert step._cache_size() == 1
    return state, jax.tree.map(lambda *values: np.array(values), *history)


def assert_same(found, expected, rtol=0):
    found, expected = tree.named_leaves(found), tree.named_leaves(expected)
    assert found.keys() == expected.keys()
    for name, leaf in expected.items():
        np.testing.assert_allclose(found[name], leaf, rtol=rtol, err_msg=name)


def test_the_mean_is_clipped_once_and_the_average_moves_once():
    options = {"max_grad_norm": 1.0, "ema_decay": 0.5}
    state, metrics = run(make_trainer(linear, optim.sgd(1.0), accumulate=2, **options), [5, -4])
    assert (state.params["w"], state.ema["w"]) == (-0.5, -0.25)
    assert metrics["updated"].tolist() == [False, True]
    assert metrics["grad_norm"].tolist() == [5, 0.5]

    state, _ = run(make_trainer(linear, optim.accumulate(optim.sgd(1.0), 2), **options), [5, -4])
    assert (state.params["w"], state.ema["w"]) == pytest.approx((0, 0), abs=1e-6)


@pytest.mark.parametrize("optimizer", [optim.adamw, optax.adamw])
def test_a_window_is_one_step_on_all_its_batches(optimizer):
    def trainer(**options):
        return make_trainer(
            linear,
            optimizer(schedules.linear_warmup(0.5, 4)),
            loss_scale=precision.DynamicScale(8.0, growth_interval=2),
            max_grad_norm=gradients.PercentileClip(2.0, window=2),
            ema_decay=(0.5, schedules.linear_warmup(0.9, 8)),
            **options,
        )

    batches = np.random.default_rng(0).normal(1, 3, (5, 3, 2))
    batches[2, 0, 1] = np.nan
    whole, expected = run(trainer(), batches)
    state, metrics = run(trainer(accumulate=3, microbatches=2), batches.reshape(15, 2))
    assert_same(state._replace(window=None), whole, rtol=1e-5)
    assert (state.step, state.skipped_steps, state.pending_calls) == (5, 1, 0)
    assert np.flatnonzero(metrics["skipped"]).tolist() == [8]
    for name in expected.keys() - {"loss"}:
        np.testing.assert_allclose(metrics[name][2::3], expected[name], rtol=1e-5, err_msg=name)


def test_an_open_window_moves_nothing_else():
    trainer = make_trainer(linear, optim.adamw(0.1), None, 8.0, ema_decay=0.5, accumulate=3)
    state, metrics = run(trainer, [1, 2])
    assert state.pending_calls == 2
    assert not metrics["updated"].any()
    assert_same(state._replace(window=None), trainer.init(ZERO)._replace(window=None))


def test_a_window_of_one_call_is_the_plain_trainer():
    state, metrics = run(make_trainer(linear, optim.sgd(1.0), accumulate=1), [1, 2])
    assert (state.params["w"], state.window, state.pending_calls) == (-3, None, 0)
    assert metrics["updated"].all()


def test_the_loss_is_divided_before_the_backward_pass():
    """So a scale that one call alone would overflow at is fine, as in a PyTorch script."""
    trainer = make_trainer(linear, optim.sgd(1.0), jnp.float16, 2.0**16, accumulate=2)
    state, metrics = run(trainer, [1, 1])
    assert not metrics["skipped"].any()
    assert state.params["w"] == -1


@pytest.mark.parametrize("microbatches", [1, 2])
def test_calls_are_weighed_by_their_tokens(microbatches):
    def token_loss(params, batch):
        return (params["w"] * batch["x"] * batch["mask"]).sum() / batch["mask"].sum()

    trainer = make_trainer(
        token_loss,
        optim.sgd(1.0, weight_decay=1.0),
        microbatches=microbatches,
        microbatch_weight=lambda batch: batch["mask"].sum(),
        accumulate=3,
    )
    one = {"x": np.ones(4), "mask": np.array([1, 0, 0, 0])}
    three = {"x": np.full(4, 3), "mask": np.array([0, 1, 1, 1])}
    empty = {"x": np.ones(4), "mask": np.zeros(4)}
    state, metrics = run(trainer, [one, empty, three, empty, empty, empty])
    assert state.params["w"] == pytest.approx(-2.5)
    assert not metrics["skipped"].any()


@pytest.mark.parametrize("jit", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_flush_makes_a_whole_update_from_a_short_window(jit):
    scale = precision.DynamicScale(8.0, growth_interval=1)
    trainer = make_trainer(linear, optim.sgd(1.0), None, scale, ema_decay=0.5, accumulate=4)
    flush = jit(trainer.flush)
    state = flush(run(trainer, [1, 2, 6])[0])
    assert (state.params["w"], state.ema["w"], state.loss_scale.value) == (-3, -1.5, 16)
    assert (state.step, state.pending_calls) == (1, 0)
    assert_same(flush(state), state)


def test_each_call_has_its_own_key_and_moves_the_buffers():
    def loss(params, batch, key, buffers):
        return linear(params, batch), {"sum": buffers["sum"] + batch}, jax.random.uniform(key)

    options = {"has_key": True, "has_buffers": True, "has_aux": True, "ema_decay": 0.5}
    trainer = make_trainer(loss, optim.sgd(1.0), accumulate=3, **options)
    start = trainer.init(ZERO, key=jax.random.key(0), buffers={"sum": jnp.zeros(())})
    state, metrics = run(trainer, [1, 1, 2, 1, np.nan, 1, 1], start)
    assert len(set(metrics["aux"].tolist())) == 7
    assert (state.buffers["sum"], state.ema_buffers["sum"]) == (7, 4)


def test_a_leaf_counts_only_if_some_call_gave_it_a_gradient():
    trainer = make_trainer(None, optim.sgd(1.0, weight_decay=0.5), accumulate=2)
    state = trainer.init({"once": jnp.ones(()), "never": jnp.ones(()), "off": jnp.ones(())})
    for once in (4.0, None):
        grads = {"once": once, "never": None, "off": jnp.nan}
        active = {"once": True, "never": True, "off": jnp.array(False)}
        state, _ = trainer.apply_gradients(state, grads, active=active)
    assert state.params == {"once": -1.5, "never": 1, "off": 1}


def test_the_rows_of_every_call_are_updated():
    params, zeros = {"table": jnp.ones((3, 1))}, {"table": jnp.zeros((3, 1))}
    trainer = make_trainer(None, optim.sparse_adam(0.1), accumulate=2)
    state = trainer.init(params)
    for grads, row in [(params, 0), (params, 1), (zeros, 0), (zeros, 0)]:
        state, _ = trainer.apply_gradients(state, grads, rows={"table": jnp.array([row])})
    first, second, third = state.params["table"].ravel().tolist()
    assert first < 0.85
    assert (second, third) == pytest.approx((0.9, 1))

    trainer = make_trainer(None, optax.chain(optim.sparse_adam(0.1)), accumulate=2)
    with pytest.raises(ValueError, match="cannot gather rows"):
        trainer.apply_gradients(trainer.init(params), params, rows={"table": jnp.array([0])})


def test_a_checkpoint_keeps_an_open_window(tmp_path):
    trainer = make_trainer(linear, optim.adam(0.1), accumulate=3)
    checkpoint.save(tmp_path / "run.safetensors", run(trainer, [1, 2, 3, 4])[0])
    expected, _ = run(trainer, [1, 2, 3, 4, 5, 6])
    for like in (trainer.init(ZERO), None):
        state, _ = run(trainer, [5, 6], checkpoint.load(tmp_path / "run.safetensors", like))
        assert_same(state, expected)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_window_is_split_like_the_weights(axis_type):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(axis_type,))
    trainer = make_trainer(linear, optim.sgd(1.0), max_grad_norm=9.0, ema_decay=0.5, accumulate=2)
    with jax.set_mesh(mesh):
        params = {"w": jax.device_put(np.zeros(8, np.float32), jax.P("x"))}
        state, _ = run(trainer, [8, 24, 8], trainer.init(params))
    assert state.params["w"].tolist() == [-2] * 8
    for leaf in (state.params["w"], state.window.grad_sum["w"]):
        assert leaf.sharding.is_equivalent_to(params["w"].sharding, 1)


def test_pieces_of_the_weights_accumulate_inside_shard_map():
    def loss(params, batch):
        return jax.lax.psum((params["w"] * batch).sum(), "x")

    trainer = make_trainer(loss, optim.sgd(1.0), max_grad_norm=4.0, accumulate=2)

    def two_calls(params, batch):
        state, _ = trainer.step(trainer.init(params), batch)
        return trainer.step(state, 3 * batch)[0].params["w"]

    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(two_calls, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    np.testing.assert_allclose(jax.jit(mapped)({"w": jnp.zeros(16)}, jnp.ones(16)), -1, rtol=1e-5)


def test_leaves_that_are_not_arrays_pass_through_and_a_scale_of_numbers_moves():
    class Doubling(precision.LossScale):
        def __init__(self, value):
            self.value = value

        def update(self, finite):
            return self.replace(value=2 * self.value)

    trainer = make_trainer(linear, optim.sgd(1.0), loss_scale=Doubling(4.0), accumulate=2)
    state = trainer.init(ZERO | {"activation": jnp.tanh})
    for batch in (1.0, 3.0):
        state, _ = trainer.step(state, jnp.array(batch))
    assert state.params == {"w": -2, "activation": jnp.tanh}
    assert state.loss_scale.value == 8


def test_a_state_and_a_trainer_must_agree_on_the_window():
    plain = make_trainer(linear, optim.sgd(1.0))
    accumulating = make_trainer(linear, optim.sgd(1.0), accumulate=2)
    with pytest.raises(ValueError, match="does not accumulate"):
        plain.step(accumulating.init(ZERO), 1.0)
    with pytest.raises(ValueError, match="has no window"):
        accumulating.step(plain.init(ZERO), 1.0)


def test_a_run_changes_its_accumulation_as_the_errors_advise():
    plain = make_trainer(linear, optim.sgd(1.0))
    accumulating = make_trainer(linear, optim.sgd(1.0), accumulate=2)
    state, _ = run(plain, [1])
    state, _ = run(accumulating, [2, 4, 8], state._replace(window=accumulating.init(ZERO).window))
    state = accumulating.flush(state)
    state, _ = run(plain, [16], state._replace(window=None))
    assert (state.step, state.params["w"]) == (4, -(1 + 3 + 8 + 16))


def test_a_state_with_a_window_keeps_its_class_in_a_file_and_a_pickle(tmp_path):
    state, _ = run(make_trainer(linear, optim.sgd(1.0), accumulate=2), [1])
    checkpoint.save(tmp_path / "state.safetensors", state)
    loaded = checkpoint.load(tmp_path / "state.safetensors")
    for back in (loaded, pickle.loads(pickle.dumps(state))):
        assert isinstance(back, TrainerState)
        assert jax.tree.structure(back) == jax.tree.structure(state)
        assert_same(back, state)


@pytest.mark.parametrize("bad", [0, 1.5, True, 2**31])
def test_a_bad_length_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="accumulate"):
        make_trainer(linear, optim.sgd(1.0), accumulate=bad)


@pytest.mark.parametrize(
    ("reduce", "moves"), [("mean", [2, 5, 7]), ("sum", [6, 15, 7]), ("sum_over_k", [2, 5, 7 / 3])]
)
def test_each_epoch_closes_its_last_window(reduce, moves):
    trainer = make_trainer(
        lambda params, x: params * x,
        optim.sgd(1.0),
        accumulate=3,
        reduce=reduce,
        batches_per_epoch=7,
    )
    state, step, seen = trainer.init(jnp.zeros(())), jax.jit(trainer.step), []
    for x in [*range(1, 8)] * 2:
        before = state.params
        state, metrics = step(state, float(x))
        if metrics["updated"]:
            seen.append(float(before - state.params))
    assert seen == pytest.approx(moves * 2)
    assert (trainer.settings.accumulate, trainer.settings.reduce) == (3, reduce)
    with pytest.raises(AttributeError):
        trainer.settings.accumulate = 4
