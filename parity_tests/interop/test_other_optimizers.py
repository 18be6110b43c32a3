"""The hand-over of a rule from outside the package, and of a plain optax state."""

import jax
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim, parity, schedules
from parity_tests.helpers.harness import gradient_stream, random_weights
from parity_tests.helpers.relay import SHAPES, TorchRun, as_ours

START, STREAM = random_weights(SHAPES, np.float32), gradient_stream(SHAPES, np.float32, 15)
ADAM_FIELDS = {"mu": "exp_avg", "nu": "exp_avg_sq"}


class MeanSGD(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                state = self.state[param]
                state["step"] = state.get("step", 0) + 1
                state["total"] = state.get("total", 0) + param.grad
                param -= group["lr"] * state["total"] / state["step"]


def mean_sgd(lr):
    def update(param, grad, state, options, step):
        total = state["total"] + grad
        return param - options.lr * total / step, {"total": total}

    return optim.from_rule("adam", update, ["total"], lr=lr)  # the name of one of ours


def decaying(optimizer_class, gamma):
    def build(params):
        optimizer = optimizer_class(params.values(), lr=0.01)
        return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma)

    return build


CASES = {
    "own rule": (decaying(MeanSGD, 0.9), mean_sgd(schedules.exponential_lr(0.01, 0.9)), None),
    # At 0.999, optax's own `1 - b2**t` magnifies the error of a TPU's power.
    "optax adam": (
        decaying(lambda params, lr: torch.optim.Adam(params, lr, (0.8, 0.9)), 1.0),
        optax.adam(0.01, 0.8, 0.9),
        ADAM_FIELDS,
    ),
    "optax momentum": (
        decaying(lambda params, lr: torch.optim.SGD(params, lr, 0.9), 1.0),
        optim.clipped(optax.sgd(0.01, 0.9), np.inf),
        {"trace": "momentum_buffer"},
    ),
}


@pytest.mark.parametrize(("build", "opt", "fields"), CASES.values(), ids=CASES)
def test_there_and_back(device, build, opt, fields):
    unbroken = TorchRun(device, build, START)
    unbroken.run(STREAM[:5])
    params = as_ours(device.fetch_torch(unbroken.params))
    saved, position = unbroken.optimizer.state_dict(), unbroken.scheduler.state_dict()
    state = interop.import_optimizer_state(
        saved, opt, params, unbroken.order, position, optax_fields=fields
    )
    for grads in STREAM[5:10]:
        updates, state = opt.update(as_ours(grads), state, params)
        params = optax.apply_updates(params, updates)
    weights = interop.export_weights(params)
    resumed = TorchRun(device, build, {name: weights[name] for name in START})
    run = state, opt, params
    exported = interop.export_optimizer_state(*run, unbroken.order, like=saved, optax_fields=fields)
    resumed.optimizer.load_state_dict(interop.to_torch(exported))
    device.assert_same_path(
        resumed.run(STREAM[10:]), unbroken.run(STREAM[5:])[5:], START, "float32"
    )


def test_an_optax_schedule_goes_on_and_its_rate_is_not_claimed(device):
    run = TorchRun(device, decaying(torch.optim.Adam, 0.9), START)
    run.run(STREAM[:5])
    run.scheduler.step()  # as after a skipped step
    opt, params = optax.adam(optax.exponential_decay(0.01, 1, 0.9)), as_ours(START)
    saved, position = run.optimizer.state_dict(), run.scheduler.state_dict()
    state = interop.import_optimizer_state(
        saved, opt, params, run.order, position, optax_fields=ADAM_FIELDS
    )
    assert (state[0].count, state[1].count) == (5, 6)
    arguments, keywords = (
        (state, opt, params, run.order),
        {"like": saved, "optax_fields": ADAM_FIELDS},
    )
    with pytest.raises(ValueError, match=r"Pass lr=schedule\(6\)"):
        interop.export_optimizer_state(*arguments, **keywords)
    exported = interop.export_optimizer_state(*arguments, **keywords, lr=0.25)
    assert exported["param_groups"][0]["lr"] == 0.25
    with pytest.raises(ValueError, match="no slot of torch's for these fields of the state:\n  nu"):
        interop.import_optimizer_state(
            saved, opt, params, run.order, optax_fields={"mu": "exp_avg"}
        )


def test_a_step_past_the_limit_is_refused():
    saved = {"state": {0: {"step": 3e9, "total": np.ones(1)}}, "param_groups": [{"params": [0]}]}
    with pytest.raises(ValueError, match="at most 2147483647"):
        interop.import_optimizer_state(saved, mean_sgd(0.1), {"w": np.ones(1)}, ["w"])


@pytest.mark.parametrize(("lr", "agrees"), [(0.01, True), (0.011, False)])
def test_traces_of_a_rule_of_ones_own_are_compared(tmp_path, lr, agrees):
    for path, opt in ((tmp_path / "a", mean_sgd(0.01)), (tmp_path / "b", mean_sgd(lr))):
        params, state = START, opt.init(START)
        with parity.record_jax(path) as recorder:
            for grads in STREAM[:3]:
                after, next_state = jax.jit(opt.step)(grads, state, params)
                recorder.add((params, after), grads, optimizer=opt, opt_state=(state, next_state))
                params, state = after, next_state
    assert parity.compare(tmp_path / "a", tmp_path / "b").ok == agrees
    assert parity.replay(tmp_path / "a", mean_sgd(lr)).ok == agrees
