"""What sets the rules of timm and transformers apart: packed layers, whole runs and replays."""

import argparse
import functools

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
pytest.importorskip("timm.optim")
pytest.importorskip("timm.scheduler")
pytest.importorskip("timm.utils")

from functrain import interop, make_trainer, optim, parity, schedules
from parity_tests.helpers import packed_model, tiny_run
from parity_tests.helpers.optimizer_runs import assert_parity, inputs, stepper
from parity_tests.helpers.tiny_run import (
    BATCHES,
    PLAIN,
    Net,
    advanced,
    assert_same_end,
    like,
    loss_fn,
)
from parity_tests.helpers.torch_rules import TORCH
from parity_tests.optim.test_mapped_rules import assert_same_travel, ported

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests)"),
]


def test_groups_of_lamb_share_one_norm_and_other_rules_stay_out_of_it(device):
    def build(params):
        groups = [{"params": [params["weight"]], "lr": 0.02}, {"params": [params["conv"]]}]
        both = TORCH["lamb"](groups, 0.01, eps=0.01), torch.optim.SGD([params["bias"]], 0.1)
        return lambda number: [stepper(optimizer)(number) for optimizer in both]

    lamb = functools.partial(optim.lamb, eps=0.01)
    opt = optim.groups({"a": ("weight", lamb(0.02)), "b": ("conv", lamb(0.01))}, optim.sgd(0.1))
    shapes = {"weight": (5, 3), "conv": (4, 2), "bias": (9,)}
    given = inputs(np.float32, shapes, steps=30, sometimes=["conv"])
    assert_parity(device, np.dtype("float32"), opt, build, *given)


def test_corrected_decay_goes_by_the_rate_that_the_optimizer_was_made_with(device):
    options = {"weight_decay": 2.0, "corrected_weight_decay": True}

    def build(params):
        optimizer = TORCH["lion"](params.values(), 0.01, **options)
        return stepper(optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9))

    rate = schedules.exponential_lr(0.01, 0.9)
    with pytest.raises(ValueError, match="needs max_lr_snapshot="):
        optim.lion(rate, **options)
    opt = optim.lion(rate, max_lr_snapshot=0.01, **options)
    assert_parity(device, np.dtype("float32"), opt, build, *inputs(np.float32, steps=30))


@pytest.mark.parametrize(
    ("name", "options"),
    [("lamb", {"lr": 0.01}), ("lion", {"lr": 0.01, "caution": True}), ("hf_adafactor", {})],
)
def test_stacked_and_packed_layers_there_and_back(name, options):
    model, mapping, _ = ported(2)
    theirs = TORCH[name](model.parameters(), **options)
    packed_model.set_gradients(model, 0)
    theirs.step()
    params = interop.import_weights(model.state_dict(), packed_model.template(2), mapping)
    start = interop.export_weights(params, mapping)
    port = parity.port(model, theirs, params=params, mapping=packed_model.MAPPING)
    grads = interop.import_weights(packed_model.set_gradients(model, 1), params, mapping)
    params, state = jax.jit(port.optimizer.step)(grads, port.state, params)
    theirs.step()
    assert_same_travel(params, mapping, model, start, 3e-5)
    order = packed_model.order(model)
    exported = interop.export_optimizer_state(state, port.optimizer, params, order, mapping)
    torch.testing.assert_close(
        interop.to_torch(exported["state"]), theirs.state_dict()["state"], rtol=1e-4, atol=1e-7
    )


def timm_arguments(opt, **others):
    rate = {"lr": 0.5 if opt == "lars" else 0.02, "warmup_epochs": 1, "warmup_lr": 0.01}
    recipe = {"momentum": 0.9, "weight_decay": 0.05, "sched": "cosine", "epochs": 3}
    return argparse.Namespace(model="net", opt=opt, **rate, **recipe, **others)


def timm_script(arguments, folder, resume=None):
    """Three epochs of four updates, as timm's train.py makes them."""
    model = Net()
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(arguments))
    first = 0 if resume is None else timm.models.resume_checkpoint(model, str(resume), optimizer)
    scheduler, _ = timm.scheduler.create_scheduler(arguments, optimizer)
    scheduler.step(first)
    folder.mkdir()
    saver = timm.utils.CheckpointSaver(model, optimizer, arguments, checkpoint_dir=str(folder))
    for epoch in range(first, 3):
        for batch in BATCHES[4 * epoch : 4 * epoch + 4]:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        saver.save_checkpoint(epoch, metric=epoch)
        scheduler.step(epoch + 1)
    return model.state_dict()


@pytest.mark.parametrize(
    ("flag", "rule"),
    [("lionc", "lion"), ("lamb", "lamb"), ("lars", "lars"), ("rmsproptf", "rmsprop_tf")],
)
def test_timm_s_script_there_and_back(tmp_path, flag, rule):
    arguments = timm_arguments(flag)
    unbroken = timm_script(arguments, tmp_path / "unbroken")
    original, back = tmp_path / "unbroken" / "checkpoint-0.pth.tar", tmp_path / "back.pth.tar"
    source = interop.trainer_source(original, steps_per_epoch=4, **PLAIN)
    assert f"optim.{rule}(" in source
    exec(source, {"loss_fn": loss_fn})
    trainer, state = interop.import_run(original, loss_fn, like(), steps_per_epoch=4, **PLAIN)
    interop.export_run(back, trainer, advanced(trainer, state, BATCHES[4:8]), original)
    tiny_run.assert_at_step(back, 8, steps_per_epoch=4)
    assert_same_end(unbroken, timm_script(arguments, tmp_path / "resumed", resume=back))


def take_steps(model, optimizer, batches, scheduler=None):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()


def test_no_other_class_of_timm_is_taken_for_one_of_ours(tmp_path):
    model, path = Net(), tmp_path / "run"
    names = {param: name for name, param in model.named_parameters()}
    # The names that are left out need apex or bitsandbytes.
    for name in timm.optim.list_optimizers(exclude_filters=["bnb*", "fused*"]):
        optimizer = timm.optim.create_optimizer_v2(model, name, 0.01, 0.1)
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        order = [names[param] for group in optimizer.param_groups for param in group["params"]]
        try:
            source = interop.trainer_source(path, order=order, **PLAIN)
        except ValueError:
            source = ""
        for rule in TORCH:
            assert (f"optim.{rule}(" in source) == (type(optimizer) is TORCH[rule]), name


def test_adafactor_that_finds_its_own_rate_there_and_back(tmp_path):
    def script(batches, resume=None):
        model = Net()
        optimizer = TORCH["hf_adafactor"](model.parameters())
        logger = pytest.importorskip("transformers.optimization").AdafactorSchedule(optimizer)
        parts = {"model": model, "optimizer": optimizer, "scheduler": logger}
        for key, saved in (torch.load(resume) if resume else {}).items():
            parts[key].load_state_dict(saved)
        take_steps(model, optimizer, batches, logger)
        return {key: part.state_dict() for key, part in parts.items()}

    torch.save(script(BATCHES[:3]), tmp_path / "original")
    trainer, state = interop.import_run(tmp_path / "original", loss_fn, like(), **PLAIN)
    assert trainer.optimizer.next_lr(state.opt_state) is None
    state = advanced(trainer, state, BATCHES[3:6])
    interop.export_run(tmp_path / "back", trainer, state, tmp_path / "original")
    assert_same_end(script(BATCHES[:9])["model"], script(BATCHES[6:9], tmp_path / "back")["model"])


def test_two_lambs_are_not_made_to_share_a_norm():
    model = Net()
    optimizers = [TORCH["lamb"](layer.parameters()) for layer in (model.q, model.k)]
    with pytest.raises(ValueError, match="several Lamb optimizers"):
        parity.port(model, optimizers)


def recorded(path, name, options, skipped=0, **recording):
    model = Net()
    optimizer = TORCH[name](model.parameters(), **options)
    take_steps(model, optimizer, BATCHES[:skipped])
    with parity.record_torch(path, model, optimizer, **recording):
        take_steps(model, optimizer, BATCHES[skipped : skipped + 4])
    return path


@pytest.mark.parametrize(
    ("name", "options", "mistake", "recording"),
    [
        ("lamb", {"max_grad_norm": 0.1}, {"eps": 0.001}, {"skipped": 3}),
        ("lamb", {"max_grad_norm": 0.1}, None, {"sample": 5}),
        ("lamb", {"max_grad_norm": 0.1}, None, {"leaves": "q.*"}),
        ("lars", {"momentum": 0.9, "weight_decay": 0.1}, None, {}),
        ("lion", {"lr": 0.01, "caution": True}, None, {"sample": 5}),
        ("rmsprop_tf", {"momentum": 0.9}, None, {}),
        ("hf_adafactor", {}, {"clip_threshold": 0.5}, {}),
    ],
)
def test_replay(tmp_path, name, options, mistake, recording):
    trace, factory = recorded(tmp_path / "trace", name, options, **recording), getattr(optim, name)
    parity.replay(trace, factory(**options)).assert_ok()
    for key, value in (mistake or {}).items():
        report = parity.replay(trace, factory(**options, **mistake))
        assert f"{key.replace('_', ' ')} is {value} here" in str(report)


def test_a_jax_run_of_lamb_is_compared(tmp_path):
    options = {"lr": 0.01, "max_grad_norm": 0.1}
    trainer = make_trainer(loss_fn, optim.lamb(**options))
    state = trainer.init(interop.import_weights(Net().state_dict(), like()))
    with parity.record_jax(tmp_path / "jax") as recorder:
        for batch in BATCHES[:4]:
            state, _ = recorder.step(trainer, state, batch)
    parity.compare(recorded(tmp_path / "torch", "lamb", options), tmp_path / "jax").assert_ok()


def test_a_sign_that_rounding_decides_is_no_difference(tmp_path):
    weights = {"w": torch.zeros(4096, requires_grad=True)}
    optimizer = TORCH["lion"](weights.values(), 0.01)
    weights["w"].grad = torch.randn(4096, generator=torch.Generator().manual_seed(0))
    with parity.record_torch(tmp_path / "trace", weights, optimizer):
        optimizer.step()
        weights["w"].grad[:2048] = -9 * optimizer.state[weights["w"]]["exp_avg"][:2048]
        optimizer.step()
    parity.replay(tmp_path / "trace", optim.lion(0.01)).assert_ok()
    assert not parity.replay(tmp_path / "trace", optim.lion(0.0101)).ok


@pytest.mark.parametrize(("name", "t_in_epochs"), [("sgd", True), ("adamw", False)])
def test_a_live_scheduler_of_timm_is_ported_handed_over_and_replayed(tmp_path, name, t_in_epochs):
    model = Net()
    groups = [{"params": [*model.q.parameters(), *model.k.parameters()], "lr_scale": 0.5}]
    optimizer = TORCH[name]([*groups, {"params": model.head.parameters()}], 0.01)
    scheduler = timm.scheduler.CosineLRScheduler(
        optimizer, 9, warmup_t=2, warmup_lr_init=0.001, t_in_epochs=t_in_epochs
    )
    with parity.record_torch(tmp_path / "trace", model, optimizer, scheduler=scheduler):
        for update in range(1, 8):
            take_steps(model, optimizer, [BATCHES[update]])
            scheduler.step_update(update)
            scheduler.step(update // 2)
    params, step = interop.import_weights(model.state_dict(), like()), 7 if name == "sgd" else None
    port = parity.port(model, optimizer, scheduler, params=params, steps_per_epoch=2, step=step)
    rates = [float(rate) for rate in port.optimizer.next_lr(port.state).values()]
    assert rates == pytest.approx([group["lr"] for group in optimizer.param_groups])
    parity.replay(tmp_path / "trace", port.optimizer, like=params).assert_ok()
    saved = scheduler.state_dict()
    back = interop.export_scheduler_state(
        port.state, port.optimizer, params, optimizer.state_dict(), like=saved
    )
    assert back == saved
    if t_in_epochs:
        with pytest.raises(ValueError, match="Pass steps_per_epoch="):
            parity.port(model, optimizer, scheduler)


def test_timm_s_noise_is_refused_by_name(tmp_path):
    timm_script(timm_arguments("lion", lr_noise=0.5), tmp_path / "run")
    with pytest.raises(ValueError, match=r"lr_noise\s+draws"):
        interop.import_run(tmp_path / "run" / "last.pth.tar", loss_fn, like(), steps_per_epoch=4)
