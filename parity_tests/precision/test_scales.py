"""Loss scales: known cases, purity and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import make_trainer, optim
from functrain.precision import DynamicScale, LogScale, StaticScale

SCALES = {
    "dynamic": lambda: DynamicScale(8.0, growth_interval=2),
    "log": lambda: LogScale(3.0, growth=0.5),
    "static": lambda: StaticScale(8.0),
}
each_scale = pytest.mark.parametrize("make", SCALES.values(), ids=SCALES)


@jax.jit
def values_after(scale, finite):
    def step(scale, flag):
        scale = scale.update(flag)
        return scale, scale.value

    return jax.lax.scan(step, scale, jnp.asarray(finite, bool))[1]


CASES = {
    "fp16-scale-grows": (jnp.float16(32768), 1, [1], [65536]),
    "one-is-no-floor": (1.0, 2000, [0], [0.5]),
    "grows-after-3-6-9": (1.0, 3, [1] * 9, [1, 1, 2, 2, 2, 4, 4, 4, 8]),
    "overflow-restarts-the-count": (4.0, 3, [1, 1, 0, 1, 1, 1], [4, 4, 2, 2, 2, 4]),
}


@pytest.mark.parametrize(("start", "interval", "finite", "expected"), CASES.values(), ids=CASES)
def test_dynamic_scale(start, interval, finite, expected):
    values = values_after(DynamicScale(start, growth_interval=interval), np.array(finite))
    assert (values.dtype, values.tolist()) == (np.float32, expected)


@pytest.mark.parametrize("factor", [1.1, 1.5, 1 + 2**-52, 2 - 2**-52, 1000 / 3])
def test_dynamic_scale_rounds_as_float64_does(factor):
    # Times 1.1, many of these come within one float64 step of a tie in float32.
    near_ties = np.arange(10_485_000, 10_486_000)
    starts = np.float32([*near_ties, *np.random.default_rng(0).lognormal(0, 10, 20_000)])

    def both_ways(start):
        scale = DynamicScale(start, factor, 1 / factor, growth_interval=1)
        return scale.update(True).value, scale.update(False).value

    expected = np.float32(np.outer([factor, 1 / factor], starts))
    np.testing.assert_array_equal(jax.jit(jax.vmap(both_ways))(starts), expected)


@pytest.mark.parametrize("growth", [1e-3, np.pi / 1e4, 1e-5])
def test_log_scale_does_not_drift(growth):
    steps = np.arange(1, 100_001)
    values = values_after(LogScale(0.0, growth), steps > 0)
    np.testing.assert_allclose(values, 2 ** (growth * steps), rtol=3e-7)


@each_scale
def test_scaling_widens_and_passes_over_other_leaves(make):
    given = {"half": jnp.float16(60000), "none": None, "count": 3}
    assert make().scale(given) == {"half": 480000, "none": None, "count": 3}
    tiny = make().unscale(jnp.float16(2**-24))
    assert (tiny.dtype, float(tiny)) == (np.float32, 2**-27)


@each_scale
def test_eager_donated_scanned_and_mapped_agree(make):
    flags, traces = np.array([True, True, False, True]), []

    def update(scale, flag):
        traces.append(flag)
        return scale.update(flag)

    eager, donated, jitted = make(), make(), jax.jit(update, donate_argnums=0)
    scanned = values_after(make(), flags)
    for flag, expected in zip(flags.tolist(), scanned.tolist(), strict=True):
        eager, donated = eager.update(flag), jitted(donated, flag)
        assert float(eager.value) == float(donated.value) == expected
    assert len(traces) == 1
    mapped = jax.vmap(values_after, (None, 0))(make(), np.stack([flags, ~flags]))
    np.testing.assert_array_equal(mapped, [scanned, values_after(make(), ~flags)])


def test_update_leaves_the_old_scale_as_it_was():
    scale = DynamicScale(8.0)
    assert (float(scale.update(False).value), float(scale.value)) == (4, 8)


def run(trainer, param, grads):
    def step(state, grad):
        state, metrics = trainer.apply_gradients(state, grad)
        return state, (state, metrics["skipped"])

    return jax.lax.scan(step, trainer.init(param), grads)[1]


def test_masters_keep_steps_too_small_for_bf16():
    trainer = make_trainer(None, optim.sgd(1e-3), dtype=jnp.bfloat16)
    states, _ = run(trainer, jnp.bfloat16(1), np.ones(100, jnp.bfloat16))
    assert float(states.params[-1]) == pytest.approx(0.9, abs=5e-6)


def test_an_overflow_between_two_updates_leaves_no_trace():
    trainer = make_trainer(None, optim.adam(0.1), loss_scale=StaticScale(4.0))
    states, skipped = run(trainer, jnp.float16(1), np.array([4, np.inf, 4], np.float16))
    assert skipped.tolist() == [False, True, False]
    np.testing.assert_allclose(states.params, [0.9, 0.9, 0.8], rtol=1e-6)
    moments = [leaf for leaf in jax.tree.leaves(states.opt_state) if leaf.dtype == np.float32]
    assert len(moments) == 2
    assert all(moment[0] == moment[1] != moment[2] for moment in moments)


@pytest.mark.parametrize(
    ("kind", "argument", "value"),
    [
        (DynamicScale, "init_scale", 0),
        (DynamicScale, "init_scale", np.inf),
        (DynamicScale, "growth_factor", 1.0),
        (DynamicScale, "backoff_factor", 1.0),
        (DynamicScale, "backoff_factor", 0),
        (DynamicScale, "growth_interval", 0),
        (DynamicScale, "growth_interval", 2.5),
        (LogScale, "init", 65536),
        (LogScale, "growth", -0.001),
        (StaticScale, "value", -1),
        (StaticScale, "value", "dynamic"),
    ],
)
def test_a_bad_argument_is_named_with_its_value(kind, argument, value):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} .*{value}"):
        kind(**{argument: value})
