"""What a script's file does not prove is asked for, and what it proves is not."""

import argparse
import copy
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import ema, interop, make_trainer, optim, parity, schedules
from parity_tests.helpers.tiny_run import (
    BATCHES,
    PLAIN,
    Net,
    advanced,
    asked,
    assert_same_end,
    like,
    loss_fn,
)
from parity_tests.interop.runs.test_scripts import adam, cross, imported, load, plain_script, update

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests)")
schedulers = torch.optim.lr_scheduler


def save(path, **parts):
    states = {
        k: one.state_dict() if hasattr(one, "state_dict") else one for k, one in parts.items()
    }
    torch.save(states, path)
    return path


def after(updates, make_optimizer=adam):
    model = Net()
    optimizer = make_optimizer(model)
    for step in range(updates):
        update(model, optimizer, step)
    return model, optimizer


def as_torch(params):
    return interop.to_torch(interop.export_weights(params))


def test_one_error_lists_all_and_ends_in_a_line_to_paste(tmp_path):
    def rate(step):
        return 0.05 / (1 + step)

    model, path = Net(), tmp_path / "run.pt"
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(8):
        if step == 3:
            args = argparse.Namespace(clip=0.5, grad_accum=2, lr=0.05, use_amp=False)
            save(path, model=model, optimizer=optimizer, args=args)
        optimizer.zero_grad()
        for batch in BATCHES[2 * step : 2 * step + 2]:
            (model(batch) / 2).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = rate(step)
        optimizer.step()
    with pytest.raises(interop.MissingFacts) as error:
        interop.import_run(path, loss_fn, like())
    *lines, to_paste = str(error.value).splitlines()
    assert to_paste == "  schedule=..., max_grad_norm=0.5, accumulate=2, dtype=..."
    assert all(text in "".join(lines) for text in ("lr=0.05", "use_amp=False", "clip=0.5"))
    pasted = eval(f"dict({to_paste})")
    assert asked(interop.import_run, path, loss_fn, like(), **pasted) == {"schedule", "dtype"}
    run = interop.import_run(path, loss_fn, like(), **pasted | {"schedule": rate, "dtype": None})
    assert "Assumed" not in str(run)
    assert_same_end(model.state_dict(), as_torch(advanced(*run, BATCHES[6:16]).params))


def test_precision_and_short_windows_are_asked_about_in_full(tmp_path):
    model, optimizer = after(3)
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    assert asked(imported, path, dtype=jnp.float16) == {"autocast", "loss_scale"}
    assert asked(imported, path, accumulate=4, batches_per_epoch=10) == {"reduce"}
    assert imported(path, accumulate=4, batches_per_epoch=12)[0].settings.reduce == "mean"


def test_a_parameter_without_a_gradient_so_far_trains_once_it_gets_one(tmp_path):
    model, path = Net(), tmp_path / "run.pt"
    model.late = torch.nn.Parameter(torch.ones(1))
    start, optimizer = copy.deepcopy(model.state_dict()), torch.optim.AdamW(model.parameters(), 0.1)
    for step in range(8):
        if step == 3:
            save(path, model=model, optimizer=optimizer)
        optimizer.zero_grad()
        (model(BATCHES[step]) + (model.late.square().sum() if step >= 5 else 0)).backward()
        optimizer.step()

    def late_loss(params, batch):
        return loss_fn(params, batch[0]) + batch[1] * (params["late"] ** 2).sum()

    arguments = path, late_loss, like() | {"late": jnp.zeros(1)}
    assert asked(interop.import_run, *arguments, **PLAIN) == {"frozen"}
    run = interop.import_run(*arguments, frozen=None, **PLAIN)
    state = advanced(*run, [(BATCHES[step], float(step >= 5)) for step in range(3, 8)])
    assert_same_end(model.state_dict(), as_torch(state.params), start)


def test_printed_source_trains_only_what_the_optimizer_holds(tmp_path):
    model, optimizer = after(3, lambda model: torch.optim.Adam(model.head.parameters(), 0.1))
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    exec(interop.trainer_source(path, **PLAIN), pasted := {"loss_fn": loss_fn})
    state = advanced(pasted["trainer"], imported(path)[1], BATCHES[3:4])
    update(model, optimizer, 3)
    assert_same_end(model.state_dict(), as_torch(state.params))


def test_names_stay_text(tmp_path):
    weights = {
        name: torch.ones(size, requires_grad=True) for size, name in enumerate(["w*", "w1"], 1)
    }
    groups = [{"params": [weights["w*"]], "weight_decay": 0}, {"params": [weights["w1"]]}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.5)
    sum(weight.sum() for weight in weights.values()).backward()
    optimizer.step()
    path = save(tmp_path / "run.pt", model=weights, optimizer=optimizer, **{"a\x1b[2J": {"b": 1}})
    with pytest.raises(interop.MissingFacts) as error:
        interop.trainer_source(path, **PLAIN)
    facts = PLAIN | {"ignore": ["a\x1b[2J"]}
    params = {name: weight.detach().numpy() for name, weight in weights.items()}
    assert "\x1b" not in f"{error.value}{interop.import_run(path, None, params, **facts)}"
    for source, name in (
        (interop.trainer_source(path, **facts), "optimizer"),
        (parity.port(weights, optimizer).source, "opt"),
    ):
        exec(source, pasted := {"loss_fn": None})
        assert re.search(r" 0\.5 .*\n +w1\n.* 0 .*\n +w\*$", pasted[name].describe(params))


def test_statistics_among_the_parameters_are_asked_about(tmp_path):
    model = torch.nn.BatchNorm1d(4)
    optimizer = adam(model)
    model(torch.tensor(BATCHES[0])).sum().backward()
    optimizer.step()
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer)
    every = {name: x.numpy() for name, x in model.state_dict().items()}
    assert asked(interop.import_run, path, None, every, **PLAIN) == {"buffers"}
    assert "running_mean" in str(interop.import_run(path, None, every, buffers=None, **PLAIN))


def test_each_network_of_a_gan_is_picked_and_written_back(tmp_path):
    nets = {"g": Net(), "d": Net()}
    parts, turns = dict(nets), {"g": BATCHES, "d": BATCHES[20:]}
    for name, rate in (("g", 0.01), ("d", 0.03)):
        parts[f"opt_{name}"] = torch.optim.Adam(nets[name].parameters(), rate)
        parts[f"lr_{name}"] = schedulers.ExponentialLR(parts[f"opt_{name}"], 0.9)
    for step in range(8):
        if step == 4:
            path = save(tmp_path / "run.pt", **parts, step=step)
        for name, net in nets.items():
            parts[f"opt_{name}"].zero_grad()
            net(turns[name][step]).backward()
            parts[f"opt_{name}"].step(), parts[f"lr_{name}"].step()
    assert asked(imported, path) == {"together"}
    original = path
    for name, other in ("gd", "dg"):
        trainer, state = imported(path, ignore=[other, f"opt_{other}"])
        back = tmp_path / f"{name}.pt"
        interop.export_run(back, trainer, advanced(trainer, state, turns[name][4:8]), original)
        original = back
    for name, net in nets.items():
        assert_same_end(net.state_dict(), load(back)[name])
        assert load(back)[f"lr_{name}"]["last_epoch"] == load(back)["step"] == 8


def test_a_second_set_of_weights_is_asked_about(tmp_path):
    model, optimizer = after(3)
    path = save(tmp_path / "run.pt", model=model, teacher=Net(), optimizer=optimizer)
    assert asked(imported, path) == {"ignore"}
    assert_same_end(model.state_dict(), as_torch(imported(path, ignore=["teacher"])[1].params))


@pytest.mark.parametrize("kind", ["PiecewiseLinear", "LRScheduler"])
def test_ignite_s_schedulers_are_asked_about(tmp_path, kind):
    handlers = pytest.importorskip("ignite.handlers")
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    if kind == "LRScheduler":
        scheduler = handlers.LRScheduler(schedulers.ExponentialLR(optimizer, 0.5))
    else:
        scheduler = handlers.PiecewiseLinear(optimizer, "lr", [(0, 0.01), (8, 0.0)])
    rates = []
    for step in range(8):
        if step == 4:
            parts = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
            path = save(tmp_path / "run.pt", **parts, trainer={"iteration": 4, "max_epochs": 1})
        scheduler(None)
        rates.append(optimizer.param_groups[0]["lr"])
        update(model, optimizer, step)
    with pytest.raises(
        interop.MissingFacts, match=r"ignore=\['lr_scheduler', 'trainer'\]"
    ) as error:
        imported(path, schedule=...)
    assert error.value.questions.keys() == {"schedule", "ignore"}
    run = imported(path, schedule=lambda step: jnp.array(rates)[step], ignore=["trainer"])
    assert_same_end(model.state_dict(), as_torch(advanced(*run, BATCHES[4:8]).params))
    assert asked(interop.export_run, tmp_path / "back.pt", *run, path) == {"ignore"}


def test_an_optimizer_that_only_resembles_torch_s_is_asked_about(tmp_path):
    model, optimizer = after(3, lambda model: torch.optim.RMSprop(model.parameters()))
    saved = optimizer.state_dict()
    kept = ("lr", "momentum", "alpha", "eps", "centered", "weight_decay", "params")
    saved["param_groups"] = [{key: saved["param_groups"][0][key] for key in kept}]
    path = save(tmp_path / "run.pt", model=model, optimizer=saved)  # as RMSpropTFLike saves it
    assert asked(imported, path) == {"rule"}
    rule = functools.partial(optim.rmsprop_tf, lr_in_momentum=False)
    assert re.match(
        "rmsprop_tf.*lr_in_momentum=False", repr(imported(path, rule=rule)[0].optimizer)
    )


def test_what_is_no_run_gets_a_true_message(tmp_path):
    torch.save(after(1)[1].state_dict(), tmp_path / "policy.optimizer.pth")
    with pytest.raises(ValueError, match="holds only an optimizer's state"):
        imported(tmp_path / "policy.optimizer.pth")
    (tmp_path / "global_step5").mkdir()
    (tmp_path / "global_step5" / "zero_pp_rank_0_mp_rank_00_optim_states.pt").touch()
    (tmp_path / "trainer_state.json").write_text("{}")
    with pytest.raises(ValueError, match="is DeepSpeed's checkpoint"):
        imported(tmp_path)


def test_a_first_group_at_rate_0_needs_a_schedule_for_each(tmp_path):
    def two_rates(model):
        body = [*model.q.parameters(), *model.k.parameters()]
        return torch.optim.Adam([{"params": body, "lr": 0}, {"params": model.head.parameters()}])

    rates = [0, schedules.constant_lr(1e-3, 1.0)]
    cross(plain_script(two_rates), tmp_path, 8, 16, schedule=rates)
    assert asked(imported, tmp_path / "saved.pt", schedule=rates[1]) == {"schedule"}


def test_a_scheduler_that_is_ahead_has_one_answer(tmp_path):
    model = Net()
    optimizer = adam(model)
    scheduler = schedulers.ExponentialLR(optimizer, 0.5)
    for step in range(10):
        if step not in (2, 3):  # as a scaler skips
            update(model, optimizer, step)
        scheduler.step()
    path = save(tmp_path / "run.pt", model=model, optimizer=optimizer, scheduler=scheduler)
    trainer, state = imported(path)
    port = parity.port(model, optimizer, scheduler, params=state.params)
    by_parts = interop.import_optimizer_state(
        optimizer.state_dict(), port.optimizer, state.params, model, scheduler.state_dict()
    )
    counts = state.opt_state.count, port.state.count, by_parts.count
    assert [*map(int, counts), interop.read_schedules(path)[0].step] == [10] * 4
    assert float(trainer.optimizer.next_lr(state.opt_state)) == pytest.approx(0.02 / 1024)


def test_an_export_moves_each_counter_or_asks(tmp_path):
    torch_ema = pytest.importorskip("torch_ema")
    model = Net()
    optimizer = adam(model)
    scheduler = schedulers.OneCycleLR(optimizer, 0.05, 16)
    average = torch_ema.ExponentialMovingAverage(model.parameters(), 0.9)
    for step in range(12):
        if step == 4:
            counters = {"epoch": 0, "n_iter": 3, "samples_seen": 32, "idx": 77, "best_epoch": 0}
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "ema": average}
            path, back = save(tmp_path / "run.pt", **parts, **counters), tmp_path / "back.pt"
        update(model, optimizer, step)
        scheduler.step(), average.update()
    trainer, start = imported(path)
    state = advanced(trainer, start, BATCHES[4:12])
    assert asked(interop.export_run, back, trainer, state, path) == {"steps_per_epoch", "counters"}
    assert not back.exists()
    facts = {"steps_per_epoch": 4, "counters": {"idx": 5}}
    interop.export_run(back, trainer, state, path, **facts)
    moved = {"epoch": 2, "n_iter": 11, "samples_seen": 96, "idx": 5, "best_epoch": 0}
    assert {key: load(back)[key] for key in counters} == moved
    assert load(back)["ema"]["num_updates"] == 12
    torch.testing.assert_close(load(back)["ema"]["shadow_params"], average.shadow_params)
    in_mid_epoch = advanced(trainer, start, BATCHES[4:6])
    with pytest.raises(interop.MissingFacts, match=r"counters={'epoch': \.\.\.}"):
        interop.export_run(back, trainer, in_mid_epoch, path, **facts)


def test_an_average_survives_in_a_state_whose_step_was_not_set():
    model, optimizer = after(40)
    params = interop.import_weights(model.state_dict(), like())
    decay = ema.decay_schedule(0.999, warmup="ratio")
    trainer = make_trainer(loss_fn, optim.adam(0.02), ema_decay=decay)
    state = trainer.init(params)
    state = state._replace(
        opt_state=interop.import_optimizer_state(
            optimizer.state_dict(), trainer.optimizer, params, model
        ),
        ema=interop.import_ema(Net().state_dict(), state.ema),
    )
    stepped = advanced(trainer, state, BATCHES[:1])
    expected = ema.update(state.ema, stepped.params, 41 / 50)
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-6), stepped.ema, expected)
