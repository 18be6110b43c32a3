import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import schedules

BUILDERS = {
    "linear_warmup": lambda lr, warmup: schedules.linear_warmup(lr, warmup),
    "linear_warmup_decay": lambda lr, warmup: schedules.linear_warmup_decay(lr, warmup, 9),
    "warmup_cosine": lambda lr, warmup: schedules.warmup_cosine(lr, warmup, 9, 0.1),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_no_warmup_starts_at_the_peak(name):
    assert BUILDERS[name](1.0, 0)(0) == 1


def test_warmup_as_long_as_the_run():
    rates = schedules.linear_warmup_decay(1.0, 4, 4)(jnp.arange(5))
    assert rates.tolist() == [0, 0.25, 0.5, 0.75, 0]


def test_warmup_longer_than_the_run_does_not_grow_without_bound():
    assert schedules.linear_warmup_decay(1.0, 8, 4)(jnp.array([7, 8, 80])).tolist() == [0.875, 0, 0]


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("step", [12, 12.0, np.int64(12), np.uint32(12), np.uint8(12)], ids=repr)
def test_any_kind_of_step(name, step):
    schedule = BUILDERS[name](1.0, 3)
    assert schedule(step).dtype == jnp.float32
    assert schedule(step) == schedule(jnp.int32(12))


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("warmup", [0, 3, 2.5])
def test_traced_rate_and_length(name, warmup):
    traced = jax.jit(lambda *arguments: BUILDERS[name](*arguments)(jnp.arange(12)))(0.5, warmup)
    np.testing.assert_allclose(traced, BUILDERS[name](0.5, warmup)(jnp.arange(12)), atol=1e-7)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: schedules.linear_warmup(-0.1, 4), "lr must be at least 0, got -0.1"),
        (lambda: schedules.linear_warmup(0.1, -4), "warmup_steps .* -4"),
        (lambda: schedules.linear_warmup("0.1", 4), "lr must be a number, got '0.1'"),
        (lambda: schedules.linear_warmup_decay(0.1, 4, np.nan), "total_steps .* nan"),
        (lambda: schedules.warmup_cosine(0.1, 4, 9, 1.5), "min_ratio .* 1.5"),
        (lambda: schedules.switch(0.1, 2, 3), "schedule must be a function, got 0.1"),
        (lambda: schedules.switch(abs, -2, 3), "mult .* -2"),
    ],
)
def test_bad_arguments(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
