"""A script's own dict: each loop is written as its origin has it, and resumes with its own code."""

import argparse
import copy
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import cli, devices, ema, interop, optim, precision, schedules
from parity_tests.helpers.tiny_run import (
    BATCHES,
    PLAIN,
    Net,
    advanced,
    asked,
    assert_at_step,
    assert_same_end,
    decay_groups,
    like,
    loss_fn,
)
from parity_tests.reference.hf_adamw import HFAdamW

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests)")
schedulers = torch.optim.lr_scheduler


def load(path):
    return torch.load(path, weights_only=False)


def update(model, optimizer, step, clip=math.inf):
    optimizer.zero_grad()
    model(BATCHES[step]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()


def set_rate(optimizer, rate):
    for group in optimizer.param_groups:
        group["lr"] = rate


def imported(path, *mapping, **keywords):
    return interop.import_run(path, loss_fn, like(), *mapping, **PLAIN | keywords)


def cross(script, tmp_path, first, last, facts=PLAIN, **keywords):
    """`script(path, resume)` saves at `first`, and returns its trained state_dicts."""
    saved, back = tmp_path / "saved.pt", tmp_path / "back.pt"
    unbroken = script(saved, None)
    trainer, state = run = interop.import_run(saved, loss_fn, like(), **facts | keywords)
    interop.export_run(back, trainer, advanced(trainer, state, BATCHES[first:last]), saved)
    assert_at_step(back, last, steps_per_epoch=keywords.get("steps_per_epoch"))
    for theirs, ours in zip(unbroken, script(tmp_path / "unused.pt", back), strict=True):
        assert_same_end(theirs, ours)
    return run


def torchvision_script(path, resume):
    args = argparse.Namespace(
        opt="sgd", epochs=5, batch_size=8, world_size=1, lr_warmup_epochs=1, clip_grad_norm=2.0,
        model_ema_decay=0.9, model_ema_steps=2, amp=False,
    )  # fmt: skip
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=1e-2)
    pieces = [
        schedulers.LinearLR(optimizer, 0.1, total_iters=1),
        schedulers.StepLR(optimizer, 1, 0.7),
    ]
    scheduler = schedulers.SequentialLR(optimizer, pieces, [1])
    weight = (1 - args.model_ema_decay) * args.batch_size * args.model_ema_steps / args.epochs
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda a, b, _: a.lerp(b, weight))
    parts = {
        "model": model,
        "optimizer": optimizer,
        "lr_scheduler": scheduler,
        "model_ema": average,
    }
    first = 0
    if resume:
        saved = load(resume)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        assert isinstance(saved["args"], argparse.Namespace)
        first = saved["epoch"] + 1
    for epoch in range(first, args.epochs):
        for index in range(4):
            update(model, optimizer, 4 * epoch + index, args.clip_grad_norm)
            if index % args.model_ema_steps == 0:
                average.update_parameters(model)
                if epoch < args.lr_warmup_epochs:
                    average.n_averaged.fill_(0)
        scheduler.step()
        if epoch == 0:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "epoch": epoch, "args": args}, path)
    return model.state_dict(), average.module.state_dict()


def test_torchvision(tmp_path):
    cross(torchvision_script, tmp_path, 4, 12, {}, steps_per_epoch=4)
    with pytest.raises(ValueError, match="Pass steps_per_epoch="):  # SGD counts no updates
        interop.import_run(tmp_path / "saved.pt", loss_fn, like())


@pytest.mark.parametrize(("saved_at", "late"), [(2, 0), (6, 0), (6, 1)])
def test_nanogpt(tmp_path, saved_at, late):
    """With `late`, the file holds the last rate and not the next."""
    config = {"learning_rate": 0.05, "warmup_iters": 4, "lr_decay_iters": 12, "min_lr": 0.005}
    config |= {
        "grad_clip": 1.0,
        "gradient_accumulation_steps": 1,
        "dtype": "bfloat16",
        "device": "cpu",
    }

    def rate(step):
        if step < 4:
            return 0.05 * (step + 1) / 5
        return 0.005 + 0.045 * (1 + math.cos(math.pi * min((step - 4) / 8, 1))) / 2

    def script(path, resume):
        model, first = Net(), 0
        optimizer = torch.optim.AdamW(decay_groups(model), 0.05, (0.9, 0.95), weight_decay=0.1)
        if resume:
            saved = load(resume)
            model.load_state_dict(
                {k.removeprefix("_orig_mod."): v for k, v in saved["model"].items()}
            )
            optimizer.load_state_dict(saved["optimizer"])
            first = saved["iter_num"]
        for step in range(first, 15):
            set_rate(optimizer, rate(step - late))
            if step == saved_at:
                weights = {f"_orig_mod.{k}": v for k, v in model.state_dict().items()}
                saved = {"model": weights, "optimizer": optimizer.state_dict(), "iter_num": step}
                torch.save({**saved, "best_val_loss": torch.tensor(1.0), "config": config}, path)
            set_rate(optimizer, rate(step))
            update(model, optimizer, step, 1.0)
        return [model.state_dict()]

    run = cross(script, tmp_path, saved_at, 10, {})
    assert "Not used:\n  best_val_loss" in str(run)


def plain_script(make_optimizer, make_scheduler=None, *, every=1, extra=dict, scaler=None):
    """Saves after 8 updates. The scheduler steps after each `every` of them."""

    def script(path, resume):
        model = Net()
        parts = {"net": model, "opt": make_optimizer(model)}
        if make_scheduler:
            parts["sched"] = make_scheduler(parts["opt"])
        first = 0
        if resume:
            for name, part in parts.items():
                part.load_state_dict(load(resume)[name])
            first = 16
        for step in range(first, 20):
            if step == 8:
                torch.save({**{k: part.state_dict() for k, part in parts.items()}, **extra()}, path)
            update(model, parts["opt"], step)
            if make_scheduler and (step + 1) % every == 0:
                parts["sched"].step()
        return [model.state_dict()]

    return script


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.02)


def by_layer(model):
    body = [*model.q.parameters(), *model.k.parameters()]
    groups = [{"params": model.head.parameters(), "lr": 0.1}, {"params": body}]
    return torch.optim.NAdam(groups, 0.01)


SCHEDULERS = {
    "MultiStepLR": lambda o: schedulers.MultiStepLR(o, [5, 11, 11, 18], 0.5),
    "WarmRestarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3, 2),
    "CyclicLR": lambda o: schedulers.CyclicLR(o, 0.01, 0.05, 3, mode="triangular2"),
    "PolynomialLR": lambda o: schedulers.PolynomialLR(o, 25, 2.0),
    "SWALR": lambda o: torch.optim.swa_utils.SWALR(o, 0.005, 14),
    "Chained": lambda o: schedulers.ChainedScheduler(
        [schedulers.ConstantLR(o, 0.5, 10), schedulers.ExponentialLR(o, 0.9)]
    ),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_scheduler_is_known_by_its_state(tmp_path, scheduler):
    cross(plain_script(by_layer, SCHEDULERS[scheduler]), tmp_path, 8, 16)


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "RAdam", "RMSprop", "Rprop"]
)
def test_an_optimizer_is_known_by_its_state(tmp_path, name):
    cross(
        plain_script(lambda model: getattr(torch.optim, name)(model.parameters(), 0.05)),
        tmp_path,
        8,
        16,
    )


def test_a_scheduler_that_counts_epochs(tmp_path):
    script = plain_script(
        adam, lambda o: schedulers.StepLR(o, 1, 0.5), every=4, extra=lambda: {"epoch": 1}
    )
    run = cross(script, tmp_path, 8, 16)
    assert re.search(r"steps per epoch +from the counts of updates and epochs\s+4", str(run))
    assert (
        load(tmp_path / "back.pt")["epoch"],
        load(tmp_path / "back.pt")["sched"]["last_epoch"],
    ) == (3, 4)


def test_a_clock_that_the_file_leaves_open_is_named(tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.05, 0.9)

    path, halving = tmp_path / "saved.pt", lambda o: schedulers.StepLR(o, 1, 0.5)
    plain_script(sgd, halving, every=4)(path, None)
    assert asked(imported, path) == {"steps_per_epoch"}
    assert int(imported(path, steps_per_epoch=4)[1].step) == 8
    assert int(imported(path, scheduler_every=1)[1].step) == 2
    plain_script(sgd, halving, every=4, extra=lambda: {"step": 2})(path, None)  # it counts epochs
    assert asked(imported, path) == {"steps_per_epoch"}
    trainer, state = imported(path, steps_per_epoch=4)
    interop.export_run(tmp_path / "back.pt", trainer, advanced(trainer, state, BATCHES[:8]), path)
    assert load(tmp_path / "back.pt")["step"] == 4

    plain_script(adam, halving, every=3)(path, None)
    assert asked(imported, path) == {"steps_per_epoch"}
    assert asked(imported, path, steps_per_epoch=5) == {"scheduler_every"}
    with pytest.raises(ValueError, match="does not step once in 9 updates"):
        imported(path, scheduler_every=9)
    cross(plain_script(adam, halving, every=3), tmp_path, 8, 16, scheduler_every=3)


def test_dpr_s_function_is_asked_for(tmp_path):
    def warm_up(optimizer):
        return schedulers.LambdaLR(
            optimizer, lambda step: step / 4 if step < 4 else (24 - step) / 20
        )

    def hf_adamw(model):
        return HFAdamW(decay_groups(model), 0.02, weight_decay=0.1)

    script = plain_script(hf_adamw, warm_up, extra=lambda: {"encoder_params": {}})
    cross(script, tmp_path, 8, 16, schedule=schedules.linear_warmup_decay(0.02, 4, 24))
    with pytest.raises(ValueError, match=r"(?s)Pass schedule=.*LambdaLR.*began at 0.02"):
        imported(tmp_path / "saved.pt")
    with pytest.warns(UserWarning, match="lr is 0.016 there and 0.02 here"):
        imported(tmp_path / "saved.pt", schedule=lambda step: 0.02)
    source = interop.trainer_source(tmp_path / "saved.pt", **PLAIN | {"schedule": "my_rate"})
    assert "optim.hf_adamw(my_rate" in source.replace("\n    ", "")


def test_a_plateau_s_counters_cross_both_ways(tmp_path):
    def metric(step):
        return max(10.0 - step, 4.0)

    def script(path, resume):
        model = Net()
        optimizer = by_layer(model)
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=2, cooldown=2)
        parts = {"model": model, "optimizer": optimizer, "scheduler": plateau}
        for name, part in parts.items() if resume else ():
            part.load_state_dict(load(resume)[name])
        for step in range(16 if resume else 0, 24):
            if step == 8:
                torch.save({name: part.state_dict() for name, part in parts.items()}, path)
            update(model, optimizer, step)
            plateau.step(metric(step))
        return model.state_dict()

    saved, back = tmp_path / "saved.pt", tmp_path / "back.pt"
    unbroken = script(saved, None)
    trainer, state = imported(saved)
    step = jax.jit(lambda s, x, m: schedules.update_plateau(trainer.step(s, x)[0], m))
    for number in range(8, 16):
        state = step(state, BATCHES[number], metric(number))
    interop.export_run(back, trainer, state, saved)
    assert load(back)["scheduler"]["cooldown_counter"] == 1
    assert_same_end(unbroken, script(None, back))


def test_a_scaler_with_skipped_steps_and_a_copy_as_average(tmp_path):
    batches = BATCHES.copy()
    batches[[2, 10, 17]] = np.inf

    def script(path, resume):
        model, scaler = Net(), torch.amp.GradScaler("cpu", 8.0, growth_interval=3)
        optimizer, average = adam(model), copy.deepcopy(model)
        parts = {"model": model, "ema": average, "optimizer": optimizer, "scaler": scaler}
        parts["scheduler"] = schedulers.CosineAnnealingLR(optimizer, 25)
        for name, part in parts.items() if resume else ():
            part.load_state_dict(load(resume)[name])
        for step in range(load(resume)["step"] if resume else 0, 20):
            if step == 8:
                torch.save(
                    {"step": step, **{k: part.state_dict() for k, part in parts.items()}}, path
                )
            optimizer.zero_grad()
            scaler.scale(model(batches[step])).backward()
            scaler.step(optimizer), scaler.update(), parts["scheduler"].step()
            for old, new in zip(average.parameters(), model.parameters(), strict=True):
                old.data.lerp_(new.data, 1 - min(0.9, (1 + step) / (10 + step)) if step else 1)
        return model.state_dict(), average.state_dict(), scaler.state_dict()

    saved, back = tmp_path / "saved.pt", tmp_path / "back.pt"
    unbroken = script(saved, None)
    decay = ema.decay_schedule(0.9, warmup="ratio")
    trainer, state = imported(saved, ema_decay=decay)
    assert (int(state.step), int(state.skipped_steps)) == (8, 1)
    interop.export_run(back, trainer, advanced(trainer, state, batches[8:16]), saved)
    resumed = script(None, back)
    assert_same_end(unbroken[0], resumed[0])
    assert_same_end(unbroken[1], resumed[1])
    assert unbroken[2] == resumed[2]
    assert "Not used:\n  ema" in str(imported(saved, ignore=["ema"]))
    assert asked(interop.export_run, back, *imported(saved, ema_decay=None), saved) == {"ignore"}


def test_anigen_s_files_with_one_flat_master(tmp_path):
    class LinearWarmup(schedulers.LRScheduler):
        def __init__(self, optimizer):
            self.warmup_steps = 18
            super().__init__(optimizer)

        def get_lr(self):
            return [lr * min((self.last_epoch + 1) / self.warmup_steps, 1) for lr in self.base_lrs]

    def script(paths, resume):
        model, first, log_scale = Net(), 0, 10.0
        if resume:
            model.load_state_dict(load(resume["denoiser"]))
        master = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(model.parameters()))
        optimizer = torch.optim.AdamW([master], 0.05, weight_decay=0.0)
        parts = {"optimizer": optimizer, "lr_scheduler": LinearWarmup(optimizer)}
        if resume:
            misc = load(resume["misc"])
            first, log_scale = misc["step"], misc["log_scale"]
            for name, part in parts.items():
                part.load_state_dict(misc[name])
        for step in range(first, 20):
            if step == 8:
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "step": step, "log_scale": log_scale}, paths["misc"])
                torch.save(model.state_dict(), paths["denoiser"])
            grads = torch.autograd.grad(model(BATCHES[step]), list(model.parameters()))
            master.grad = torch.nn.utils.parameters_to_vector(grads)
            optimizer.step(), parts["lr_scheduler"].step()
            torch.nn.utils.vector_to_parameters(master.detach().clone(), model.parameters())
            log_scale += 1e-3
        return model.state_dict(), log_scale

    saved, back = ({n: tmp_path / f"{n}_{at}.pt" for n in ("denoiser", "misc")} for at in (8, 16))
    unbroken = script(saved, None)
    assert asked(imported, saved) == {"loss_scale", "advance_on_skip"}
    scale = precision.LogScale(load(saved["misc"])["log_scale"])
    trainer, state = imported(saved, loss_scale=scale, advance_on_skip=True)
    interop.export_run(back, trainer, advanced(trainer, state, BATCHES[8:16]), saved)
    resumed = script(None, back)
    assert_same_end(unbroken[0], resumed[0])
    assert resumed[1] == pytest.approx(unbroken[1])


def test_frozen_parameters_stay_frozen(tmp_path):
    def without_q(model):
        model.q.requires_grad_(False)
        return torch.optim.AdamW(
            [(n, p) for n, p in model.named_parameters() if p.requires_grad], 0.02
        )

    def with_idle_q(model):
        model.q.requires_grad_(False)
        return torch.optim.AdamW(model.parameters(), 0.02)

    assert "q.bias, q.kernel" in str(cross(plain_script(without_q), tmp_path, 8, 16))
    cross(plain_script(with_idle_q), tmp_path, 8, 16, frozen="q.*")
    assert asked(imported, tmp_path / "saved.pt") == {"frozen"}


def test_an_order_that_two_readings_fit_is_asked_for(tmp_path):
    def k_apart(model):
        rest = [*model.q.parameters(), *model.head.parameters()]
        return torch.optim.Adam(
            [{"params": model.k.parameters(), "lr": 0.1}, {"params": rest}], 0.01
        )

    order = [f"{layer}.{name}" for layer in ("k", "q", "head") for name in ("weight", "bias")]
    cross(plain_script(k_apart), tmp_path, 8, 16, order=order)
    for given in (None, Net()):
        with pytest.raises(ValueError, match=r"more\s+than\s+one\s+choice") as error:
            imported(tmp_path / "saved.pt", order=given)
    model, printed = Net(), []
    exec(
        str(error.value).splitlines()[-3].strip(),
        {"model": model, "optimizer": k_apart(model), "print": printed.append},
    )
    assert printed == [order]
    assert asked(interop.trainer_source, tmp_path / "saved.pt", **PLAIN) == {"order"}


def test_an_ignored_name_of_a_tied_weight_is_written_back_too(tmp_path):
    model = Net()
    model.alias = model.q
    optimizer = adam(model)
    update(model, optimizer, 0)
    torch.save(
        {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "a.pt"
    )
    trainer, state = imported(tmp_path / "a.pt", {"alias": None})
    state = advanced(trainer, state, BATCHES[:1])
    interop.export_run(tmp_path / "b.pt", trainer, state, tmp_path / "a.pt")
    model.load_state_dict(load(tmp_path / "b.pt")["model"])
    np.testing.assert_array_equal(model.q.weight.detach().T, state.params["q"]["kernel"])


def test_the_state_lies_where_like_does_and_masters_keep_their_digits(tmp_path):
    plain_script(adam)(tmp_path / "saved.pt", None)
    halves = jax.tree.map(lambda leaf: leaf.update(dtype=jnp.bfloat16), like())
    sharded = devices.shard(halves, devices.make_mesh(devices=jax.devices("cpu")[:4]))
    trainer, state = interop.import_run(tmp_path / "saved.pt", loss_fn, sharded, **PLAIN)
    weight = load(tmp_path / "saved.pt")["net"]["q.weight"]
    np.testing.assert_array_equal(state.params["q"]["kernel"], weight.T)
    for array in (state.params["q"]["kernel"], state.opt_state.exp_avg["q"]["kernel"]):
        assert array.sharding.is_equivalent_to(sharded["q"]["kernel"].sharding, 2)
    step = jax.jit(trainer.step, donate_argnums=0)
    step(step(state, BATCHES[0])[0], BATCHES[1])
    assert step._cache_size() == 1


def edited(tmp_path, change):
    plain_script(
        lambda model: torch.optim.AdamW(model.parameters(), 0.02), SCHEDULERS["PolynomialLR"]
    )(tmp_path / "saved.pt", None)
    saved = load(tmp_path / "saved.pt")
    change(saved, saved["opt"]["param_groups"][0])
    torch.save(saved, tmp_path / "saved.pt")
    return tmp_path / "saved.pt"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved, group: group.update(rho=0.05), r"also has the options \['rho'\]"),
        (lambda saved, group: group.update(trust_clip=False), "trust_clip"),
        (
            lambda saved, group: group.pop("decoupled_weight_decay"),
            "Pass rule=.*may be adam or adamw",
        ),
        (lambda saved, group: group.update(lr=0.5), "so something else changes it"),
        (lambda saved, group: saved["sched"].update(floor=0.1), r"it keeps \['floor'\]"),
        (lambda saved, group: saved.pop("sched"), "Pass schedule=.*its state is not here"),
        (lambda saved, group: saved["opt"]["state"][0].update(slow=torch.ones(4, 4)), "slow"),
        (lambda saved, group: saved.pop("opt"), "found no optimizer's state"),
        (lambda saved, group: saved.pop("net"), "holds no model's state_dict"),
    ],
)
def test_what_is_not_understood_is_an_error(tmp_path, change, message, capsys):
    path = edited(tmp_path, change)
    with pytest.raises(ValueError, match=r"\w") as error:
        imported(path)
    assert re.search(message, " ".join(str(error.value).split()))


def test_a_rule_of_ones_own_gets_the_saved_options(tmp_path, capsys):
    path, seen = edited(tmp_path, lambda saved, group: group.update(rho=0.05)), {}

    def mine(lr, *, rho=0.0, betas=(0.9, 0.999), eps=1e-8):
        seen["rho"] = rho
        return optim.adamw(lr, betas=betas, eps=eps)

    with pytest.warns(UserWarning, match="rho is 0.05 there, and is not used here"):
        imported(path, rule=mine)
    assert seen == {"rho": 0.05}
    with pytest.raises(TypeError, match="takes max_norm"):
        interop.import_run(path, loss_fn, like(), max_norm=1.0)
    assert cli.main(["port", str(path)]) == 1
    message = capsys.readouterr().err
    assert "rho" in message
    assert "--rule ... --max-grad-norm ... --accumulate ... --dtype ..." in message
    flags = "--rule adamw --max-grad-norm 1.5 --accumulate none --dtype bfloat16 --autocast true"
    assert cli.main(["port", str(path), *flags.split()]) == 0
    exec(capsys.readouterr().out, namespace := {"loss_fn": loss_fn})
    settings = namespace["trainer"].settings
    assert (settings.max_grad_norm, settings.dtype, settings.autocast) == (1.5, jnp.bfloat16, True)


@pytest.mark.parametrize("name", ["Adafactor", "Muon"])
def test_a_rule_on_whole_matrices_gets_the_mapping(tmp_path, name):
    """q and k are one leaf here, and two tensors with their own statistics in torch."""

    def packed_loss(params, x):
        kernels, biases = (jnp.split(params["qk"][key], 2, -1) for key in ("kernel", "bias"))
        q, k = ({"kernel": kernels[i], "bias": biases[i]} for i in (0, 1))
        return loss_fn({"q": q, "k": k, "head": params["head"]}, x)

    model = Net()
    matrices = [(n, p) for n, p in model.named_parameters() if p.ndim > 1]
    others = [(n, p) for n, p in model.named_parameters() if p.ndim == 1]
    optimizers = [getattr(torch.optim, name)(matrices, 0.02), torch.optim.AdamW(others, 0.01)]
    for step in range(4):
        if step == 3:
            states = [optimizer.state_dict() for optimizer in optimizers]
            torch.save({"model": model.state_dict(), "optimizers": states}, tmp_path / "a.pt")
        model.zero_grad()
        model(BATCHES[step]).backward()
        optimizers[0].step(), optimizers[1].step()
    qk = {"kernel": jnp.zeros((4, 8)), "bias": jnp.zeros(8)}
    packed = {"qk": qk, "head": like()["head"]}
    trainer, state = interop.import_run(
        tmp_path / "a.pt", packed_loss, packed, {"q + k": "qk"}, together=True, **PLAIN
    )
    state = advanced(trainer, state, BATCHES[3:4])
    interop.export_run(tmp_path / "b.pt", trainer, state, tmp_path / "a.pt")
    start, end = (load(tmp_path / file)["model"] for file in ("a.pt", "b.pt"))
    assert_same_end(model.state_dict(), end, start)
