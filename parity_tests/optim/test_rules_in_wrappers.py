"""Every rule inside every wrapper, and through a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint, optim
from parity_tests.helpers.optimizers import RULES
from parity_tests.optim.test_design_rules import assert_close, plain_run, stream, weights

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.mark.parametrize("name", RULES)
def test_wrappers_that_change_nothing_change_nothing(name, tmp_path):
    opt = optim.master_weights(optim.clipped(RULES[name](), 1e9))
    opt = optim.groups({"unused": (lambda name, leaf: False, optim.sgd())}, default=opt)
    opt = optim.skip_nonfinite(optim.freeze(optim.accumulate(opt, 2), "b", until=0), False)
    params, step = weights(), jax.jit(opt.step)
    state, spoilt = opt.init(params), jax.tree.map(lambda x: x * jnp.nan, params)
    for grads in stream():
        for call in (grads, spoilt, grads, grads):  # a dropped window, then a whole one
            params, state = step(call, state, params)
        checkpoint.save(tmp_path / "run", (params, state))
        loaded = checkpoint.load(tmp_path / "run", (weights(), opt.init(weights())))
        jax.tree.map(np.testing.assert_array_equal, loaded, (params, state))
        params, state = loaded
    assert_close((params, state.inner.inner.inner["default"].inner), plain_run(name))
