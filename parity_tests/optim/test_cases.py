"""Small inputs with known answers. Unless a case says otherwise, p starts at 1 and lr is 0.1."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functrain import optim, schedules, tree

pytestmark = pytest.mark.optimized  # the last digits are their subject

NAN, INF = float("nan"), float("inf")
SGD = optim.sgd(0.1)


def run(opt, grads, dtype=jnp.float32):
    param = jnp.ones((), dtype)
    state, step = opt.init(param), jax.jit(opt.step)
    for grad in grads:
        param, state = step(None if grad is None else jnp.asarray(grad, dtype), state, param)
    return param, state


def elements(state):
    return sum(leaf.size for leaf in jax.tree.leaves(state))


ANSWERS = {
    "adam decays through the gradient": (optim.adam(0.1, weight_decay=0.1), [0], 0.9),
    "adamw's default decay": (optim.adamw(0.1), [0], 0.999),
    "amsgrad": (optim.adam(0.1, amsgrad=True), [1, 0.1, 0.1], 0.7626046),
    "rmsprop adds eps outside the root": (optim.rmsprop(0.1, eps=0.01), [0.1], 0.5),
    "adagrad starts from nothing": (optim.adagrad(0.1), [0.1], 0.9),
    "nadam warms its momentum up": (optim.nadam(0.1), [1, 1, 1], 0.742765),
    "None is not zeros": (optim.adamw(0.1, weight_decay=0.1), [1, None], 0.89),
    "skip inside a window": (
        optim.accumulate(optim.skip_nonfinite(SGD), 2),
        [1, NAN] + [1] * 18,
        0.1,
    ),
    "skip around a window": (
        optim.skip_nonfinite(optim.accumulate(SGD, 2)),
        [1, NAN] + [1] * 18,
        0.1,
    ),
    "skip around a window of plain optax": (
        optim.skip_nonfinite(optim.accumulate(optax.sgd(0.1), 2)),
        [NAN, 1] + [1] * 18,
        0.1,
    ),
    "the schedule counts updates": (
        optim.accumulate(optim.sgd(schedules.linear_warmup_decay(1.0, 0, 2)), 4),
        [1] * 8,
        -0.5,
    ),
    "a missing gradient adds nothing": (optim.accumulate(SGD, 2), [1, None], 0.95),
    "an empty window does not decay": (optim.accumulate(optim.adamw(0.1), 2), [None, None], 1),
    "a first window of one": (optim.accumulate(SGD, 3, "sum", first=1), [1, 2, 2, 2, 9], 0.3),
    "a huge finite gradient is no overflow": (optim.skip_nonfinite(optim.sgd(1e-31)), [1e30], 0.9),
}


@pytest.mark.parametrize("case", ANSWERS)
def test_answer(case):
    opt, grads, expected = ANSWERS[case]
    assert run(opt, grads)[0] == pytest.approx(expected, abs=5e-7)


def test_flush_is_one_update_and_a_second_flush_is_none():
    opt = optim.accumulate(SGD, 4)
    param, state = run(opt, [1, 1])
    assert param == 1
    for _ in range(2):
        param, state = jax.jit(opt.flush)(state, param)
        assert param == pytest.approx(0.9)
        assert state.inner.count == 1


@pytest.mark.parametrize(
    "opt",
    [
        optim.master_weights(optim.accumulate(optim.sgd(0.25), 4)),
        optim.accumulate(optim.accumulate(optim.master_weights(optim.sgd(0.25)), 3), 4),
        optim.skip_nonfinite(optim.groups({"all": ("*", optim.accumulate(optax.sgd(0.25), 4))})),
    ],
)
def test_flush_reaches_through_wrappers(opt):
    param, state = run(opt, [1, 1], jnp.bfloat16)
    assert opt.flush(state, param)[0] == 0.75


def test_next_rates_of_groups():
    def halving(lr):
        return optim.sgd(lambda step: lr * 0.5**step)

    opt = optim.clipped(optim.groups({"a": ("a", halving(0.1)), "b": ("b", halving(0.01))}), 9.0)
    params = {"a": 1.0, "b": 1.0}
    state = opt.init(params)
    for _ in range(2):
        params, state = opt.step({"a": 1.0, "b": None}, state, params)
    assert opt.next_lr(state) == pytest.approx({"a": 0.025, "b": 0.0025})


def test_windows_of_one_need_no_accumulator():
    assert elements(optim.accumulate(SGD, 1).init(jnp.ones(1000))) < 10


@pytest.mark.parametrize(
    "opt",
    [
        optim.freeze(optim.master_weights(optim.accumulate(optim.adamw(), 2)), "big"),
        optim.master_weights(optim.accumulate(optim.freeze(optim.adamw(), "big"), 2)),
    ],
)
def test_a_frozen_leaf_gets_no_state_in_any_wrapper(opt):
    assert elements(opt.init({"big": jnp.ones(1000), "small": jnp.ones(2)})) < 30


@pytest.mark.parametrize("inner", [optim.adamw(0.1), optax.adamw(0.1)])
def test_frozen_leaf_keeps_its_bits_through_step_and_update(inner):
    start = {"frozen": jnp.array([-0.0, 0.1]), "w": jnp.ones(3)}
    opt, grads = optim.freeze(inner, "frozen"), {"frozen": jnp.full(2, NAN), "w": jnp.ones(3)}
    state = opt.init(start)
    assert not any("frozen" in name for name in tree.named_leaves(state))
    updated = optax.apply_updates(start, opt.update(grads, state, start)[0])
    for params in (updated, opt.step(grads, state, start)[0]):
        assert np.asarray(params["frozen"]).tobytes() == np.asarray(start["frozen"]).tobytes()
        assert params["w"][0] < 1


def test_a_tied_weight_sums_its_gradients_in_one_slot():
    ties = {"head": "embed"}
    params = tree.drop_tied({"embed": jnp.ones(()), "head": jnp.ones(())}, ties)
    opt = optim.sgd(0.1, momentum=0.9)
    grads = jax.grad(lambda p: (t := tree.tie(p, ties))["embed"] + 2 * t["head"])(params)
    params, state = opt.step(grads, opt.init(params), params)
    assert tree.tie(params, ties) == pytest.approx({"embed": 0.7, "head": 0.7})
    assert len(jax.tree.leaves(state.momentum_buffer)) == 1


def test_second_moment_of_bf16_does_not_stall():
    _, state = run(optim.adam(0.1), [1] * 1000, jnp.bfloat16)
    assert state.exp_avg_sq == pytest.approx(0.632305, abs=1e-5)


def test_masters_add_up_small_steps():
    param, state = run(optim.master_weights(optim.sgd(1e-3)), [1] * 100, jnp.bfloat16)
    assert state.master == pytest.approx(0.9, abs=2e-6)
    assert param == state.master.astype(jnp.bfloat16)


@pytest.mark.parametrize("opt", [optim.adam(0.1), optim.clipped(optax.adam(0.1), 1.0)])
def test_eps_does_not_vanish_in_fp16(opt):
    assert run(opt, [0], jnp.float16)[0] == 1


def test_a_skip_is_reported_and_leaves_the_moments():
    opt = optim.skip_nonfinite(optim.adam(0.1))
    (_, before), (_, after) = run(opt, [1]), run(opt, [1, INF])
    assert (before.skipped, after.skipped) == (False, True)
    assert after.inner._replace(count=0) == before.inner._replace(count=0)
    param, state = run(opt, [1, INF, 1])
    assert param == pytest.approx(0.8)
    assert (state.skipped_steps, state.inner.step[0], state.inner.count) == (1, 2, 3)


def test_bias_correction_near_one():
    param, _ = run(optim.adam(1.0, betas=(0.9999, 0.9999), eps=0), [1])
    assert abs(param) < 3e-7


def test_a_glob_may_miss_a_group_or_match_only_frozen_leaves():
    params = {"body": {"bias": 1.0, "w": 1.0}, "head": {"w": 1.0}}
    adamw = optim.adamw(0.1, weight_decay=1.0, no_decay="*.bias")
    opt = optim.freeze(optim.groups({"head": ("head.*", adamw)}), "body.*")
    moved, _ = opt.step(jax.tree.map(jnp.zeros_like, params), opt.init(params), params)
    assert tree.named_leaves(moved) == pytest.approx({"body.bias": 1, "body.w": 1, "head.w": 0.9})


def test_table():
    params = {
        "enc": {"bias": jnp.ones(4), "w": jnp.ones((500, 4))},
        "head": 1.0,
        "pos": 1.0,
        "z": 1.0,
    }
    encoder = optim.adamw(schedules.linear_warmup(1e-4, 10), no_decay="*.bias")
    named = {"enc": ("enc.*", encoder), "head": ("head", optim.accumulate(SGD, 5))}
    opt = optim.freeze(optim.accumulate(optim.groups(named, optax.sgd(0.1)), 2), "pos")
    assert opt.describe(params).splitlines() == [
        "group    rule    leaves  elements  window  weight_decay  lr",
        "enc      adamw   1       2,000     2       0.01          "
        "linear_warmup(lr=0.0001, warmup_steps=10)",
        "    enc.w",
        "enc      adamw   1       4         2       0             "
        "linear_warmup(lr=0.0001, warmup_steps=10)",
        "    enc.bias",
        "head     sgd     1       1         10      0             0.1",
        "    head",
        "default  optax   1       1         2       ?             ?",
        "    z",
        "-        frozen  1       1         -       -             -",
        "    pos",
    ]
