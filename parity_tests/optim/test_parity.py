"""Each rule against live PyTorch, on what torch's own test inputs leave out."""

import inspect

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from functrain import interop, optim, schedules
from parity_tests.helpers.optimizer_runs import assert_parity, inputs, run_ours, run_torch, stepper
from parity_tests.helpers.rule_cases import ROWS
from parity_tests.helpers.torch_rules import TORCH, WITHOUT_DECAY, bound_for, shapes_for
from parity_tests.reference import schedulers

CASES = [(name, options) for name, row in ROWS.items() for options in row.cases]
IMPLEMENTATION = {"self", "params", "foreach", "fused", "capturable", "differentiable"}


def case_id(value):
    return ",".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None


@pytest.mark.quick_for_every_rule
@pytest.mark.slow_unless("dtype", {"float64"})
@pytest.mark.parametrize(("name", "options"), CASES, ids=case_id)
def test_options(device, dtype, name, options):
    def build(params):
        return TORCH[name](params.values(), **options)

    opt, given = getattr(optim, name)(**options), inputs(dtype, shapes_for(name))
    assert_parity(device, dtype, opt, build, *given, bound_for(name, dtype))


@pytest.mark.quick_for_every_rule
@pytest.mark.parametrize("name", TORCH)
def test_every_numerical_option_has_torch_s_name_and_default(name):
    def defaults(function, left_out):
        parameters = inspect.signature(function).parameters
        return {key: p.default for key, p in parameters.items() if key not in left_out}

    only_ours = {"no_decay", "mapping", "max_lr_snapshot"}
    assert defaults(getattr(optim, name), only_ours) == defaults(TORCH[name], IMPLEMENTATION)


@pytest.mark.parametrize("name", TORCH)
def test_moving_rate_no_decay_and_occasional_gradients(device, dtype, name):
    options = {"momentum": 0.9, "dampening": 0.5} if name == "sgd" else ROWS[name].with_rate
    decay = {} if name in WITHOUT_DECAY else {"weight_decay": 0.1}
    lr = 1.0 if name == "adadelta" else 0.01

    def build(params):
        decayed = [p for key, p in params.items() if key != "bias"]
        groups = [{"params": decayed}, {"params": [params["bias"]], **dict.fromkeys(decay, 0.0)}]
        optimizer = TORCH[name](groups, lr=lr, **options, **decay)
        return stepper(optimizer, schedulers.warmup_cosine(optimizer, 20, 180, 0.1))

    rate, spared = schedules.warmup_cosine(lr, 20, 180, 0.1), decay and {"no_decay": "bias"}
    opt = getattr(optim, name)(rate, **options, **decay, **spared)
    given = inputs(dtype, shapes_for(name), sometimes=["conv"])
    assert_parity(device, dtype, opt, build, *given, bound_for(name, dtype))


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_momentum_and_decay_as_schedules(device, dtype, name):
    def momentum(step):
        return 0.95 - step / 1024

    def decay(step):
        return step / 512

    def options(momentum, decay):
        moving = {"momentum": momentum} if name == "sgd" else {"betas": (momentum, 0.999)}
        return {**moving, "weight_decay": decay}

    def build(params):
        optimizer = TORCH[name](params.values(), lr=0.01)

        def step(number):
            optimizer.param_groups[0].update(options(momentum(number), decay(number)))
            stepper(optimizer)(number)

        return step

    opt = getattr(optim, name)(
        0.01, **options(lambda t: momentum(t.astype(dtype)), lambda t: decay(t.astype(dtype)))
    )
    assert_parity(device, dtype, opt, build, *inputs(dtype))


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("muon", {"tall.weight": (32, 4), "wide.weight": (4, 32)}),
        ("hf_adafactor", {"fc.weight": (5, 3), "c2.weight": (4, 3, 2, 5)}),
        ("adafactor", {"fc.weight": (5, 3), "c1.weight": (4, 3, 2), "c2.weight": (4, 3, 2, 5)}),
    ],
)
def test_flax_kernels_take_torch_s_orientation(device, name, shapes):
    like = {
        key.replace("weight", "kernel"): np.zeros(s[2:] + s[1::-1], "f4")
        for key, s in shapes.items()
    }
    start, stream = inputs(np.float32, shapes, steps=50)
    kernels, *grads = (jax.device_get(interop.import_weights(x, like)) for x in [start, *stream])
    ours = [
        interop.export_weights(p) for p in run_ours(device, getattr(optim, name)(), kernels, grads)
    ]
    theirs = run_torch(device, lambda params: TORCH[name](params.values()), start, stream)
    device.assert_same_path(ours, theirs, start, bound_for(name, "float32"))


def test_asgd_s_average(device, dtype):
    start, stream = inputs(dtype, {"w": (5, 3)}, steps=60)
    param, opt = torch.nn.Parameter(device.tensor(start["w"])), optim.asgd(t0=20)
    optimizer, step = torch.optim.ASGD([param], t0=20), jax.jit(opt.step)
    params, state, ours, theirs = device.put(start), opt.init(device.put(start)), [], []
    for grads in stream:
        param.grad = device.tensor(grads["w"])
        optimizer.step()
        params, state = step(device.put(grads), state, params)
        ours.append(device.fetch(state.ax))
        theirs.append(device.fetch_torch({"w": optimizer.state[param]["ax"]}))
    device.assert_same_path(ours, theirs, start, bound_for("asgd", dtype))


@pytest.mark.parametrize("every", [1, 3])
@pytest.mark.parametrize("given", ["indices", "mask"])
def test_sparse_adam_moves_looked_up_rows_even_at_zero_gradient(device, dtype, every, given):
    start, stream = inputs(dtype, {"table": (9, 2)}, steps=60)
    lookups = np.random.default_rng(0).integers(9, size=(60, 2, 2))
    table = torch.nn.Parameter(device.tensor(start["table"]))
    optimizer, opt = torch.optim.SparseAdam([table], 0.01), optim.sparse_adam(0.01)
    opt = optim.accumulate(opt, every, "sum")
    params, step, ours, theirs = device.put(start), jax.jit(opt.step), [], []
    state = opt.init(params)
    for number, (ids, grads) in enumerate(zip(lookups, stream, strict=True)):
        upstream = grads["table"][:4].reshape(2, 2, 2) * (number % 4 != 3)
        rows = torch.nn.functional.embedding(device.tensor(ids), table, sparse=True)
        rows.backward(device.tensor(upstream))
        if number % every == every - 1:
            stepper(optimizer)(number)
        dense = np.zeros((9, 2), dtype)
        np.add.at(dense, ids, upstream)
        touched = ids if given == "indices" else np.isin(np.arange(9), ids)
        params, state = step(device.put({"table": dense}), state, params, rows={"table": touched})
        ours.append(device.fetch(params))
        theirs.append(device.fetch_torch({"table": table}))
    device.assert_same_path(ours, theirs, start, dtype.name)


def test_sparse_adam_finds_the_rows_itself(device, dtype):
    start, stream = inputs(dtype, {"table": (9, 2)})
    for number, grads in enumerate(stream):
        grads["table"][number % 3 :: 4] = 0
    opt = optim.sparse_adam()
    assert_parity(device, dtype, opt, lambda p: TORCH["sparse_adam"](p.values()), start, stream)
