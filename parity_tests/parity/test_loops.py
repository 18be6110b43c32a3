"""Loops in which a step is not one call: accumulation, epochs, and other libraries' averages."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import make_trainer, optim, parity, schedules
from functrain.parity._trace import Trace
from parity_tests.helpers.small_loops import (
    RATE,
    Original,
    batches,
    jax_loss,
    new_model,
    params_of,
    torch_loss,
)

ADAMW = optim.adamw(RATE, weight_decay=0.1)
WINDOWED = make_trainer(jax_loss, ADAMW, max_grad_norm=0.5, ema_decay=0.9, accumulate=2)
CLIPPED = Original(clip=0.5, passes=2, ema=0.9)


def halves(original):
    for batch in original.batches():
        for rows in np.split(np.arange(16), 2):
            yield {**batch, "x": batch["x"][rows], "y": batch["y"][rows]}


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("torch")
    CLIPPED.run(path)
    return path


def record(path, trainer, skip=0, **recording):
    """The first `skip` calls are made before the recording starts."""
    state, calls = trainer.init(params_of(new_model())), list(halves(CLIPPED))
    for name, part in (("before", calls[:skip]), ("trace", calls[skip:])):
        with parity.record_jax(path / name, **recording) as recorder:
            for batch in part:
                state, _ = recorder.step(trainer, state, batch)
    return path / "trace"


INSIDE = make_trainer(jax_loss, optim.accumulate(optim.clipped(ADAMW, 0.5), 2))


@pytest.mark.parametrize("trainer", [WINDOWED, INSIDE], ids=["trainer", "optimizer"])
@pytest.mark.parametrize("skip", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_window_is_one_step(trace, tmp_path, trainer, skip):
    ours = record(tmp_path, trainer, skip)
    for report in (parity.compare(trace, ours), parity.replay(ours, optim.clipped(ADAMW, 0.5))):
        assert (report.ok, report.steps) == (True, 6), report
    errors = parity.compare(trace, ours).errors
    assert list(errors["loss"]) == list(range(skip, 6))
    assert ("ema" in errors) == (trainer is WINDOWED)


@pytest.mark.slow
def test_a_clip_of_each_call_is_not_blamed_on_the_model(trace, tmp_path):
    trainer = make_trainer(jax_loss, optim.accumulate(ADAMW, 2), max_grad_norm=0.5)
    report = parity.compare(trace, record(tmp_path, trainer))
    assert (report.step, report.quantity) == (0, "optimizer state")


@pytest.mark.slow
def test_a_sum_in_place_of_the_mean_is_named(trace, tmp_path):
    trainer = make_trainer(jax_loss, optim.accumulate(ADAMW, 2, "sum"))
    Original(passes=2).run(tmp_path / "torch")
    report = parity.compare(tmp_path / "torch", record(tmp_path, trainer))
    assert "a sum in place of a mean" in report.cause


@pytest.mark.slow
def test_groups_with_their_own_windows_and_a_flush(tmp_path):
    slow = optim.accumulate(optim.sgd(0.5), 2)
    for name, opt in (
        ("groups", optim.groups({"slow": ("a", slow)}, optim.sgd(0.5))),
        ("one", slow),
    ):
        params = {"a": np.float32(0), "b": np.float32(0)}
        state, step = opt.init(params), jax.jit(opt.step)
        with parity.record_jax(tmp_path / name) as recorder:
            for call in range(5):
                grads = dict.fromkeys(params, np.float32(call))
                after, new_state = step(grads, state, params)
                recorder.add((params, after), grads, optimizer=opt, opt_state=(state, new_state))
                params, state = opt.flush(new_state, after) if call == 2 else (after, new_state)
        parity.replay(tmp_path / name, opt).assert_ok()
    assert [(step.number, step.grads["a"]) for step in Trace(tmp_path / "one")] == [
        (0, 0.5),
        (2, 3.5),
    ]
    assert [len(step.weights) for step in Trace(tmp_path / "groups")] == [1, 2, 1, 1, 2]


@pytest.mark.parametrize("has_scheduler", [True, False])
@pytest.mark.parametrize("rule", ["Adam", "SGD"])
def test_a_recording_from_the_middle_of_an_epoch(tmp_path, rule, has_scheduler):
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = getattr(torch.optim, rule)(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def train(updates):
        for update in updates:
            model(torch.ones(2)).backward()
            optimizer.step()
            if update % 3 == 2:
                scheduler.step()

    def port(length):
        rate = schedules.per_epoch(schedules.exponential_lr(0.1, 0.5), length)
        return getattr(optim, rule.lower())(rate)

    train(range(7))
    told = {"scheduler": scheduler} if has_scheduler else {"first_step": 7}
    with parity.record_torch(tmp_path, model, optimizer, **told):
        train(range(7, 14))
    parity.replay(tmp_path, port(3)).assert_ok()
    assert parity.replay(tmp_path, port(4)).quantity == "rate"

    train(range(14, 15))
    told = {"scheduler": scheduler} if has_scheduler else {"first_step": 15}
    with parity.record_torch(tmp_path, model, optimizer, overwrite=True, **told):
        train(range(15, 17))  # no epoch ends
    if rule == "SGD" and has_scheduler:
        with pytest.raises(ValueError, match=r"does not prove which update .* first_step="):
            parity.replay(tmp_path, port(3))
    else:
        parity.replay(tmp_path, port(3)).assert_ok()


def test_a_trainer_of_an_equinox_module_is_recorded(tmp_path):
    mlp = pytest.importorskip("equinox").nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    trainer = make_trainer(lambda mlp, x: mlp(x).sum(), optim.sgd(0.1))
    state = trainer.init(mlp)
    with parity.record_jax(tmp_path) as recorder:
        for _ in range(2):
            state, _ = recorder.step(trainer, state, np.ones(2, np.float32))
    assert state.params.activation is mlp.activation
    np.testing.assert_allclose(state.params.layers[1].bias, mlp.layers[1].bias - 0.2, rtol=1e-6)
    report = parity.replay(tmp_path, trainer.optimizer)
    assert (report.ok, report.steps, len(report.leaf_errors["weights"])) == (True, 2, 4)


def diffusers_average(model):
    average = pytest.importorskip("diffusers").EMAModel(model.parameters(), 0.9)
    return average, lambda: average.step(model.parameters()), lambda: average.shadow_params[0]


def timm_average(model):
    average = pytest.importorskip("timm.utils").ModelEmaV3(model, 0.9)
    return average, lambda: average.update(model), lambda: average.module.fc1.weight


@pytest.mark.slow
@pytest.mark.parametrize("build", [diffusers_average, timm_average])
def test_the_averages_of_other_libraries(tmp_path, build):
    model, seen = new_model(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average, update, first = build(model)
    with parity.record_torch(tmp_path, model, optimizer, ema=average):
        for batch in batches(steps=3):
            torch_loss(model, batch).backward()
            optimizer.step()
            update()
            seen.append(first().detach().clone())
    np.testing.assert_array_equal([step.ema["fc1.weight"] for step in Trace(tmp_path)], seen)
    report = parity.compare(tmp_path, tmp_path)
    assert (report.ok, len(report.leaf_errors["ema"])) == (True, 5)
