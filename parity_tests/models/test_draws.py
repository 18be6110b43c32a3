"""JAX's draws are listed in order, and torch follows them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain.models import draws
from functrain.models.disturbing import disturbed

KEY = jax.random.key(0)


def dropped(x, key, rate=0.25):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def test_draws_inside_transformations_are_listed_once_and_in_order():
    keys = jax.random.split(KEY, 6)

    def loss(x):
        x = jax.jit(dropped)(x, keys[0], 0.5)
        x = jax.checkpoint(lambda x: jnp.sin(dropped(x, keys[1])))(x)
        layer = jax.checkpoint(lambda x, key: (jnp.sin(dropped(x, key)), None))
        x, _ = jax.lax.scan(layer, x, keys[2:4])
        x = jax.lax.cond(x.sum() > 1e9, lambda: dropped(x, keys[4]), lambda: dropped(x, keys[5]))
        return x.sum()

    for function in (loss, jax.jit(jax.grad(loss), donate_argnums=0)):
        listed = draws.made_by(function, jnp.ones(40))
        assert [draw.rate for draw in listed] == [0.5] + 4 * [0.25]
        for draw, index in zip(listed, (0, 1, 2, 3, 5), strict=True):
            expected = jax.random.bernoulli(keys[index], 1 - draw.rate, (40,))
            np.testing.assert_array_equal(draw.values, expected)
            assert "test_draws.py" in draw.where


def test_a_draw_in_a_while_loop_is_refused():
    def loop(x):
        return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: dropped(x, KEY) / 2, x)

    with pytest.raises(NotImplementedError, match="inside while"):
        draws.made_by(loop, jnp.ones(4))


def test_torch_takes_the_masks_and_keeps_its_generator():
    torch = pytest.importorskip("torch")
    x, state = np.ones((3, 8), np.float32), torch.get_rng_state()
    replay = draws.Replay(
        draws.made_by(lambda x: [dropped(x, k) for k in jax.random.split(KEY)], x)
    )
    for key in jax.random.split(KEY):
        with replay:
            result = torch.nn.functional.dropout(torch.from_numpy(x), 0.25)
        np.testing.assert_allclose(result, dropped(x, key))
    assert replay.problems() == []
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("in_torch", "problem"),
    [
        ([], "JAX draws a mask of shape (3, 8) that drops 0.25"),
        ([((3, 8), 0.5)], "drops 0.5 at"),
        ([((8, 3), 0.25)], "torch draws a mask of shape (8, 3)"),
        ([((3, 8), 0.25), ((3, 8), 0.25)], "and JAX does not"),
    ],
)
def test_a_draw_that_differs_is_reported(in_torch, problem):
    torch = pytest.importorskip("torch")
    with draws.Replay(draws.made_by(dropped, jnp.ones((3, 8)), KEY)) as replay:
        for shape, rate in in_torch:
            torch.nn.functional.dropout(torch.ones(shape), rate)
    assert problem in replay.problems()[0]


def test_disturbed_weights_leave_no_special_value():
    for value in (0, 1e-6, 1):
        weights = disturbed("scale", np.full(50, value, np.float32))
        assert weights.dtype == np.float32
        assert weights.std() > 0.05
    assert disturbed("variance", np.ones(50, np.float32)).min() > 0
    assert (disturbed("a", np.ones(3)) != disturbed("b", np.ones(3))).all()
    np.testing.assert_array_equal(disturbed("a", np.ones(3)), disturbed("a", np.ones(3)))
    np.testing.assert_array_equal(disturbed("count", np.arange(3)), np.arange(3))
