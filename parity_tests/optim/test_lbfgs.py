"""L-BFGS against torch's, in float64: in float32, rounding soon changes a search's trials."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

torch = pytest.importorskip("torch")
pytest.importorskip("hypothesis")

from hypothesis import assume, given
from hypothesis import strategies as st

from functrain import checkpoint, interop, make_trainer, optim, parity, schedules
from parity_tests.helpers import packed_model, tiny_run
from parity_tests.helpers.generated import effort
from parity_tests.helpers.tiny_run import Net, loss_fn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests)"),
]
in_float64 = pytest.mark.parametrize("dtype", ["float64"], indirect=True)

WOLFE = {"line_search_fn": "strong_wolfe"}
BATCHES = tiny_run.BATCHES.astype(np.float64)


def like():
    return jax.tree.map(lambda leaf: leaf.update(dtype=np.float64), tiny_run.like())


def torch_step(optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value.detach()

    return float(optimizer.step(closure))


def counts(optimizer):
    state = optimizer.state_dict()["state"][0]
    return state["n_iter"], state["func_evals"]


def test_torch_s_names_and_defaults():
    def defaults(function):
        parameters = inspect.signature(function).parameters
        return {key: p.default for key, p in parameters.items() if key != "params"}

    assert defaults(optim.lbfgs) == defaults(torch.optim.LBFGS)


@in_float64
@pytest.mark.parametrize(
    ("options", "trainer_options"),
    [
        ({"lr": 0.3, "max_iter": 4}, {"microbatches": 2}),
        ({"max_iter": 4, "max_eval": 9, "history_size": 3, **WOLFE}, {"frozen": "k.bias"}),
    ],
)
def test_a_small_network_in_the_trainer(device, dtype, options, trainer_options):
    model = Net().double()
    model.k.bias.requires_grad = "frozen" not in trainer_options
    optimizer = torch.optim.LBFGS(model.parameters(), **options)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    rate = schedules.exponential_lr(options.get("lr", 1.0), 0.9)
    trainer = make_trainer(loss_fn, optim.lbfgs(**{**options, "lr": rate}), **trainer_options)
    start = device.fetch_torch(model.state_dict())
    state = trainer.init(device.put(interop.import_weights(start, like())))
    step, ours, theirs = jax.jit(trainer.step, donate_argnums=0), [], []
    for _ in range(4):
        state, metrics = step(state, BATCHES[0])
        loss = torch_step(optimizer, lambda: model(BATCHES[0]))
        scheduler.step()
        assert metrics["loss"] == pytest.approx(loss, rel=1e-11)
        assert (state.opt_state.n_iter, state.opt_state.func_evals) == counts(optimizer)
        ours.append(interop.export_weights(state.params))
        theirs.append(device.fetch_torch(model.state_dict()))
    device.assert_same_path(ours, theirs, start, "float64")


def landscape(xp, x, y, bumps):
    """A curved valley, with ripples that give a line search brackets of every kind."""
    valley = ((1 - x) ** 2).sum() + 3 * ((y - x**2) ** 2).sum()
    return valley + bumps * xp.sin(5 * x * y).sum()


def landscape_loss(params, bumps):
    return landscape(jnp, params["x"], params["y"], bumps)


def step_on_landscape(opt, params, state, bumps):
    value, grads = jax.value_and_grad(landscape_loss)(params, bumps)
    return opt.step(grads, state, params, value=value, value_fn=landscape_loss, bumps=bumps)


@jax.jit(static_argnums=0)
def two_steps(fixed, numbers, params, bumps):
    opt = optim.lbfgs(**dict(fixed), **numbers)
    start = params, opt.init(params)
    return jax.lax.scan(lambda c, _: (step_on_landscape(opt, *c, bumps), None), start, length=2)[0]


FIXED = [
    {"max_iter": 3, "history_size": 2},
    {"max_iter": 3, "max_eval": 12, "history_size": 2, **WOLFE},
    {"max_iter": 2, "max_eval": 3, **WOLFE},
]
NUMBERS = {
    "lr": st.sampled_from([1.0, 1e-3, 0.05, 0.5, 4.0, 30.0]),
    "tolerance_grad": st.sampled_from([1e-7, 0.0, 0.5, 5.0]),
    "tolerance_change": st.sampled_from([1e-9, 0.0, 1e-3, 0.1]),
}


@in_float64
@pytest.mark.parametrize("fixed", FIXED, ids=["plain", "search", "few evaluations"])
@effort(60, 200)
@given(numbers=st.fixed_dictionaries(NUMBERS), bumps=st.floats(0, 2), seed=st.integers(0, 1000))
def test_generated(device, dtype, fixed, numbers, bumps, seed):
    start = dict(zip("yx", np.random.default_rng(seed).normal(size=(2, 2)), strict=True))

    def in_torch(nudge):
        params = {
            name: device.tensor(x * (1 + nudge)).requires_grad_() for name, x in start.items()
        }
        optimizer = torch.optim.LBFGS(params.values(), **fixed, **numbers)
        for _ in range(2):
            torch_step(optimizer, lambda: landscape(torch, params["x"], params["y"], bumps))
        return device.fetch_torch(params), counts(optimizer)

    def size(step, leaf):
        return np.abs([start[leaf], theirs[leaf]]).max()

    def is_close(params, their_counts):
        shares = [np.abs(params[name] - theirs[name]).max() / size(0, name) for name in start]
        return max(shares) < 1e-12 and their_counts == expected_counts

    params, state = two_steps(tuple(fixed.items()), numbers, device.put(start), bumps)
    ours, our_counts = device.fetch(params), (state.n_iter, state.func_evals)
    theirs, expected_counts = in_torch(0)
    # Rounding may decide a trial. A case counts if torch agrees with itself after nudges.
    if not is_close(ours, our_counts):
        assume(all(is_close(*in_torch(bits * 2.0**-52)) for bits in range(-8, 9)))
    assert our_counts == expected_counts
    device.assert_within([ours], [theirs], "generated float64", size)


@in_float64
def test_a_search_from_a_rate_of_0_stays_where_it_is(device, dtype):
    start = device.put({"x": np.zeros(2), "y": np.ones(2)})
    numbers = {"lr": 0.0, "tolerance_grad": 0.0, "tolerance_change": 0.0}
    params, state = two_steps(tuple(FIXED[1].items()), numbers, start, 1.0)
    jax.tree.map(np.testing.assert_array_equal, params, start)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@in_float64
def test_a_run_there_and_back(dtype, tmp_path):
    def script(batches, resume=None):
        model = Net().double()
        model.k.bias.requires_grad = False
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, history_size=4, **WOLFE)
        parts = {"model": model, "optimizer": optimizer}
        for key, saved in (torch.load(resume) if resume else {}).items():
            parts[key].load_state_dict(saved)
        for batch in batches:
            torch_step(optimizer, lambda batch=batch: model(batch))
        return {key: part.state_dict() for key, part in parts.items()}

    batches, original, back = [BATCHES[0]] * 9, tmp_path / "original", tmp_path / "back"
    torch.save(script(batches[:2]), original)
    assert "optim.lbfgs(" in interop.trainer_source(original, **tiny_run.PLAIN)
    with pytest.raises(ValueError, match=r"(?s)Pass frozen=.*k.bias"):
        interop.import_run(original, loss_fn, like(), **tiny_run.PLAIN)
    trainer, state = interop.import_run(
        original, loss_fn, like(), frozen="k.bias", **tiny_run.PLAIN
    )
    checkpoint.save(tmp_path / "ours", state)
    state = tiny_run.advanced(trainer, checkpoint.load(tmp_path / "ours", state), batches[2:7])
    assert (state.opt_state.pairs, state.opt_state.next_pair != 0) == (4, True)
    interop.export_run(back, trainer, state, original)
    unbroken, resumed = script(batches), script(batches[7:], back)
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=1e-10)
    for key in ("n_iter", "func_evals"):
        assert resumed["optimizer"]["state"][0][key] == unbroken["optimizer"]["state"][0][key]


@in_float64
def test_two_recorded_runs_are_compared(dtype, tmp_path):
    model, options = Net().double(), {"lr": 0.3, "max_iter": 4}
    trainer = make_trainer(loss_fn, optim.lbfgs(**options))
    state = trainer.init(interop.import_weights(model.state_dict(), like()))
    with parity.record_jax(tmp_path / "jax") as recorder:
        for _ in range(2):
            state, _ = recorder.step(trainer, state, BATCHES[0])
    optimizer = torch.optim.LBFGS(model.parameters(), **options)
    with parity.record_torch(tmp_path / "torch", model, optimizer):
        for _ in range(2):
            torch_step(optimizer, lambda: model(BATCHES[0]))
    parity.compare(tmp_path / "torch", tmp_path / "jax").assert_ok()


def test_stacked_and_packed_layers_cross_both_ways():
    model = packed_model.torch_model(2)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=4, history_size=2)
    torch_step(optimizer, lambda: sum((p**4 + p).sum() for p in model.parameters()))
    saved = model.state_dict()
    mapping = interop.resolve_mapping(
        packed_model.template(2), packed_model.MAPPING, state_dict=saved
    )
    params = interop.import_weights(saved, packed_model.template(2), mapping)
    port = parity.port(model, optimizer, params=params, mapping=packed_model.MAPPING)
    # The loss is the same function of each weight, so its gradient tells where each one went.
    before = jax.tree.map(lambda p, d: p - port.state.t * d, params, port.state.d)
    expected = jax.tree.map(lambda p: 4 * p**3 + 1, before)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5),
        port.state.prev_flat_grad,
        expected,
    )
    order = packed_model.order(model)
    exported = interop.export_optimizer_state(port.state, port.optimizer, params, order, mapping)
    theirs = optimizer.state_dict()
    assert exported["param_groups"] == theirs["param_groups"]
    del theirs["state"][0]["al"]  # torch's scratch space
    for key, value in theirs["state"][0].items():
        found = interop.to_torch(exported["state"][0])[key]
        torch.testing.assert_close(torch.tensor(found) if key == "H_diag" else found, value)


START = {"x": np.linspace(-1, 1, 4, dtype=np.float32), "y": np.ones(4, np.float32)}
SHORT = {"max_iter": 3, "max_eval": 9, "history_size": 2, **WOLFE}


@pytest.fixture(scope="module")
def plain_step():
    """Without jit, and through optax's contract."""
    opt, (value, grads) = optim.lbfgs(**SHORT), jax.value_and_grad(landscape_loss)(START, 0.0)
    keywords = {"value": value, "grad": grads, "value_fn": lambda p: landscape_loss(p, 0.0)}
    updates, _ = optax.chain(opt).update(grads, (opt.init(START),), START, **keywords)
    params = optax.apply_updates(START, updates)
    assert landscape_loss(params, 0.0) < value / 2
    return params


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


def test_the_state_of_an_nnx_optimizer_is_exported():
    nnx = pytest.importorskip("flax.nnx")
    model, opt = nnx.Dict(jax.tree.map(nnx.Param, START)), optim.lbfgs(**SHORT)
    params = nnx.as_pure(nnx.state(model))
    _, state = jax.jit(step_on_landscape, static_argnums=0)(opt, params, opt.init(params), 0.0)
    holder = nnx.Optimizer(model, opt, wrt=nnx.Param)
    nnx.update(holder.opt_state, nnx.state(state))
    boxed, plain = (
        interop.export_optimizer_state(given, opt, model, ["x", "y"])["state"][0]
        for given in (holder.opt_state, state)
    )
    assert plain["n_iter"] == 3
    jax.tree.map(np.testing.assert_array_equal, boxed, plain)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_state_follows_its_parameter(plain_step, axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,), devices=jax.devices("cpu")[:2])
    opt, params = optim.lbfgs(**SHORT), jax.device_put(START, NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh if axis_type == AxisType.Explicit else None):
        state = opt.init(params)
        result = jax.jit(step_on_landscape, static_argnums=0)(opt, params, state, 0.0)
    assert_close(result[0], plain_step)
    assert state.old_dirs["x"].sharding.is_equivalent_to(NamedSharding(mesh, P(None, "x")), 2)
    for new, old in zip(jax.tree.leaves(result), jax.tree.leaves((params, state)), strict=True):
        assert new.sharding.is_equivalent_to(old.sharding, old.ndim)
        assert (new.dtype, new.weak_type) == (old.dtype, old.weak_type)


def test_in_wrappers_and_under_vmap(plain_step):
    opt = optim.lbfgs(schedules.reduce_lr_on_plateau(1.0), **SHORT)
    opt = optim.skip_nonfinite(optim.master_weights(optim.freeze(opt, "y", until=0)))
    sweep = jax.vmap(lambda bumps: step_on_landscape(opt, START, opt.init(START), bumps))
    params, state = jax.jit(sweep)(jnp.array([0.0, jnp.nan]))
    assert_close(jax.tree.map(lambda x: x[0], params), plain_step)
    assert_close(jax.tree.map(lambda x: x[1], params), START)
    assert state.inner.inner.inner.inner.func_evals[1] == 0


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda opt: optim.clipped(opt, 1.0), "clipped"),
        (lambda opt: optim.accumulate(optim.master_weights(opt), 2), "accumulate"),
        (lambda opt: optim.groups({"x": ("x", opt)}, optim.sgd()), "groups"),
        (lambda opt: make_trainer(loss_fn, opt, max_grad_norm=1.0), "max_grad_norm"),
        (lambda opt: make_trainer(loss_fn, opt, loss_scale=8.0), "loss_scale"),
        (lambda opt: make_trainer(loss_fn, opt, accumulate=2), "accumulate"),
        (lambda opt: make_trainer(loss_fn, opt, has_buffers=True), "has_buffers"),
        (lambda opt: parity.replay("no trace", opt), "replay"),
        (lambda opt: opt.step(START, opt.init(START), START), "value_fn="),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(build, named):
    with pytest.raises((TypeError, ValueError), match=f"lbfgs .*{named}"):
        build(optim.lbfgs(history_size=1))


@pytest.mark.parametrize(
    ("theirs", "ours"), [("LBFGS", optim.sgd()), ("LBFGS", optax.sgd(1.0)), ("SGD", optim.lbfgs())]
)
def test_its_state_goes_to_no_other_rule(theirs, ours):
    saved = getattr(torch.optim, theirs)([torch.zeros(4), torch.zeros(4)]).state_dict()
    with pytest.raises(ValueError, match=r"line_search_fn|only optim\.lbfgs"):
        interop.import_optimizer_state(saved, ours, START, ["x", "y"], optax_fields={})
