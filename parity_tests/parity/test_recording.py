import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest

torch = pytest.importorskip("torch")

from functrain import bundles, cli, make_trainer, optim, parity
from functrain.parity._trace import Trace
from parity_tests.helpers.small_loops import (
    RATE,
    Original,
    batches,
    jax_loss,
    new_model,
    params_of,
    run_trainer,
    torch_loss,
)

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
ADAMW = optim.adamw(RATE, weight_decay=0.1)


def train(model, optimizers, steps=4, scheduler=None):
    for batch in batches(steps=steps):
        torch_loss(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("fused", [False, True])
def test_the_run_is_not_changed_by_one_bit(tmp_path, fused):
    original = Original(
        options=(("fused", fused),), scaled=True, spike=2, half="float16", ema=0.9, sometimes=True
    )
    recorded, plain = original.run(tmp_path), original.run(None)
    assert all(map(torch.equal, recorded.parameters(), plain.parameters()))
    steps = list(Trace(tmp_path))
    assert [step.skipped for step in steps] == [False, False, True, False, False, False]
    assert [step.grads["extra.weight"] is None for step in steps] == [False, False, True] * 2
    assert [step.loss_scale for step in steps] == [256] * 3 + [128] * 3


def test_hooks_come_off_after_an_error_and_the_steps_so_far_stay(tmp_path):
    model, scaler_step = new_model(), torch.amp.GradScaler.step
    optimizer = torch.optim.SGD(model.parameters())

    def crash():
        with parity.record_torch(tmp_path, model, optimizer, ema=new_model()):
            train(model, [optimizer], 2)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crash()
    assert not optimizer._optimizer_step_pre_hooks
    assert not optimizer._optimizer_step_post_hooks
    assert not any(param._post_accumulate_grad_hooks for param in model.parameters())
    assert not torch.nn.modules.module._global_forward_pre_hooks
    assert torch.amp.GradScaler.step is scaler_step
    assert parity.replay(tmp_path, optim.sgd()).steps == 2


def test_a_cut_off_last_step_is_left_out_and_a_lost_one_is_an_error(tmp_path):
    Original().run(tmp_path)
    last = tmp_path / "step_000005.safetensors"
    last.write_bytes(last.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="used up to the step before"):
        assert parity.replay(tmp_path, ADAMW).steps == 5
    (tmp_path / "step_000000.safetensors").unlink()
    with pytest.raises(ValueError, match="lacks a step before step 1"):
        parity.replay(tmp_path, ADAMW)


@pytest.mark.parametrize("build", [optim.adamw, optax.adamw])
def test_some_steps_and_some_leaves(tmp_path, build):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step / 8)
    train(model, [optimizer], 3, scheduler)  # so that the recording starts in mid-run
    with parity.record_torch(tmp_path, model, optimizer, steps=[0, 1, 4], leaves="fc*"):
        train(model, [optimizer], 6, scheduler)
    assert [(step.number, len(step.weights)) for step in Trace(tmp_path)] == [
        (0, 4),
        (1, 4),
        (4, 4),
    ]
    parity.replay(tmp_path, build(RATE, weight_decay=0.1)).assert_ok()
    assert parity.replay(tmp_path, build(RATE, weight_decay=0.0)).step == 0


def test_several_optimizers_with_their_own_windows(tmp_path):
    model = new_model()
    slow, fast = (torch.optim.AdamW(model[key].parameters(), 0.01) for key in ("fc1", "fc2"))
    schedulers = [
        torch.optim.lr_scheduler.LambdaLR(one, lambda t: 1 + t / 8) for one in (slow, fast)
    ]
    with parity.record_torch(tmp_path, model, [fast, slow]):
        for number, batch in enumerate(batches(steps=7)):
            torch_loss(model, batch).backward()
            for scheduler in schedulers[number % 3 > 0 :]:
                scheduler.optimizer.step()
                scheduler.optimizer.zero_grad()
                scheduler.step()
    assert [len(step.weights) for step in Trace(tmp_path)] == [4, 2, 2, 4, 2, 2, 4]
    windowed = optim.accumulate(optim.adamw(RATE), 3, "sum", first=1)
    parity.replay(
        tmp_path, optim.groups({"slow": ("fc1.*", windowed)}, optim.adamw(RATE))
    ).assert_ok()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("wrap", [lambda opt: opt, optim.master_weights])
def test_weights_in_other_dtypes_and_a_closure(tmp_path, dtype, wrap):
    model = new_model().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with parity.record_torch(tmp_path, model, optimizer):
        for batch in batches():
            optimizer.zero_grad()
            optimizer.step(lambda batch=batch: torch_loss(model, batch).backward())
    parity.replay(tmp_path, wrap(optim.adamw(0.01))).assert_ok()
    assert parity.replay(tmp_path, wrap(optim.adamw(0.02))).step == 0


def test_a_skip_that_the_loop_makes_itself(tmp_path):
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step / 8)
    with parity.record_torch(tmp_path, model, optimizer) as recorder:
        for batch in batches(spike=1):
            (loss := torch_loss(model, batch)).backward()
            optimizer.step() if loss.isfinite() else recorder.skip()
            optimizer.zero_grad()
            scheduler.step()
    parity.replay(tmp_path, ADAMW).assert_ok()
    assert parity.replay(tmp_path, optim.skip_nonfinite(ADAMW, False)).step == 2


def test_replay_under_the_port_s_own_names(tmp_path):
    Original(spare_biases=True).run(tmp_path)
    opt = optim.groups({"kernels": ("*.kernel", ADAMW)}, optim.adam(RATE))
    parity.replay(tmp_path, opt, like=params_of(new_model())).assert_ok()
    with pytest.raises(ValueError, match=r"only here: 'head.kernel'"):
        parity.replay(tmp_path, opt, like={"head.kernel": jnp.ones((6, 6))})


def test_the_budget_stops_the_trace_and_not_the_run(tmp_path):
    with pytest.raises(ValueError, match=r"one step takes about 1,920 bytes"):
        Original().run(tmp_path, max_bytes=1000)
    with pytest.warns(UserWarning, match=r"ends before step .*max_bytes=20,000"):
        model = Original().run(tmp_path, max_bytes=20_000)
    assert all(map(torch.equal, model.parameters(), Original().run(None).parameters()))
    assert sum(file.stat().st_size for file in tmp_path.glob("step*")) <= 20_000
    with pytest.raises(FileExistsError, match="overwrite=True"):
        Original().run(tmp_path)
    Original().run(tmp_path, steps=1, overwrite=True)
    assert len(list(Trace(tmp_path))) == 1


def test_memory_does_not_grow_with_the_steps(tmp_path):
    def peak(steps):
        model = torch.nn.Linear(256, 256)
        optimizer = torch.optim.Adam(model.parameters())
        tracemalloc.start()
        with parity.record_torch(tmp_path / str(steps), model, optimizer):
            for _ in range(steps):
                model(torch.ones(256)).sum().backward()
                optimizer.step()
        assert sum(1 for _ in Trace(tmp_path / str(steps))) == steps
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(30) < 1.5 * peak(4)


def test_hugging_face_s_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_head=2, n_layer=1)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 8))]
    options = {
        "max_steps": 4,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "gradient_accumulation_steps": 2,
    }
    arguments = transformers.TrainingArguments(
        tmp_path / "out",
        learning_rate=0.01,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        **options,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.create_optimizer()
    with parity.record_torch(tmp_path / "trace", model, trainer.optimizer):
        trainer.train()
    ported = parity.port(model, trainer.optimizer, trainer.lr_scheduler)
    assert "from_transformers" in ported.source
    report = parity.replay(tmp_path / "trace", ported.optimizer)
    assert (report.ok, report.steps) == (True, 4), report
    assert not parity.replay(tmp_path / "trace", bundles.base("adamw", 0.01, 4, 0.5)).ok


def test_the_command_without_torch(tmp_path, capsys):
    Original().run(tmp_path / "torch")
    for name, opt in (("right", ADAMW), ("wrong", optim.adamw(RATE))):
        run_trainer(tmp_path / name, make_trainer(jax_loss, opt), Original())
    script = (
        "import sys; sys.modules['torch'] = None; from functrain.cli import main; sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "compare", tmp_path / "torch", tmp_path / "right"]
    )
    assert done.returncode == 0
    assert cli.main(["compare", str(tmp_path / "torch"), str(tmp_path / "wrong"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["cause"] == "weight decay is 0.01 here and 0.1 there"
    assert cli.main(["compare", str(tmp_path / "torch"), str(tmp_path)]) == 2
    assert "is not a trace" in capsys.readouterr().err
    (tmp_path / "right" / "trace.json").write_text('{"version": 3}')
    with pytest.raises(ValueError, match="Upgrade functrain"):
        parity.compare(tmp_path / "torch", tmp_path / "right")


def test_the_version_1_fixture_still_opens():
    path = Path(__file__).parent / "trace_v1"
    for report in (parity.replay(path, ADAMW), parity.compare(path, path)):
        assert (report.ok, report.steps) == (True, 2)
    assert set(report.errors) >= {"loss", "loss scale", "gradients", "weights", "ema"}


def test_the_version_2_fixture_still_opens():
    path = Path(__file__).parent / "trace_v2"
    for report in (parity.replay(path, ADAMW), parity.compare(path, path)):
        assert (report.ok, report.steps) == (True, 2)
        assert "all but 5 elements of each large leaf" in report.not_compared
    assert list(report.leaf_errors["buffers"]) == ["1.running_mean", "1.running_var"]
    assert [step.random for step in Trace(path)] == ["'2' (Dropout)"] * 2


def test_the_example_finds_its_hidden_mistake():
    from examples import find_mistake

    report = find_mistake.main()
    assert (report.name, report.cause) == ("0.bias", "weight decay is 0.1 here and 0 there")
