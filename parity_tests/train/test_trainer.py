import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functrain import gradients, make_trainer, optim, precision, schedules, tree

SGD = optim.sgd(0.1)
ONE, NAN = jnp.ones(4), jnp.ones(4) * jnp.nan


def linear(params, batch):
    """Its gradient is the mean of the batch."""
    return (params["w"] * batch).mean()


def run(trainer, batches, params=None, **init):
    state = trainer.init(params or {"w": jnp.ones(())}, **init)
    step, history = jax.jit(trainer.step, donate_argnums=0), []
    for batch in batches:
        state, metrics = step(state, batch)
        history.append(metrics)
    assert step._cache_size() == 1
    return state, jax.tree.map(lambda *values: np.array(values), *history)


def test_metrics_are_those_of_the_step_just_taken():
    rate, scale = schedules.linear_warmup(0.5, 4), precision.DynamicScale(8.0, growth_interval=2)
    trainer = make_trainer(linear, optim.sgd(rate), jnp.float16, scale, max_grad_norm=1.0)
    state, metrics = run(trainer, [2 * ONE, 2 * ONE, NAN, ONE / 2])
    assert set(metrics) == {"loss", "grad_norm", "lr", "loss_scale", "skipped"}
    assert metrics["lr"].tolist() == [0.125, 0.25, 0.375, 0.5]
    assert metrics["loss_scale"].tolist() == [8, 8, 16, 8]
    assert metrics["skipped"].tolist() == [False, False, True, False]
    np.testing.assert_array_equal(metrics["grad_norm"], [2, 2, np.nan, 0.5])
    assert metrics["loss"][:2].tolist() == [2, 1.75]
    assert state.params["w"] == pytest.approx(1 - 0.125 - 0.25 - 0.25, abs=1e-6)
    assert (state.step, state.skipped_steps) == (4, 1)


def test_rate_is_a_dict_for_groups_and_absent_for_plain_optax():
    grouped = optim.groups({"all": ("w", optim.sgd(0.5))})
    assert run(make_trainer(linear, grouped), [ONE])[1]["lr"] == {"all": 0.5}
    assert "lr" not in run(make_trainer(linear, optax.sgd(0.5)), [ONE])[1]


@pytest.mark.parametrize("bad", [jnp.nan, jnp.inf])
@pytest.mark.parametrize("optimizer", [optim.adamw(0.1), optax.adamw(0.1)])
def test_a_skip_leaves_weights_and_moments(bad, optimizer):
    trainer = make_trainer(linear, optimizer, max_grad_norm=1.0)
    (before, _), (after, metrics) = run(trainer, [ONE]), run(trainer, [ONE, ONE * bad])
    assert metrics["skipped"].tolist() == [False, True]
    assert after.params == before.params
    kept = tree.named_leaves(before.opt_state)
    assert all(x == kept[n] for n, x in tree.named_leaves(after.opt_state).items() if n != "count")


@pytest.mark.parametrize(("advance", "rate", "average"), [(True, 0.3, 0.925), (False, 0.2, 0.95)])
def test_schedule_and_average_on_a_skip(advance, rate, average):
    opt = optim.sgd(schedules.linear_warmup(1.0, 10))
    trainer = make_trainer(linear, opt, ema_decay=0.5, advance_on_skip=advance)
    state, _ = run(trainer, [ONE, NAN])
    assert trainer.optimizer.next_lr(state.opt_state) == pytest.approx(rate)
    assert state.ema["w"] == pytest.approx(average)


def test_the_average_moves_once_a_step_and_at_each_rate():
    state, _ = run(make_trainer(linear, SGD, microbatches=4, ema_decay=(0.5, 0.0)), [ONE, ONE])
    assert [average["w"] for average in state.ema] == pytest.approx([0.875, 0.8])


def test_the_loss_sees_dtype_and_the_state_keeps_masters():
    def loss(params, batch):
        assert {leaf.dtype for leaf in params.values()} == {jnp.dtype("bfloat16")}
        return linear(params, batch)

    params = {"w": jnp.ones((), jnp.bfloat16), "ice": jnp.ones((), jnp.float16)}
    trainer = make_trainer(loss, optim.sgd(1e-3), jnp.bfloat16, ema_decay=0.9, frozen="ice")
    state, _ = run(trainer, [ONE] * 100, params)
    assert state.params["w"] == pytest.approx(0.9, abs=2e-6)
    assert state.params["ice"].dtype == jnp.float16
    assert state.ema["ice"] == 1
    assert params["w"] == 1  # not donated with the state


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": optim.adamw(0.1), "frozen": "ice"},
        {"optimizer": optim.freeze(optim.adamw(0.1), "ice")},
        {"optimizer": optim.freeze(optim.adamw(0.1), "ice", until=5)},
    ],
)
def test_frozen_leaves_are_out_of_the_norm_and_the_finite_check(options):
    trainer = make_trainer(linear, **options)
    state = trainer.init({"w": jnp.ones(()), "ice": jnp.ones(())})
    state, metrics = trainer.apply_gradients(state, {"w": 3.0, "ice": jnp.nan})
    assert (metrics["grad_norm"], metrics["skipped"]) == (3, False)
    assert state.params == pytest.approx({"w": 0.899, "ice": 1})


@pytest.mark.parametrize("count", [1, 2, 4])
def test_microbatches_give_the_whole_batch_s_step(count):
    def loss(params, batch):
        return ((batch["x"] @ params["w"] - batch["y"]) ** 2).mean() * batch["gain"]

    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(8, 3)), "y": rng.normal(size=8), "gain": 2.0}
    params = {"w": jnp.ones(3)}
    expected_loss, grads = jax.value_and_grad(loss)(params, batch)
    state, metrics = run(make_trainer(loss, SGD, None, 64.0, microbatches=count), [batch], params)
    np.testing.assert_allclose(state.params["w"], 1 - 0.1 * grads["w"], atol=1e-6)
    np.testing.assert_allclose(metrics["loss"], expected_loss, rtol=1e-6)


@pytest.mark.parametrize(
    ("count", "mask", "mean"),
    [
        (2, [[1, 0, 0], [1, 1, 1]], 2.5),
        (1, [[1, 0, 0], [1, 1, 1]], 2.5),
        (2, [[0, 0, 0], [1, 1, 1]], 3),
        (2, [[0, 0, 0], [0, 0, 0]], 0),
        (1, [[0, 0, 0], [0, 0, 0]], 0),
    ],
)
def test_microbatches_weighted_by_tokens(count, mask, mean):
    def loss(params, batch):
        return (params["w"] * batch["x"] * batch["mask"]).sum() / batch["mask"].sum()

    opt = optim.sgd(0.1, weight_decay=1.0)
    trainer = make_trainer(
        loss, opt, microbatches=count, microbatch_weight=lambda batch: batch["mask"].sum()
    )
    state, metrics = run(trainer, [{"x": jnp.array([[1.0], [3.0]]), "mask": jnp.array(mask)}])
    assert (metrics["loss"], metrics["grad_norm"], metrics["skipped"]) == (mean, mean, False)
    assert state.params["w"] == pytest.approx(0.9 - 0.1 * mean if mean else 1)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_step_and_microbatch_has_its_own_key(make_key):
    def loss(params, batch, key):
        return linear(params, batch), jax.random.uniform(key)

    trainer = make_trainer(loss, SGD, microbatches=2, has_key=True, has_aux=True)
    key = make_key(0)
    draws = run(trainer, [ONE] * 3, key=key)[1]["aux"]
    assert len(set(draws.ravel())) == 6
    np.testing.assert_array_equal(draws, run(trainer, [ONE] * 3, key=key)[1]["aux"])


def counting(params, batch, buffers):
    loss = linear(params, jnp.exp(batch))
    return loss, {"sum": (buffers["sum"] + batch.sum()).astype(jnp.bfloat16), "n": buffers["n"] + 1}


def test_buffers_run_through_microbatches_and_are_averaged():
    trainer = make_trainer(counting, SGD, microbatches=2, ema_decay=0.5, has_buffers=True)
    state, _ = run(trainer, [ONE], buffers={"sum": jnp.zeros(()), "n": jnp.int32(0)})
    assert state.buffers == {"sum": 4, "n": 2}
    assert state.ema_buffers == {"sum": 2, "n": 2}


def test_a_skipped_step_keeps_its_buffers_only_if_they_are_finite():
    trainer = make_trainer(counting, SGD, has_buffers=True)
    state, metrics = run(trainer, [100 * ONE, NAN], buffers={"sum": 0.0, "n": 0})
    assert metrics["skipped"].all()
    assert state.buffers == {"sum": 400, "n": 1}


def test_a_skip_drops_the_window_and_flush_applies_the_last():
    trainer = make_trainer(linear, optim.accumulate(SGD, 2), loss_scale=precision.DynamicScale())
    state, _ = run(trainer, [ONE, NAN, ONE, ONE, ONE])
    assert state.params["w"] == pytest.approx(0.9)
    assert trainer.flush(state).params["w"] == pytest.approx(0.8)


def test_percentile_clip_uses_earlier_steps_only():
    clip = gradients.PercentileClip(10.0, percentile=100, window=2)
    state, _ = run(make_trainer(linear, SGD, max_grad_norm=clip), [ONE, NAN, 2 * ONE, 5 * ONE])
    assert state.params["w"] == pytest.approx(1 - 0.1 - 0.2 - 0.2, abs=1e-6)


def everything():
    def loss(params, batch, key, buffers):
        noise = jax.random.normal(key, (), params["w"].dtype)
        return (params["w"] * noise * batch.astype(noise.dtype)).mean(), buffers, noise

    return make_trainer(
        loss,
        optim.adamw(schedules.linear_warmup(0.1, 3)),
        jnp.float16,
        precision.LogScale(4.0),
        gradients.PercentileClip(window=2),
        microbatches=2,
        ema_decay=[0.5, 0.9],
        has_key=True,
        has_buffers=True,
        has_aux=True,
        microbatch_weight=jnp.sum,
    )


@pytest.mark.parametrize("x64", [False, True])
def test_scan_and_vmap_under_strict_promotion(x64):
    trainer = everything()

    def train(key):
        state = trainer.init({"w": jnp.ones((), jnp.float32)}, key=key, buffers={"b": ONE})
        return jax.lax.scan(trainer.step, state, jnp.ones((3, 4), jnp.float32))[0].params["w"]

    with jax.enable_x64(x64), jax.numpy_dtype_promotion("strict"):
        keys = jax.random.split(jax.random.key(0), 2)
        state, _ = run(trainer, [ONE] * 3, {"w": ONE[0]}, key=keys[1], buffers={"b": ONE})
        assert jax.jit(jax.vmap(train))(keys)[1] == pytest.approx(float(state.params["w"]))


def step_once(loss=linear, batch=ONE, init=(), **options):
    trainer = make_trainer(loss, SGD, **options)
    return trainer.step(trainer.init({"w": jnp.ones(())}, **dict(init)), batch)


BAD = [
    ({"microbatches": 3}, "microbatches=3:\n  the root leaf has 4 rows"),
    ({"microbatches": 2, "batch": {"x": ONE, "y": ONE[:2]}}, "'y' has 2 rows, but 'x' has 4"),
    ({"microbatches": 0}, "microbatches must be at least 1, got 0"),
    ({"dtype": jnp.int8}, "dtype must be a floating JAX dtype"),
    ({"loss_scale": "dynamic"}, "loss_scale must be a number, got 'dynamic'"),
    ({"max_grad_norm": -1}, "max_grad_norm .* -1"),
    ({"ema_decay": (0.9, 1.5)}, "ema_decay .* 1.5"),
    ({"frozen": "v*"}, r"frozen: 'v\*' matches no leaf"),
    ({"has_key": True}, "init needs key"),
    ({"init": {"buffers": {}}}, "has_buffers=False"),
    ({"has_aux": True}, "loss_fn must return loss, aux"),
    ({"loss": lambda params, batch: batch}, "floating scalar"),
    ({"loss": lambda params, batch: (1.0, 2.0)}, "has_aux=False"),
    ({"microbatch_weight": lambda batch: batch}, "microbatch_weight must return a scalar"),
]


@pytest.mark.parametrize(("options", "message"), BAD, ids=[message for _, message in BAD])
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        step_once(**options)
