"""`ReduceLROnPlateau` crosses with its counters, from every point of a run."""

import jax
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim, schedules
from parity_tests.helpers.linear_run import ORDER, linear, take_steps, zeros_like

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
PARAMS = zeros_like(linear())
OPTIONS = {"factor": 0.5, "patience": 1, "cooldown": 2}
LOSSES = [3.0, 2.0, 2.5, 2.5, 2.5, 2.5, 2.5, 1.0, 1.5, 1.5, 1.5]
PLATEAU = schedules.reduce_lr_on_plateau(0.5, **OPTIONS)
CUTS = range(len(LOSSES) - 2)


def torch_plateau(losses, groups=None, **options):
    optimizer = torch.optim.Adam(groups or linear().parameters(), 0.5)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, **OPTIONS | options)
    return fed(scheduler, losses)


def fed(scheduler, losses):
    for loss in losses:
        take_steps(scheduler.optimizer, 1)
        scheduler.step(loss)
    return scheduler


def standing(scheduler):
    rates = [group["lr"] for group in scheduler.optimizer.param_groups]
    return rates, scheduler.best, scheduler.num_bad_epochs, scheduler.cooldown_counter


def imported(scheduler, opt):
    saved = scheduler.optimizer.state_dict()
    return interop.import_optimizer_state(saved, opt, PARAMS, ORDER, scheduler.state_dict())


@pytest.mark.parametrize("use_like", [False, True])
def test_a_plateau_kept_apart(use_like):
    for cut in CUTS:
        plateau = interop.import_plateau(torch_plateau(LOSSES[:cut]).state_dict())
        plateau, resumed = plateau.update(LOSSES[cut]), torch_plateau([])
        like = resumed.state_dict() if use_like else None
        resumed.load_state_dict(interop.export_plateau(plateau, like=like))
        resumed.optimizer.param_groups[0]["lr"] = float(plateau.lr)
        assert standing(resumed) == standing(torch_plateau(LOSSES[: cut + 1]))
        assert standing(fed(resumed, LOSSES[cut + 1 :])) == standing(torch_plateau(LOSSES))


@pytest.mark.parametrize("use_like", [False, True])
def test_a_plateau_as_the_rate(use_like):
    opt, update = optim.skip_nonfinite(optim.adam(PLATEAU)), jax.jit(schedules.update_plateau)
    for cut in CUTS:
        state = update(imported(torch_plateau(LOSSES[:cut]), opt), LOSSES[cut])
        resumed = torch_plateau([])
        like = resumed.state_dict() if use_like else None
        exported = interop.export_optimizer_state(state, opt, PARAMS, ORDER)
        resumed.optimizer.load_state_dict(interop.to_torch(exported))
        resumed.load_state_dict(
            interop.export_scheduler_state(state, opt, PARAMS, exported, like=like)
        )
        assert standing(resumed) == standing(torch_plateau(LOSSES[: cut + 1]))
        assert standing(fed(resumed, LOSSES[cut + 1 :])) == standing(torch_plateau(LOSSES))


def test_the_steps_follow_the_plateau():
    opt = optim.sgd(PLATEAU)
    step, ones = jax.jit(opt.step), jax.tree.map(lambda leaf: leaf + 1, PARAMS)
    state, scheduler = opt.init(PARAMS), torch_plateau([])
    for loss in LOSSES:
        moved, state = step(ones, state, PARAMS)
        assert -moved["bias"][0] == scheduler.optimizer.param_groups[0]["lr"]
        state = schedules.update_plateau(state, loss)
        fed(scheduler, [loss])


def test_each_group_keeps_its_rate_and_its_floor():
    model = linear()
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.25}]
    scheduler = torch_plateau(LOSSES, groups, min_lr=[0.0, 0.125])
    floored = schedules.reduce_lr_on_plateau(0.25, min_lr=0.125, **OPTIONS)
    opt = optim.groups({"bias": ("bias", optim.adam(floored))}, default=optim.adam(PLATEAU))
    exported = interop.export_optimizer_state(imported(scheduler, opt), opt, PARAMS, ORDER)
    assert [group["lr"] for group in exported["param_groups"]] == standing(scheduler)[0]
    assert interop.import_plateau(scheduler.state_dict(), group=1).min_lr == 0.125


def test_an_export_of_one_group_takes_that_group_s_clock():
    patient = schedules.reduce_lr_on_plateau(0.5, patience=7)
    by_name = {"a": ("a", optim.sgd(PLATEAU)), "b": ("b", optim.sgd(patient))}
    opt = optim.groups(by_name, default=optim.sgd(schedules.exponential_lr(0.5, 0.5)))
    params = dict.fromkeys("abc", PARAMS["bias"])
    state = opt.init(params)
    for _ in range(4):
        state = schedules.update_plateau(state, 1.0)

    def scheduler_of(group, name):
        exported = interop.export_optimizer_state(state, opt, params, [name], group=group)
        return interop.export_scheduler_state(state, opt, params, exported, group=group)

    assert [scheduler_of(name, name)["num_bad_epochs"] for name in "ab"] == [0, 3]
    assert scheduler_of("default", "c")["base_lrs"] == [0.5]


@pytest.mark.parametrize(
    ("rate", "options", "message"),
    [
        (0.5, {}, "counters of ReduceLROnPlateau are left out"),
        (PLATEAU, {"patience": 5}, "patience is 5 there and 1 here"),
        (PLATEAU, {"min_lr": 0.1}, "min_lr is 0.1 there and 0.0 here"),
    ],
)
def test_what_does_not_cross_is_named(rate, options, message):
    with pytest.warns(UserWarning, match=message):
        imported(torch_plateau(LOSSES[:2], **options), optim.adam(rate))


def test_a_plateau_on_one_side_only_is_named():
    scheduler, opt = torch_plateau(LOSSES[:2]), optim.adam(0.5)
    saved = scheduler.optimizer.state_dict()
    with pytest.warns(UserWarning, match="the plateau starts afresh"):
        interop.import_optimizer_state(saved, optim.adam(PLATEAU), PARAMS, ORDER)
    with pytest.raises(ValueError, match="holds no plateau"):
        interop.export_scheduler_state(
            opt.init(PARAMS), opt, PARAMS, saved, like=scheduler.state_dict()
        )
