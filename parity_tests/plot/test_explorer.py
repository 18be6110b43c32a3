import re
import sys

import numpy as np
import pytest

pytest.importorskip("anywidget")
pytest.importorskip("plotly")

from functrain import plot, schedules
from functrain.plot._explorer import panel
from functrain.plot._explorer.catalog import EXAMPLES
from functrain.schedules import _timm, _transformers
from parity_tests.helpers.explorer_user import User

TORCH = "PyTorch's curve"


@pytest.fixture
def user():
    return User()


def test_a_long_run_gives_that_curve_and_that_code(user):
    user.set("total_steps", "600000")
    user.set("warmup_steps", "2000")
    assert user.code == [
        "schedules.warmup_cosine(0.001, warmup_steps=2000, total_steps=600000, min_ratio=0.1)"
    ]
    user.assert_draws_its_code()
    steps, rates = user.curves["warmup_cosine"]
    assert (steps[rates.argmax()], steps[-1]) == (1999, 599_999)
    assert user.figure.layout.xaxis.autorangeoptions.maxallowed == 600_000


def test_typed_numbers_are_read(user):
    user.set("lr", "1.25e-4")
    user.set("total_steps", "6e5")
    user.set("warmup_steps", "2,000")
    assert "(0.000125, warmup_steps=2000, total_steps=600000," in user.code[0]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("lr", "0,001", "lr must be a number such as 0.5 or 1.25e-4, with no comma, got '0,001'"),
        ("lr", "-1", "lr must be above 0"),
        ("total_steps", "0", "total_steps must be at least 1"),
        ("total_steps", "3e9", "a run has at most 2,147,483,647 steps"),
        ("warmup_steps", "<b>$x$</b>", "got '<b>$x$</b>'"),
        ("min_ratio", "2", "min_ratio must be at least 0 and at most 1"),
    ],
)
def test_an_error_takes_the_place_of_the_curve_until_it_is_mended(user, name, text, message):
    good = user.control(name).value
    user.set(name, text)
    assert message in user.error
    assert (user.curves, user.code, user.control("Pin").disabled) == ({}, [], True)
    user.click("Pin")
    user.set(name, good)
    user.assert_draws_its_code()
    assert list(user.curves) == ["warmup_cosine"]


def test_a_pin_keeps_its_curve_and_its_code_which_cannot_be_edited(user):
    (code,), (_, rates) = user.code, user.curves["warmup_cosine"]
    user.click("Pin")
    user.click("Pin")
    user.set("schedule", "step_lr")
    assert user.code[1:] == [f"# pin 1: warmup_cosine\n{code}"]
    np.testing.assert_array_equal(user.curves["pin 1: warmup_cosine"][1], rates)
    assert not any("schedules." in box.value for box in user.all("Text") + user.all("Textarea"))
    user.set("gamma", "x")
    assert (list(user.curves), user.code) == (
        ["pin 1: warmup_cosine"],
        [f"# pin 1: warmup_cosine\n{code}"],
    )
    user.click("Clear pins")
    assert user.curves == {}


def test_a_zoom_shows_every_step_and_a_double_click_the_whole_run():
    user = User(total_steps=1_000_000)
    user.zoom(700_000.4, 700_020.2)
    steps, rates = user.curves["warmup_cosine"]
    assert steps.tolist() == list(range(700_000, 700_022))
    assert "%{y:" in user.figure.data[0].hovertemplate
    low, high = user.figure.layout.yaxis.range
    assert 0.9 * rates.min() < low < rates.min()
    assert rates.max() < high < 1.1 * rates.max()
    user.set("min_ratio", "0.5")
    assert user.curves["warmup_cosine"][0].tolist() == steps.tolist()
    user.assert_draws_its_code()
    user.double_click()
    assert user.curves["warmup_cosine"][0][[0, -1]].tolist() == [0, 999_999]
    user.zoom(-50, -10)
    assert user.curves["warmup_cosine"][0].tolist() == [0]
    user.set("total_steps", "50")
    assert len(user.curves["warmup_cosine"][0]) == 50


def test_the_rate_at_one_step(user):
    user.set("rate at step", "249")
    assert "At step 249, the rate of warmup_cosine is 0.00025." in user.words
    user.set("rate at step", "10,000")
    assert user.error == "the run has steps 0 to 9,999, got 10,000"
    assert list(user.curves) == ["warmup_cosine"]


def test_a_million_steps_keep_a_short_warm_up_and_each_restart():
    user = User(lr=1.0, total_steps=1_000_000)
    user.set("warmup_steps", "10")
    steps, rates = user.curves["warmup_cosine"]
    assert len(steps) < 6000
    np.testing.assert_allclose(rates[:10], np.arange(1, 11) / 10, rtol=1e-6)
    user.set("schedule", "cosine_annealing_warm_restarts")
    user.set("T_mult", "1")
    user.set("T_0", "1,009")
    steps, rates = user.curves["cosine_annealing_warm_restarts"]
    restarts = np.arange(1009, 1_000_000, 1009)
    assert set(steps) >= {*restarts, *(restarts - 1)}


def test_the_longest_run_is_sampled_until_one_zooms_in():
    user = User(total_steps=2**31 - 1)
    assert "only sampled" in user.words
    user.zoom(2**31 - 100, 2**31)
    assert "only sampled" not in user.words
    user.assert_draws_its_code()
    user.set("schedule", "multiplicative_lr")
    assert "at most 5,000,000 steps" in user.error


def test_the_run_and_its_warm_up_stay_when_the_schedule_changes(user):
    user.set("total_steps", "600000")
    user.set("lr", "3e-4")
    user.set("warmup_steps", "2000")
    user.set("schedule", "cosine_annealing_lr")
    assert user.code == ["schedules.cosine_annealing_lr(0.0003, T_max=600000, eta_min=0.0)"]
    user.set("schedule", "from_transformers: linear")
    assert re.search(r"(?s)0.0003,.*warmup_steps=2000,.*training_steps=600000", user.code[0])


def test_a_run_in_epochs(user):
    user.set("schedule", "multi_step_lr")
    user.set("count in", "epochs")
    assert user.error == "type steps_per_epoch, to count in epochs"
    user.set("steps_per_epoch", "5,005")
    user.set("epochs", "90")
    user.set("scheduler.step()", "every epoch")
    user.set("milestones", "30, 60,80")
    assert re.search(r"(?s)per_epoch.*\[30, 60, 80\].*steps_per_epoch=5005", user.code[0])
    user.zoom(29.999, 30.001)
    steps, rates = user.curves["multi_step_lr"]
    assert steps[rates.argmin()] == 30 * 5005
    assert user.figure.data[0].x[rates.argmin()] == 30
    user.set("milestones", "")
    user.set("scheduler.step()", "every step")
    assert user.code == ["schedules.multi_step_lr(0.001, milestones=[225225, 337838], gamma=0.3)"]


@pytest.mark.parametrize(("steps", "epochs"), [(3000, "30"), (600_050, "6000.5")])
def test_another_unit_shows_the_same_run(steps, epochs):
    user = User(total_steps=steps, steps_per_epoch=100)
    user.set("warmup_steps", "3")
    before = user.code, user.curves["warmup_cosine"][1].tolist()
    user.set("count in", "steps")
    assert user.control("total_steps").value == str(steps)
    assert (user.code, user.curves["warmup_cosine"][1].tolist()) == before
    user.set("count in", "epochs")
    assert (user.control("epochs").value, user.code) == (epochs, before[0])


def test_a_warm_up_longer_than_the_run_is_remarked_on(user):
    user.set("warmup_steps", "10000")
    assert "longer than the run" not in user.words
    user.set("warmup_steps", "10001")
    assert "longer than the run" in user.words


def test_the_rate_of_a_given_schedule_is_the_optimizer_s():
    schedule = schedules.from_timm("cosine", 1e-3, t_initial=30, warmup_t=3)
    assert User(schedule=schedule, total_steps=30).control("lr").value == "0.001"


def test_steps_per_epoch_starts_it_in_epochs():
    assert User(steps_per_epoch=5005).control("epochs").value == "100"


def test_what_a_picture_cannot_show_is_said(user):
    user.set("schedule", "linear_warmup_decay")
    user.set("log scale", True)
    assert "leaves out the steps whose rate is 0" in user.words
    user.set("schedule", "exponential_lr")
    user.set("gamma", "2")
    assert "The rate of exponential_lr is NaN or inf" in user.words


def test_a_schedule_of_one_s_own_that_raises_somewhere():
    user = User(total_steps=10, schedule=lambda step: [0.5, 0.25][int(step) // 5])
    assert (user.curves["your run"][1][[4, 5]].tolist(), user.control("lr").value) == (
        [0.5, 0.25],
        "0.5",
    )
    user.set("total_steps", "11")
    assert (user.error, user.curves) == ("IndexError: list index out of range", {})


def test_equal_flat_curves_lie_on_each_other_and_their_difference_is_in_words():
    pytest.importorskip("torch")
    user = User(total_steps=100)
    user.set("schedule", "step_lr")
    user.set(TORCH, True)
    assert "Compared with torch's StepLR at all 100 steps" in user.words
    assert "The largest difference is 4.7e-11, which is float32's rounding" in user.words
    user.zoom(0, 10)
    gap = np.abs(user.curves["step_lr"][1] - user.curves["PyTorch"][1]).max()
    assert 0 < gap < 1e-4 * np.ptp(user.figure.layout.yaxis.range)


def test_a_real_difference_is_given_with_its_step(user, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.optim.lr_scheduler.StepLR, "get_lr", lambda self: [1e-3])
    user.set("total_steps", "10")
    user.set("schedule", "step_lr")
    user.set(TORCH, True)
    assert "is 0.000875, at step 9: the rate is 0.000125, and PyTorch's is 0.001" in user.words


def test_a_long_run_says_how_much_of_it_was_compared(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(panel, "_TORCH_STEPS", 10)
    user = User(total_steps=500, steps_per_epoch=5)
    user.set("schedule", "cosine_annealing_lr")
    user.set(TORCH, True)
    assert "at the first 50 of 500 steps" in user.words
    user.click("Compare more steps")
    assert "at all 500 steps" in user.words
    assert "float32's rounding" in user.words
    assert [button.description for button in user.all("Button")] == ["Pin", "Clear pins"]


def test_the_reason_why_there_is_no_curve_of_pytorch_s(user, monkeypatch):
    user.set(TORCH, True)
    monkeypatch.setitem(sys.modules, "torch", None)
    user.set("schedule", "step_lr")
    assert user.words == "There is no PyTorch curve. It needs torch, which is not installed."
    assert list(user.curves) == ["step_lr"]


def test_arguments_with_which_torch_raises():
    pytest.importorskip("torch")
    user = User(total_steps=10)
    user.set("schedule", "one_cycle_lr")
    user.set("pct_start", "0.1")
    user.set(TORCH, True)
    assert "torch's OneCycleLR raises ZeroDivisionError" in user.words
    user.assert_draws_its_code()


def test_the_list_has_every_schedule(user):
    expected = set(schedules.__all__) - {"Plateau", "reduce_lr_on_plateau", "update_plateau"}
    expected -= {"from_timm", "from_transformers"}
    expected |= {f"from_timm: {name}" for name in _timm._AFTER_WARMUP}
    expected |= {f"from_transformers: {name}" for name in _transformers._FACTORS}
    assert set(user.control("schedule").options) == expected


def ends_of_each_control(user):
    """Moves one control at a time, and yields while it stands at an end."""
    for box, slider in user.sliders():
        for end in (slider.min, slider.max):
            slider.value = end
            yield
        box.value = ""
    for choice in user.all("Dropdown")[3:]:  # after the run's own and the schedule
        for option in reversed(choice.options):
            choice.value = option
            yield
    for lr in ("1e-12", "10"):
        user.set("lr", lr)
        yield
    user.set("total_steps", "1")
    yield
    user.set("total_steps", "2000")
    user.set("steps_per_epoch", "100")
    user.set("scheduler.step()", "every epoch")
    yield


@pytest.mark.slow_unless("name", {"from_timm: cosine", "warmup_cosine"})
@pytest.mark.parametrize("name", EXAMPLES)
def test_every_schedule_at_the_ends_of_each_control(name):
    pytest.importorskip("torch")
    if name.startswith("from_timm"):
        pytest.importorskip("timm")
    if name.startswith("from_transformers") or name == "linear_warmup_decay":
        pytest.importorskip("transformers")
    user = User(total_steps=200)
    user.set("schedule", name)
    user.set("total_steps", "1e6")
    user.assert_draws_its_code()
    user.set("total_steps", "200")
    user.set(TORCH, True)
    codes = set()
    for _ in ends_of_each_control(user):
        assert user.error == ""
        codes.add(user.code[0])
        assert re.search("float32's rounding|rates are equal", user.words), user.code
    user.assert_draws_its_code()
    assert len(codes) >= 3 + len(user.sliders())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lr": 0}, "lr must be above 0"),
        ({"total_steps": 2.5}, "total_steps must be a whole number"),
        ({"steps_per_epoch": 0}, "steps_per_epoch must be at least 1"),
        ({"schedule": "cosine"}, "schedule must be a function"),
    ],
)
def test_bad_arguments(keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plot.explorer(**keywords)
