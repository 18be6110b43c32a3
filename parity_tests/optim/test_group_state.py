"""A group's state holds its own leaves, and nothing for those of the other groups."""

import jax
import jax.numpy as jnp
import pytest

from functrain import optim, tree


def test_the_state_grows_with_the_leaves_alone():
    params = {f"layer{i}": {f"w{j}": jnp.ones(1) for j in range(10)} for i in range(50)}
    opt = optim.groups({layer: (f"{layer}.*", optim.adamw()) for layer in params})
    state = jax.eval_shape(opt.init, params)
    assert len(jax.tree.leaves(state)) == 2 * 500 + 2 * 50
    assert jax.tree.structure(state).num_nodes <= 1_301


def test_wrappers_in_a_group_keep_the_names_and_boxes_of_its_leaves():
    boxed = pytest.importorskip("flax.linen").Partitioned(jnp.ones(2), ("rows",))
    params = {"body": {"w": jnp.ones(2)}, "head": {"w": boxed}}
    head = optim.accumulate(optim.master_weights(optim.sparse_adam()), 2)
    opt = optim.groups({"head": ("head.*", head)}, default=optim.sgd(0.1))
    state = opt.step(params, opt.init(params), params)[1]["head"]
    for own in (state.grad_sum, state.rows, state.inner.master, state.inner.inner.exp_avg):
        assert list(own) == list(tree.named_leaves(own)) == ["head.w"]
        assert own["head.w"].names == ("rows",)
