"""Faults that a step's numbers nearly hide, and what "agree" says of itself."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, make_trainer, optim, parity
from functrain.parity._trace import Trace
from parity_tests.helpers.small_loops import (
    batches,
    jax_loss,
    new_model,
    optax_step,
    params_of,
    torch_loss,
)

BATCHES = [{**batch, "extra": np.float32(1)} for batch in batches(steps=5)]
TRAINER = make_trainer(jax_loss, optim.adamw(0.01))


def train(model, optimizer, data, loss_fn=torch_loss):
    for batch in data:
        optimizer.zero_grad()
        loss_fn(model, batch).backward()
        optimizer.step()


def record_trainer(path, trainer, state, data, **recording):
    with parity.record_jax(path, **recording) as recorder:
        for batch in data:
            state, _ = recorder.step(trainer, state, batch)
    return path


@pytest.fixture(scope="module")
def muon_trace(tmp_path_factory):
    """Gradients of low rank, with which Muon's rounding is at its worst."""
    path = tmp_path_factory.mktemp("muon")
    torch.manual_seed(0)
    model = torch.nn.Linear(48, 96, bias=False)
    optimizer = torch.optim.Muon(model.parameters(), 0.02, weight_decay=0.1)
    with parity.record_torch(path, model, optimizer):
        train(model, optimizer, torch.randn(3, 4, 48), lambda model, x: model(x).sin().sum())
    return path


@functools.cache
def muon(decay):
    return optim.muon(0.02, weight_decay=decay)


@pytest.mark.parametrize("decay", [0.0, 0.01, 0.2])
def test_muon_s_decay_is_named(muon_trace, decay):
    report = parity.replay(muon_trace, muon(decay))
    assert (report.step, report.cause) == (0, f"weight decay is {decay:g} here and 0.1 there")


@pytest.mark.parametrize("decay", [0.0, 0.1, 0.2])
def test_muon_s_decay_shows_in_the_weights_alone(muon_trace, decay):
    report = parity.replay(muon_trace, optax.chain(muon(decay)))  # which tells no options
    assert "hyperparameters" not in report.compared
    expected = None if decay == 0.1 else f"weight decay is {decay:g} here and 0.1 there"
    assert (report.ok, report.cause) == (decay == 0.1, expected)


@pytest.fixture(scope="module")
def mid_run(tmp_path_factory):
    """A trace that starts after three steps, and the trainer's state at that point."""
    path, model = tmp_path_factory.mktemp("mid_run"), new_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    train(model, optimizer, BATCHES[:3])
    state = TRAINER.init(params_of(model))
    order = [name for name, _ in model.named_parameters()]
    saved = optimizer.state_dict()
    opt_state = interop.import_optimizer_state(saved, TRAINER.optimizer, state.params, order)
    with parity.record_torch(path, model, optimizer):
        train(model, optimizer, BATCHES[3:])
    return path, state._replace(opt_state=opt_state)


def swapped(moments):
    return {**moments, "fc1.kernel": moments["fc2.kernel"], "fc2.kernel": moments["fc1.kernel"]}


def zeros(tree):
    return jax.tree.map(jnp.zeros_like, tree)


FIRST_STATES = {
    None: lambda state: state,
    "its exp_avg here is the exp_avg of 'fc2.weight' there": lambda state: state._replace(
        exp_avg=swapped(state.exp_avg), exp_avg_sq=swapped(state.exp_avg_sq)
    ),
    "its exp_avg is all zeros here": lambda state: state._replace(
        exp_avg=zeros(state.exp_avg), exp_avg_sq=zeros(state.exp_avg_sq)
    ),
    "its exp_avg differs: it is transposed": lambda state: state._replace(
        exp_avg=jax.tree.map(jnp.transpose, state.exp_avg)
    ),
    "it has had 4 updates here and 3 there": lambda state: state._replace(step=state.step + 1),
    "the optimizer's state starts afresh here, and is in mid-run there": zeros,
}


@pytest.mark.parametrize("cause", FIRST_STATES)
def test_a_wrong_first_state_is_named(mid_run, tmp_path, cause):
    trace, state = mid_run
    state = state._replace(opt_state=FIRST_STATES[cause](state.opt_state))
    report = parity.compare(trace, record_trainer(tmp_path, TRAINER, state, BATCHES[3:]))
    expected = (0, "initial optimizer state", "fc1.weight") if cause else (None, None, None)
    assert (report.step, report.quantity, report.name, report.cause) == (*expected, cause)


ADAMW = optax.adamw(0.01, weight_decay=0.01)


@pytest.mark.parametrize(
    ("change", "tells_state", "cause"),
    [
        (lambda adam: adam, True, None),
        (lambda adam: adam._replace(mu=swapped(adam.mu)), True, "is the exp_avg of 'fc2.weight'"),
        (zeros, False, "starts afresh here"),
    ],
)
def test_the_first_state_of_an_optax_loop(mid_run, tmp_path, change, tells_state, cause):
    trace, start = mid_run
    params, ours = start.params, start.opt_state
    adam = optax.ScaleByAdamState(ours.step[0], ours.exp_avg, ours.exp_avg_sq)
    state = (change(adam), *ADAMW.init(params)[1:])
    with parity.record_jax(tmp_path) as recorder:
        for batch in BATCHES[3:]:
            after, new_state, _, grads = optax_step(ADAMW, params, state, batch, 1.0)
            told = {"optimizer": ADAMW, "opt_state": (state, new_state)} if tells_state else {}
            recorder.add((params, after), grads, **told)
            params, state = after, new_state
    report = parity.compare(trace, tmp_path)
    assert report.quantity == (cause and "initial optimizer state"), report
    assert str(cause) in str(report.cause)


def test_a_hyperparameter_that_these_steps_hide_is_named(mid_run):
    report = parity.replay(mid_run[0], optim.adamw(0.01, eps=1e-10))
    assert (report.quantity, report.expected, report.found) == ("hyperparameters", 1e-8, 1e-10)
    assert report.cause == "eps is 1e-10 here and 1e-8 there"
    assert max(report.errors["weights"].values()) < 1


def test_agreement_says_what_it_covers(mid_run, tmp_path):
    trace, state = mid_run
    record_trainer(tmp_path, TRAINER, state, BATCHES[3:], leaves="fc*")
    *lines, sensitivity = str(parity.compare(trace, tmp_path)).splitlines()
    assert re.fullmatch(
        r"  smallest fault that would show: 11% of a gradient, 0.0[2-5]\d?% of an update",
        sensitivity,
    )
    assert lines == [
        "The runs agree for 2 steps.",
        "  compared: initial weights, initial optimizer state, gradients, rate, optimizer state, "
        "weights, hyperparameters",
        "  not compared: 'extra.weight', not trained or not recorded; "
        "loss, which one side does not tell",
    ]


def with_changed_gradient(mid_run, path, change):
    """The trace's own steps, with `change` made to one gradient from the second step on."""
    with parity.record_jax(path) as recorder:
        for step in Trace(mid_run[0]):
            grads = dict(step.grads)
            if step.number:
                grads["fc2.weight"] = change(grads["fc2.weight"])
            recorder.add((step.weights_before, step.weights), grads)
    return parity.compare(mid_run[0], path)


def test_a_gradient_that_goes_wrong_later_shows_as_the_report_says(mid_run, tmp_path):
    stated = with_changed_gradient(mid_run, tmp_path / "same", lambda g: g).resolution["gradients"]
    signs = np.random.default_rng(0).choice(np.float32([-1, 1]), (6, 6))
    for share in (0.9 * stated, 1.01 * stated):
        report = with_changed_gradient(
            mid_run, tmp_path / str(share), lambda g, s=share: g + s * signs * g
        )
        assert (report.errors["gradients"][1] > 1) == (share > stated)
    report = with_changed_gradient(mid_run, tmp_path / "scaled", lambda g: 1.02 * g)
    assert (report.step, report.quantity, report.name) == (1, "gradients", "fc2.weight")
    assert report.cause == "its gradient is 1.02 times as large here"


def test_a_leaf_that_is_frozen_only_in_torch(tmp_path):
    model = new_model()
    state = TRAINER.init(params_of(model))
    model.extra.requires_grad_(False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.01)
    with parity.record_torch(tmp_path / "torch", model, optimizer):
        train(model, optimizer, BATCHES[:1])
    record_trainer(tmp_path / "jax", TRAINER, state, BATCHES[:1])
    report = parity.compare(tmp_path / "torch", tmp_path / "jax")
    assert (report.name, report.cause) == ("extra.weight", "it is frozen there, and moves here")


class Normed(torch.nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.embed = torch.nn.Embedding(8, 16)
        self.norm = torch.nn.LayerNorm(16)
        self.drop = torch.nn.Dropout(dropout)
        self.gate = torch.nn.Linear(16, 16, bias=False)

    def forward(self, tokens):
        x = self.drop(self.norm(self.embed(tokens)))
        return (x + 0.1 * self.gate(x).tanh()).float().sin().mean()


def normed_loss(params, tokens, key=None, eps=1e-5, gate=jnp.tanh):
    x = jax.nn.standardize(params["embed.weight"][tokens], epsilon=eps)
    x = x * params["norm.weight"] + params["norm.bias"]
    if key is not None:
        x = x * jax.random.bernoulli(key, 0.9, x.shape) / 0.9
    return jnp.sin((x + 0.1 * gate(x @ params["gate.weight"].T)).astype(jnp.float32)).mean()


def compare_normed(path, dropout=0.0, half=False, has_key=False, has_loss=True, **port):
    torch.manual_seed(0)
    model, tokens = Normed(dropout), np.arange(8)
    trainer = make_trainer(
        functools.partial(normed_loss, **port),
        optim.sgd(0.1),
        jnp.bfloat16 if half else None,
        has_key=has_key,
    )
    params = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    state = trainer.init(params, key=jax.random.key(0) if has_key else None)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with parity.record_torch(
        path / "a", model, optimizer, loss=(lambda: loss) if has_loss else None
    ):
        with torch.autocast("cpu", enabled=half):
            loss = model(torch.tensor(tokens))
        loss.backward()
        optimizer.step()
    return parity.compare(path / "a", record_trainer(path / "b", trainer, state, [tokens]))


def test_agreement_in_bfloat16_says_how_little_it_sees(tmp_path):
    report = compare_normed(tmp_path, half=True, eps=1e-3)
    assert report.ok, report
    assert 0.0625 <= report.resolution["gradients"] < 0.125
    assert re.search(r"would show: [\d.]+% of the loss, [\d.]+% of a gradient", str(report))
    assert report.resolution["loss"] >= 0.0625
    assert "record both sides in float32" in str(report)
    assert not compare_normed(tmp_path / "float32", eps=1e-3).ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"dropout": 0.1}, "on there: 'drop' (Dropout) draws"), ({"has_key": True}, "on here")],
)
def test_dropout_is_named(tmp_path, options, cause):
    report = compare_normed(tmp_path, **options)
    assert report.cause.startswith(f"dropout, or other noise, is {cause}")


@pytest.mark.parametrize("has_loss", [True, False])
def test_a_fault_of_the_model_points_to_the_worst_leaves(tmp_path, has_loss):
    report = compare_normed(tmp_path, has_loss=has_loss, gate=jnp.sin)
    assert (report.name, report.cause) == (None if has_loss else "gate.weight", None)
    errors = report.leaf_errors["gradients"]
    assert next(iter(errors)) == "gate.weight"
    assert errors["embed.weight"] > 1
    assert "differ most, for their size: 'gate.weight' by" in str(report)
    assert "parity.compare_models" in str(report)


@pytest.mark.parametrize(("error", "is_named"), [(1e-3, True), (1e-1, False)])
def test_a_small_difference_may_be_the_rounding_of_a_long_softmax(tmp_path, error, is_named):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.zeros(20_000, 1))
    weight.grad = torch.randn(20_000, 1)
    optimizer = torch.optim.SGD([weight], 0.0)
    with parity.record_torch(tmp_path / "torch", {"head": weight}, optimizer):
        optimizer.step()
    params = {"head": weight.detach().numpy()}
    with parity.record_jax(tmp_path / "jax") as recorder:
        recorder.add((params, params), {"head": weight.grad.numpy() + np.float32(error)})
    report = parity.compare(tmp_path / "torch", tmp_path / "jax")
    assert report.quantity == "gradients"
    assert ("softmax over 20,000 classes" in str(report)) == is_named
