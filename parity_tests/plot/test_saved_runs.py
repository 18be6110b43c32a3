"""The explorer, started from what PyTorch has saved."""

import argparse
import json

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("anywidget")
pytest.importorskip("plotly")

from torch.optim import lr_scheduler

from functrain import interop, schedules
from parity_tests.helpers.explorer_user import User

MARK = "the rate in the checkpoint"


def saved_run(path, make_scheduler, saved_at, steps, steps_per_epoch=1, **more):
    """Each group's rate at each step of a run that saves itself after `saved_at` steps."""
    model = torch.nn.Linear(2, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    optimizer = torch.optim.AdamW(groups, lr=3e-4)
    scheduler = make_scheduler(optimizer)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    model(torch.ones(2)).sum().backward()
    rates = []
    for step in range(1, steps + 1):
        rates.append([group["lr"] for group in optimizer.param_groups])
        optimizer.step()
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            scheduler.step(1.0)
        elif scheduler is not None and step % steps_per_epoch == 0:
            scheduler.step()
        if step == saved_at:
            torch.save({key: one.state_dict() for key, one in parts.items() if one} | more, path)
    return np.array(rates)


def warm_cosine(optimizer):
    pieces = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, 8),
    ]
    return lr_scheduler.SequentialLR(optimizer, pieces, [2])


def test_a_run_in_epochs_with_two_groups(tmp_path):
    rates = saved_run(tmp_path / "run.pt", warm_cosine, 20, 50, steps_per_epoch=5, epoch=3)
    user = User(tmp_path / "run.pt")
    shown = [user.control(name).value for name in ("epochs", "steps_per_epoch", "lr")]
    assert shown == ["10", "5", "0.0003"]
    for group in (0, 1):
        drawn = user.curves[f"your run, group {group}"][1]
        np.testing.assert_allclose(drawn, rates[:, group], rtol=1e-6)
        copied = eval(user.code[group], {"schedules": schedules})
        np.testing.assert_allclose(copied(np.arange(50)), rates[:, group], rtol=1e-6)
    assert [part.tolist() for part in user.curves[MARK]] == [[20, 20], rates[20].tolist()]
    assert user.figure.layout.shapes[0].x0 == 4
    assert "The run stands at step 20" in user.words
    user.set("PyTorch's curve", True)
    assert "Compared with torch's SequentialLR at all 50 steps" in user.words
    np.testing.assert_allclose(user.curves["PyTorch"][1], rates[:, 0], rtol=1e-12)
    user.set("PyTorch's curve", False)

    user.set("schedule", "cosine_annealing_lr")
    assert "(0.0003, T_max=10," in user.code[0]
    assert len(user.curves) == 4


def test_a_checkpoint_from_mid_epoch_asks_for_the_length_of_one(tmp_path):
    rates = saved_run(tmp_path / "run.pt", warm_cosine, 23, 50, steps_per_epoch=5)
    user = User(tmp_path / "run.pt")
    assert "type in steps_per_epoch" in user.words
    assert (list(user.curves), user.control("steps_per_epoch").value) == ([MARK], "")
    user.set("steps_per_epoch", "5")
    assert (user.error, user.control("epochs").value) == ("", "10")
    np.testing.assert_allclose(user.curves["your run, group 0"][1], rates[:, 0], rtol=1e-6)


@pytest.mark.parametrize(
    ("make_scheduler", "more", "total_steps"),
    [
        (lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, 30), {}, 30),
        (lambda optimizer: lr_scheduler.StepLR(optimizer, 2), {}, None),
        (lambda optimizer: lr_scheduler.LinearLR(optimizer, total_iters=9), {}, None),
        (lambda optimizer: None, {"config": {"max_iters": 70}}, 70),
        (lambda optimizer: None, {"args": argparse.Namespace(epochs=7), "epoch": 1}, 14),
    ],
)
def test_the_run_s_length_is_read_or_asked_for(tmp_path, make_scheduler, more, total_steps):
    rates = saved_run(tmp_path / "run.pt", make_scheduler, 4, 8, **more)
    epoch = {"steps_per_epoch": 2} if "epoch" in more else {}
    first, _ = interop.read_schedules(tmp_path / "run.pt", **epoch)
    assert (first.step, first.lr, first.total_steps) == (4, rates[4, 0], total_steps)
    if more:
        assert (first.schedule, "may set the rate by hand" in first.notes[0]) == (None, True)
    else:
        np.testing.assert_allclose(first.schedule(np.arange(8)), rates[:, 0], rtol=1e-6)
    is_asked = "does not tell the run's length" in User(tmp_path / "run.pt", **epoch).words
    assert is_asked == (total_steps is None)


@pytest.mark.parametrize(
    ("make_scheduler", "reason"),
    [
        (lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.5), "of a LambdaLR"),
        (lr_scheduler.ReduceLROnPlateau, "follows a metric"),
    ],
)
def test_a_schedule_that_the_file_does_not_hold(tmp_path, make_scheduler, reason):
    saved_run(tmp_path / "run.pt", make_scheduler, 4, 4)
    user = User(tmp_path / "run.pt")
    assert reason in user.words
    assert (list(user.curves), user.code) == ([MARK], [])
    user = User(tmp_path / "run.pt", schedule=schedules.step_lr(1.0, 2), total_steps=6)
    assert list(user.curves) == ["your run", MARK]


def test_a_hugging_face_folder(tmp_path):
    def linear(optimizer):
        return lr_scheduler.LambdaLR(optimizer, lambda t: min(t / 2, (40 - t) / 38))

    rates = saved_run(tmp_path / "run.pt", linear, 4, 40)
    saved, folder = torch.load(tmp_path / "run.pt"), tmp_path / "checkpoint-4"
    folder.mkdir()
    saved["training_args"] = argparse.Namespace(warmup_steps=2, lr_scheduler_type="linear")
    saved["pytorch_model"] = saved.pop("model")
    for name, part in saved.items():
        torch.save(part, folder / (f"{name}.bin" if "_" in name else f"{name}.pt"))
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 4, "max_steps": 40}))
    user = User(folder)
    assert user.control("total_steps").value == "40"
    assert "from_transformers('linear', 0.0003, 2, 40)" in user.code[0]
    np.testing.assert_allclose(user.curves["your run, group 0"][1], rates[:, 0], rtol=1e-6)


def test_an_optimizer_that_finds_its_own_rate(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = pytest.importorskip("transformers").Adafactor(model.parameters(), lr=None)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "run.pt")
    assert "the optimizer finds its own rate" in User(tmp_path / "run.pt").words
