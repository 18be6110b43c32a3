"""A user's rule gets all that ours get, and any state can be read and written by name."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from functrain import checkpoint, devices, optim, schedules
from parity_tests.helpers.optimizers import OPTIMIZERS, in_every_wrapper

PARAMS = {"w": jnp.ones((8, 2)), "b": jnp.ones((2, 2))}


def averaged(param, grad, state, options, step):
    """SGD along the mean of all gradients so far."""
    total = state["total"] + grad
    return param - options.lr * (total / step + options.weight_decay * param), {"total": total}


def mine(lr=0.1, weight_decay=0.0, **keywords):
    return optim.from_rule(
        "mean-sgd", averaged, ["total"], lr=lr, weight_decay=weight_decay, **keywords
    )


def test_schedules_no_decay_and_missing_gradients():
    opt = mine(schedules.exponential_lr(0.1, 0.5), weight_decay=1.0, no_decay="b")
    params, state = {"w": 1.0, "b": 1.0}, opt.init({"w": 1.0, "b": 1.0})
    params, state = opt.step({"w": 1.0, "b": None}, state, params)
    params, state = jax.jit(opt.step)({"w": 3.0, "b": 4.0}, state, params)
    assert params == pytest.approx({"w": 0.8 - 0.05 * (2 + 0.8), "b": 1 - 0.05 * 4})
    assert optim.read_state(opt, state, params) == {
        "b": {"step": 1, "total": 4},
        "w": {"step": 2, "total": 4},
    }
    assert "mean-sgd" in opt.describe(params)


def test_a_cycled_momentum_reaches_the_rule():
    def update(param, grad, state, options, step):
        return options.betas[0] + options.betas[2] + 0 * param, state

    opt = optim.from_rule("three", update, lr=schedules.one_cycle_lr(1.0, 10), betas=[0, 0, 2])
    assert float(opt.step(1.0, opt.init(1.0), 1.0)[0]) == pytest.approx(2.95)


def test_dtypes_stay_whatever_the_rule_returns():
    with jax.enable_x64():
        params = {"half": jnp.ones(2, jnp.bfloat16), "wide": jnp.ones(2, jnp.float64)}
        opt = mine(1 / 3)
        after, state = opt.step(params, opt.init(params), params)
        assert (state.total["half"].dtype, state.total["wide"].dtype) == (np.float32, np.float64)
        assert (after["half"].dtype, after["wide"][0]) == (jnp.bfloat16, 1 - 1 / 3)


def test_every_wrapper_and_sharding():
    params = devices.shard(PARAMS, devices.make_mesh())
    opt = in_every_wrapper(mine())
    state, step = opt.init(params), jax.jit(opt.step)
    for _ in range(4):
        params, state = step(jax.tree.map(lambda x: x / 100, PARAMS), state, params)
    by_name = optim.read_state(opt, state, params)
    assert (by_name["w"]["step"], by_name["b"]["step"]) == (2, 1)
    np.testing.assert_allclose(params["w"], 1 - 2 * 0.1 * 0.01, rtol=1e-6)
    written = optim.write_state(opt, state, params, {"w": {"total": np.zeros((8, 2))}})
    for total in (by_name["w"]["total"], optim.read_state(opt, written, params)["w"]["total"]):
        assert total.sharding.is_equivalent_to(params["w"].sharding, 2)
    step(params, written, params)
    assert step._cache_size() == 2  # the gradients' sharding, and not the written state


def test_a_checkpoint_loads_before_the_rule_is_made(tmp_path):
    checkpoint.save(tmp_path / "state", mine().step(1.0, mine().init(1.0), 1.0)[1])
    script = (
        "from functrain import checkpoint, optim\n"
        f"state = checkpoint.load({str(tmp_path / 'state')!r})\n"
        "opt = optim.from_rule('mean-sgd', lambda p, g, s, o, t: (t + s['total'], s), ['total'])\n"
        "print(opt.step(1.0, state, 1.0)[0])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3.0\n"


def test_a_state_can_be_pickled():
    state = mine().init(PARAMS)
    assert jax.tree.structure(pickle.loads(pickle.dumps(state))) == jax.tree.structure(state)


def test_a_rule_on_whole_tensors_sees_torch_s_axes():
    def update(param, grad, state, options, step):
        rows = state["rows"] + grad.sum(1, keepdims=True)
        return param - rows, {"rows": rows}

    slots = {"rows": optim.Slot(shape=lambda name, shape: (shape[0], 1))}
    opt = optim.from_rule("by_output", update, slots, whole_tensor=True)
    weight = jnp.arange(6.0).reshape(2, 3)
    params = {"weight": weight, "kernel": weight.T}
    params, state = opt.step(params, opt.init(params), params)
    np.testing.assert_array_equal(params["kernel"], params["weight"].T)
    assert state.rows["kernel"].tolist() == [[3, 12]]


@pytest.mark.parametrize("name", sorted(set(OPTIMIZERS) - {"plain optax"}))
def test_what_is_written_is_read_and_optax_maps_over_it(name):
    opt = OPTIMIZERS[name]()
    fresh = opt.init(PARAMS)
    changed = jax.tree.map(lambda x: x + 3, optim.read_state(opt, fresh, PARAMS))
    state = optim.write_state(opt, fresh, PARAMS, changed)
    jax.tree.map(np.testing.assert_array_equal, optim.read_state(opt, state, PARAMS), changed)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, fresh)

    doubled = optax.tree_map_params(opt, lambda slot: 2 * slot, state)
    for leaf, own in optim.read_state(opt, doubled, PARAMS).items():
        for field, value in own.items():
            factor = 1 if field == "step" else 2
            np.testing.assert_array_equal(value, factor * changed[leaf][field])


def test_optax_s_other_tools():
    opt = optim.adamw(0.1, no_decay="b")
    specs = optax.tree_map_params(
        opt, lambda _, spec: spec, opt.init(PARAMS), {"w": "x", "b": "y"}, transform_non_params=id
    )
    assert specs.exp_avg == specs.exp_avg_sq == {"w": "x", "b": "y"}
    assert optax.tree.get(optax.tree.set(opt.init(PARAMS), count=5), "count") == 5
    injected = optax.inject_hyperparams(optim.sgd)(lr=0.5)
    assert injected.update(PARAMS, injected.init(PARAMS), PARAMS)[0]["b"][0, 0] == -0.5


def test_reading_and_writing_under_jit():
    opt = optim.adam()

    @jax.jit
    def restart(state):
        step = optim.read_state(opt, state, PARAMS)["w"]["step"]
        return optim.write_state(opt, state, PARAMS, {"w": {"step": step + 5}})

    assert restart(opt.init(PARAMS)).step.tolist() == [0, 5]


def test_a_plain_optax_state_by_name():
    opt, fields = optim.clipped(optax.adamw(0.1), 9.0), {"mu": "exp_avg", "nu": "exp_avg_sq"}
    _, state = opt.step(PARAMS, opt.init(PARAMS), PARAMS)
    by_name = optim.read_state(opt, state, PARAMS, optax_fields=fields)
    assert (by_name["b"]["step"], by_name["b"]["exp_avg"][0, 0]) == (1, pytest.approx(0.1))
    written = optim.write_state(opt, opt.init(PARAMS), PARAMS, by_name, optax_fields=fields)
    jax.tree.map(np.testing.assert_array_equal, written, state)
    with pytest.raises(ValueError, match="one count for all leaves"):
        optim.write_state(opt, state, PARAMS, {"w": {"step": 5}}, optax_fields=fields)


def returning(result):
    opt = optim.from_rule("odd", lambda param, *_: result(param), ["total"])
    return opt.step(PARAMS, opt.init(PARAMS), PARAMS)


def write(by_name):
    return optim.write_state(mine(), mine().init(PARAMS), PARAMS, by_name)


BAD = [
    (lambda: optim.from_rule(averaged, averaged), "name must be a string"),
    (lambda: optim.from_rule("a", None), "update must be a function"),
    (lambda: optim.from_rule("a", averaged, "total"), "slots must be a list of names"),
    (lambda: optim.from_rule("a", averaged, ["step"]), "cannot be called 'step'"),
    (lambda: optim.from_rule("a", averaged, ["a b"]), "one that an attribute can have"),
    (lambda: optim.from_rule("a", averaged, {"total": 0.0}), "must be an optim.Slot or None"),
    (lambda: optim.from_rule("a", averaged, no_decay="b"), "needs an option called weight_decay"),
    (lambda: mine(-1.0), "lr must be at least 0"),
    (lambda: returning(lambda p: p), "must return the new weight and a dict"),
    (lambda: returning(lambda p: (p, {})), r"given the slots \['total'\], but returned \[\]"),
    (lambda: returning(lambda p: (p, {"total": 0.0})), r"'total' of shape \(2, 2\), but returned"),
    (lambda: write({"x": {}}), "'x' is no trained leaf"),
    (lambda: write({"w": {"sum": 0}}), r"'w' keeps \['step', 'total'\], not 'sum'"),
    (lambda: write({"w": {"total": 0}}), r"total of 'w': expected shape \(8, 2\), found \(\)"),
    (lambda: write({"w": {"step": 3e9}}), "the step of 'w' must be at most 2147483647"),
    (lambda: optim.read_state(optax.sgd(1), (), PARAMS), "optax_fields="),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_an_error_names_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
