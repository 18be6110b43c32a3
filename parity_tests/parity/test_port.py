import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import optim, parity
from parity_tests.helpers.rates import torch_optimizer, torch_rates
from parity_tests.helpers.rule_cases import ROWS
from parity_tests.helpers.small_loops import new_model, params_of
from parity_tests.helpers.torch_rules import TORCH
from parity_tests.parity.test_recording import train
from parity_tests.schedules.test_torch_parity import CASES, LR, TRANSFORMERS, theirs

schedulers = torch.optim.lr_scheduler


def pasted(ported):
    exec(ported.source, namespace := {})
    return namespace["opt"]


def assert_same_rates(scheduler):
    optimizer = scheduler.optimizer
    ported = parity.port(
        {"w": optimizer.param_groups[0]["params"][0]}, optimizer, scheduler, total_steps=300
    )
    expected = torch_rates(scheduler, 300)
    opt = pasted(ported)
    state = opt.init({"w": 1.0})
    rates = jax.jit(jax.vmap(lambda count: opt.next_lr(state._replace(count=count))))(
        np.arange(300)
    )
    np.testing.assert_allclose(rates, expected, atol=1e-6 * expected.max(), rtol=0)


@pytest.mark.parametrize(
    "case", {case[0]: case for case in CASES[::-1]}.values(), ids=lambda case: case[0]
)
def test_each_scheduler(case):
    assert_same_rates(theirs(torch_optimizer(LR), *case))


@pytest.mark.parametrize(("name", "options"), dict(TRANSFORMERS).items())
def test_each_scheduler_of_transformers(name, options):
    transformers = pytest.importorskip("transformers")
    assert_same_rates(transformers.get_scheduler(name, torch_optimizer(LR), 20, 250, options))


@pytest.mark.parametrize("name", sorted(set(TORCH) - {"hf_adamw", "sparse_adam"}))
def test_each_optimizer(name):
    weights = {"w": torch.zeros(2, 2, requires_grad=True)}
    options = ROWS[name].with_rate
    ported = parity.port(weights, TORCH[name](weights.values(), 0.5, **options))
    expected = getattr(optim, name)(0.5, **options)
    assert repr(ported.optimizer) == repr(pasted(ported)) == repr(expected)


def test_groups_frozen_leaves_and_state_in_mid_run(tmp_path):
    model = new_model()
    model.extra.requires_grad_(False)
    groups = [
        {"params": model.fc1.parameters(), "betas": (0.8, 0.9)},
        {"params": model.fc2.parameters()},
    ]
    optimizer = torch.optim.AdamW(groups, amsgrad=True)
    scheduler = schedulers.OneCycleLR(optimizer, [0.01, 0.002], 20)
    train(model, [optimizer], 3, scheduler)
    ported = parity.port(model, optimizer, scheduler, params=params_of(model))
    assert ported.state["group1"].count == 3
    assert "['extra.kernel']" in ported.source
    with parity.record_torch(tmp_path, model, optimizer):
        train(model, [optimizer], 3, scheduler)
    parity.replay(tmp_path, pasted(ported), like=params_of(model)).assert_ok()


def test_the_usual_two_groups_become_no_decay():
    model = torch.nn.Linear(2, 2)
    groups = [{"params": [model.bias], "weight_decay": 0}, {"params": [model.weight]}]
    ported = parity.port(model, torch.optim.AdamW(groups, 3e-4, weight_decay=0.1))
    assert str(ported).endswith("opt = optim.adamw(0.0003, no_decay=['bias'], weight_decay=0.1)\n")


def changed_by_hand(optimizer):
    scheduler = schedulers.StepLR(optimizer, 5)
    optimizer.param_groups[0]["lr"] = 0.5
    return scheduler


@pytest.mark.parametrize(
    ("optimizer_class", "scheduler", "message"),
    [
        (type("MyAdam", (torch.optim.Adam,), {}), None, r"(?s)Pass rule=.*MyAdam"),
        (
            torch.optim.SGD,
            lambda o: type("MyLR", (schedulers.StepLR,), {})(o, 2),
            r"(?s)Pass schedule=.*MyLR",
        ),
        (
            torch.optim.SGD,
            lambda o: schedulers.LambdaLR(o, abs),
            r"LambdaLR\s+without\s+total_steps",
        ),
        (torch.optim.SGD, lambda o: schedulers.StepLR(o, 2) and None, r"has\s+set\s+the\s+rate"),
        (torch.optim.SGD, changed_by_hand, r"group\s+has\s+0.5"),
    ],
)
def test_what_cannot_be_translated_is_named(optimizer_class, scheduler, message):
    model = new_model()
    optimizer = optimizer_class(model.parameters())
    with pytest.raises(ValueError, match=message):
        parity.port(model, optimizer, scheduler and scheduler(optimizer))


def test_a_rate_set_by_hand_is_asked_for():
    model = new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(3):
        optimizer.param_groups[0]["lr"] = 0.001 * (step + 1)
        train(model, [optimizer], 1)
    with pytest.raises(ValueError, match="Pass schedule="):
        parity.port(model, optimizer)


@pytest.mark.filterwarnings("error::UserWarning")
def test_two_optimizers_become_groups(tmp_path):
    model = new_model()
    muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 0.02)
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.ndim == 1], 0.01)
    scheduler = schedulers.ExponentialLR(adamw, 0.5)
    train(model, [muon, adamw], 2, scheduler)
    ported = parity.port(model, [muon, adamw], [None, scheduler], params=params_of(model))
    assert ported.state["group1"].count == 2
    with parity.record_torch(tmp_path, model, [muon, adamw]):
        train(model, [muon, adamw], 2, scheduler)
    parity.replay(tmp_path, pasted(ported), like=params_of(model)).assert_ok()


@pytest.mark.parametrize("tells_scheduler", [False, True])
@pytest.mark.parametrize("name", ["Adam", "SGD"])
def test_a_scheduler_that_counts_epochs(tmp_path, name, tells_scheduler):
    model = new_model()
    optimizer = getattr(torch.optim, name)(model.parameters(), 0.01)
    scheduler = schedulers.ExponentialLR(optimizer, 0.5)

    def train_epochs(epochs):
        for _ in range(epochs):
            train(model, [optimizer], 3)
            scheduler.step()

    train_epochs(2)
    with pytest.raises(ValueError, match="Pass steps_per_epoch="):
        parity.port(model, optimizer, scheduler)
    ported = parity.port(model, optimizer, scheduler, params=params_of(model), steps_per_epoch=3)
    assert ported.state.count == 6
    clock = {"scheduler": scheduler} if tells_scheduler else {"first_step": 6}
    with parity.record_torch(tmp_path, model, optimizer, **clock):
        train_epochs(2)
    parity.replay(tmp_path, pasted(ported), like=params_of(model)).assert_ok()
