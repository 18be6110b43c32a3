"""What goes wrong only after many steps: scales and counters at the ends of their range."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint, gradients, make_trainer, optim, precision
from functrain.precision import DynamicScale, LogScale, StaticScale
from parity_tests.helpers.optimizers import ENOUGH_FOR_THE_DRIVER, OPTIMIZERS

pytestmark = pytest.mark.optimized  # they run for longer than they compile

LIMIT = 2**31 - 1
SCALES = {
    "none": lambda: None,
    "static": lambda: StaticScale(1024.0),
    "dynamic": DynamicScale,
    "log": LogScale,
}


def linear(w, slope):
    return w * slope.astype(w.dtype)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("scale", SCALES)
def test_a_million_steps_keep_learning(scale, dtype):
    """The slope changes its sign at every step, so each update moves the weight by lr / 4."""
    steps = 1_000_000
    trainer = make_trainer(linear, optim.sgd(0.5), dtype, SCALES[scale](), 1.0, ema_decay=0.999)

    def step(state, slope):
        after, metrics = trainer.step(state, slope)
        return after, (after.params - state.params, metrics["skipped"], metrics["grad_norm"])

    slopes = np.resize(np.float32([0.25, -0.25]), steps)
    state, (moves, skipped, norms) = jax.lax.scan(step, trainer.init(jnp.ones(())), slopes)
    taken = ~np.asarray(skipped)
    rounding = 4 * float(jnp.finfo(dtype).eps) + 1e-4  # the weight wanders up to 100 or so
    np.testing.assert_allclose(np.asarray(moves)[taken], -0.5 * slopes[taken], rtol=rounding)
    np.testing.assert_allclose(np.asarray(norms)[taken], 0.25, rtol=rounding)
    assert int(state.step) == steps
    assert int(state.skipped_steps) == steps - taken.sum() < 1100
    assert np.isfinite(state.ema)


@pytest.mark.parametrize("call", ["eager", "jit", "constant"])
@pytest.mark.parametrize(
    "scale", [DynamicScale(2.0**127), StaticScale(3e38), LogScale(127.5), LogScale(126.0)], ids=repr
)
def test_the_largest_scales_still_unscale(scale, call):
    trainer = make_trainer(linear, optim.sgd(0.1), jnp.bfloat16, scale)
    state, slope = trainer.init(jnp.ones(())), jnp.float32(0.25)
    run = {
        "eager": lambda: trainer.step(state, slope),
        "jit": lambda: jax.jit(trainer.step)(state, slope),
        "constant": jax.jit(lambda: trainer.step(state, slope)),
    }
    state, metrics = run[call]()
    assert float(state.params) == pytest.approx(0.975, abs=1e-4)
    assert float(metrics["grad_norm"]) == pytest.approx(0.25, rel=4e-3)


@pytest.mark.parametrize("scale", [DynamicScale(growth_interval=2), LogScale(growth=0.5)], ids=repr)
def test_a_scale_recovers_from_a_thousand_overflows(scale):
    trainer = make_trainer(linear, optim.sgd(0.1), jnp.bfloat16, scale)
    slopes = np.float32([np.nan] * 1000 + [0.25] * 240)

    def step(state, slope):
        state, _ = trainer.step(state, slope)
        return state, state.params

    state, weights = jax.lax.scan(step, trainer.init(jnp.ones(())), slopes)
    assert float(weights[1000]) == pytest.approx(0.975)
    assert float(state.loss_scale.value) == 2.0**20


def test_a_scale_that_a_checkpoint_holds_as_zero_recovers():
    assert float(DynamicScale().replace(value=jnp.float32(0)).update(False).value) == 2.0**-100
    assert float(LogScale().replace(bad_steps=jnp.int32(500)).update(False).value) == 2.0**-100


def test_a_growth_interval_that_means_never():
    assert float(DynamicScale(8.0, growth_interval=10**12).update(True).value) == 8


@pytest.mark.parametrize("name", ENOUGH_FOR_THE_DRIVER)
def test_counters_stop_at_their_limit(name):
    trainer = make_trainer(None, OPTIMIZERS[name](0.01), ema_decay=0.9)
    params = {"w": jnp.ones((2, 2)), "b": jnp.ones((2, 2))}

    def near_the_limit(path, leaf):
        in_window = getattr(path[-1], "name", None) == "calls" and "freeze" not in name
        return jnp.full_like(leaf, LIMIT - 1) if leaf.dtype == jnp.int32 and not in_window else leaf

    state = jax.tree.map_with_path(near_the_limit, trainer.init(params))
    step = jax.jit(trainer.apply_gradients)
    for _ in range(4):
        state, _ = step(state, params)
    assert int(state.step) == LIMIT
    assert all(np.all(x >= 0) for x in jax.tree.leaves(state) if x.dtype == jnp.int32)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_adamw_takes_its_step_past_the_limit():
    opt = optim.adamw(0.1, weight_decay=0.0)
    state = opt.init(1.0)._replace(step=jnp.array([LIMIT]), exp_avg=1.0, exp_avg_sq=1.0)
    assert float(opt.step(1.0, state, 1.0)[0]) == pytest.approx(0.9)


def test_the_percentile_window_goes_round_at_the_limit():
    clip = gradients.PercentileClip(100.0, percentile=0, window=3)
    clip = clip.replace(count=jnp.int32(LIMIT - 2))
    for norm in range(1, 9):
        clip = clip.update(float(norm))
    assert float(clip.threshold) == 6


@pytest.mark.parametrize("how", ["weight 0", "inactive", "None"])
def test_steps_without_a_gradient_are_not_in_the_percentile(how):
    clip = gradients.PercentileClip(window=3)
    trainer = make_trainer(linear, optim.sgd(0.1), max_grad_norm=clip, microbatch_weight=abs)
    state = trainer.init(jnp.ones(()))
    for _ in range(3):
        if how == "weight 0":
            state, _ = jax.jit(trainer.step)(state, jnp.float32(0))
        else:
            grad = None if how == "None" else 1.0
            state, _ = trainer.apply_gradients(state, grad, active=jnp.array(how == "None"))
    assert int(state.clip.count) == 0
    assert float(trainer.step(state, jnp.float32(0.25))[0].params) == pytest.approx(0.975)


class Halving(precision.LossScale):
    def __init__(self, value, label="mine"):
        self.value, self.overflows, self.label = value, 0, label

    def update(self, finite):
        value = jnp.where(finite, self.value, self.value / 2)
        return self.replace(value=value, overflows=self.overflows + ~finite)


@dataclasses.dataclass(frozen=True)
class HalvingData(precision.LossScale):
    value: float
    factor: float = 0.5

    def update(self, finite):
        return dataclasses.replace(self, value=self.value * jnp.where(finite, 1, self.factor))


class WithFloor(DynamicScale):
    def __init__(self, value):
        super().__init__(value, backoff_factor=0.125)
        self.floor = value / 2

    def update(self, finite):
        lowered = super().update(finite)
        return lowered.replace(value=jnp.maximum(lowered.value, self.floor))


class Dividing(Halving):
    def scale(self, loss):
        return loss / self.value

    def unscale(self, grads):
        return jax.tree.map(lambda grad: grad * self.value, grads)


@pytest.mark.parametrize("kind", [Halving, HalvingData, WithFloor, Dividing])
def test_a_loss_scale_of_ones_own(kind, tmp_path):
    trainer = make_trainer(linear, optim.sgd(0.1), jnp.float16, kind(8.0))
    fresh = trainer.init(jnp.ones(()))
    state, metrics = jax.lax.scan(trainer.step, fresh, np.float32([0.25, np.inf, 0.25]))
    assert float(state.params) == pytest.approx(0.95)
    assert metrics["loss_scale"].tolist() == [8, 8, 4]
    assert metrics["grad_norm"][0] == 0.25
    checkpoint.save(tmp_path / "state", state)
    for like in (fresh, None):
        loaded = checkpoint.load(tmp_path / "state", like)
        assert jax.tree.structure(loaded) == jax.tree.structure(state)
        assert float(loaded.loss_scale.value) == 4
