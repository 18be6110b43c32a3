"""Where a schedule goes on after a hand-over, whatever torch's scheduler counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim, schedules
from parity_tests.helpers.linear_run import ORDER, linear, take_epochs, take_steps, zeros_like

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PARAMS = zeros_like(linear())
HALVING = schedules.step_lr(0.01, 2, 0.5)
BY_EPOCH = schedules.per_epoch(HALVING, 10)


def step_lr(epochs, optimizer_class=torch.optim.Adam, steps_per_epoch=10):
    optimizer = optimizer_class(linear().parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    take_epochs(scheduler, epochs, steps_per_epoch)
    return scheduler


def imported(scheduler, opt, **options):
    saved = scheduler.optimizer.state_dict()
    return interop.import_optimizer_state(
        saved, opt, PARAMS, ORDER, scheduler.state_dict(), **options
    )


def hand_back(state, opt, scheduler, use_like=True):
    exported = interop.export_optimizer_state(state, opt, PARAMS, ORDER)
    like = scheduler.state_dict() if use_like else None
    position = interop.export_scheduler_state(state, opt, PARAMS, exported, like=like)
    scheduler.optimizer.load_state_dict(interop.to_torch(exported))
    scheduler.load_state_dict(position)


@pytest.mark.parametrize("use_like", [False, True])
@pytest.mark.parametrize(("theirs", "ours"), [("Adam", "adam"), ("SGD", "sgd")])
def test_epochs_cross_both_ways(theirs, ours, use_like):
    unbroken, opt = step_lr(3, getattr(torch.optim, theirs)), getattr(optim, ours)(BY_EPOCH)
    state = imported(unbroken, opt)
    assert state.count == 30
    step = jax.jit(opt.step)
    for _ in range(20):
        _, state = step(PARAMS, state, PARAMS)
    resumed = step_lr(0, getattr(torch.optim, theirs))
    hand_back(state, opt, resumed, use_like)
    assert resumed.last_epoch == 5
    take_epochs(unbroken, 2)
    for _ in range(3):
        assert resumed.get_last_lr() == pytest.approx(unbroken.get_last_lr())
        take_epochs(resumed, 1)
        take_epochs(unbroken, 1)


@pytest.mark.parametrize("further", [4, 10], ids=["in mid-epoch", "before the scheduler's step"])
def test_the_updates_of_an_open_epoch_count(further):
    scheduler = step_lr(3)
    take_steps(scheduler.optimizer, further)
    assert imported(scheduler, optim.adam(BY_EPOCH)).count == 30 + further


def test_step_places_a_rule_that_counts_nothing():
    assert imported(step_lr(3, torch.optim.SGD), optim.sgd(BY_EPOCH), step=34).count == 34


def test_a_wrong_length_of_an_epoch_is_named():
    with pytest.raises(ValueError, match="3 times in 30 updates, so it does not step once in 5"):
        imported(step_lr(3), optim.adam(schedules.per_epoch(HALVING, 5)))


def test_without_per_epoch_the_step_is_asked_for():
    scheduler, opt = step_lr(3), optim.adam(lambda step: HALVING(step // 10))
    with pytest.raises(ValueError, match="pass their number as step="):
        imported(scheduler, opt)
    state = imported(scheduler, opt, step=30)
    assert state.count == 30
    with pytest.warns(UserWarning, match="If it counts epochs, use schedules.per_epoch"):
        hand_back(state, opt, scheduler)


def test_a_schedule_of_epochs_given_as_one_of_updates_is_refused():
    with pytest.raises(ValueError, match=r"3 times in 30 updates.*per_epoch"):
        imported(step_lr(3), optim.adam(HALVING))


def test_a_scheduler_that_steps_several_times_an_update():
    scheduler = step_lr(3, steps_per_epoch=1)
    take_epochs(scheduler, 9, 0)
    opt = optim.adam(schedules.per_epoch(HALVING, 1 / 4))
    state = imported(scheduler, opt)
    assert state.count == 3
    resumed = step_lr(0)
    hand_back(state, opt, resumed)
    assert resumed.last_epoch == 12


def test_a_step_count_in_the_group():
    moments = {"exp_avg": np.ones(1, "f4"), "exp_avg_sq": np.full(1, 0.25, "f4")}
    saved = {"state": {0: moments}, "param_groups": [{"params": [0], "step": 1000}]}
    opt, params = optim.adam(0.1), {"w": jnp.ones(1)}
    state = interop.import_optimizer_state(saved, opt, params, ["w"])
    params, state = opt.step(params, state, params)
    assert float(params["w"][0]) == pytest.approx(0.841157, abs=1e-6)
    exported = interop.export_optimizer_state(state, opt, params, ["w"], like=saved)
    assert exported["param_groups"][0]["step"] == 1001
    assert exported["state"][0].keys() == moments.keys()


@pytest.mark.parametrize(
    ("schedule", "initial"), [(lambda step: 0.01 * 0.5**step, None), (BY_EPOCH, 0.01)]
)
def test_initial_lr_is_never_the_current_rate(schedule, initial):
    opt = optim.sgd(schedule)
    state = opt.init(PARAMS)._replace(count=jnp.int32(25))
    (group,) = interop.export_optimizer_state(state, opt, PARAMS, ORDER)["param_groups"]
    assert group["lr"] < 0.006
    assert group.get("initial_lr") == initial


def test_an_empty_list_of_schedulers_is_none():
    optimizer = torch.optim.Adam(linear().parameters())
    take_steps(optimizer, 4)
    state = interop.import_optimizer_state(
        [optimizer.state_dict()], optim.adam(), PARAMS, ORDER, []
    )
    assert state.count == 4


def test_a_loop_that_sets_the_rate_saves_the_last_one():
    optimizer = torch.optim.AdamW(linear().parameters())
    for step in range(5):  # as nanoGPT does
        optimizer.param_groups[0]["lr"] = 0.01 * (step + 1) / 20
        take_steps(optimizer, 1)
    saved, right = optimizer.state_dict(), optim.adamw(schedules.linear_warmup(0.01, 20))
    assert interop.import_optimizer_state(saved, right, PARAMS, ORDER).count == 5
    with pytest.warns(UserWarning, match="lr is 0.0025 there"):
        interop.import_optimizer_state(
            saved, optim.adamw(schedules.linear_warmup(0.01, 30)), PARAMS, ORDER
        )
