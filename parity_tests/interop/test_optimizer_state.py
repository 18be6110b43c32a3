import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from functrain import bundles, interop, optim, precision, schedules
from parity_tests.helpers.harness import gradient_stream, random_weights
from parity_tests.helpers.relay import SHAPES, TorchRun, as_ours, relay
from parity_tests.helpers.rule_cases import ROWS
from parity_tests.helpers.torch_rules import TORCH, WITHOUT_DECAY, bound_for
from parity_tests.reference import schedulers

RATE = schedules.warmup_cosine(0.01, 5, 40)
START = random_weights(SHAPES, np.float32)
STREAM = gradient_stream(SHAPES, np.float32, 12)


def builder(optimizer_class=torch.optim.AdamW, spared=("weight_decay",), **options):
    def build(params):
        bias = params["fc.bias"]
        rest = [param for param in params.values() if param is not bias]
        groups = [{"params": [bias], **dict.fromkeys(spared, 0.0)}, {"params": rest}]
        optimizer = optimizer_class(groups, lr=0.01, **dict.fromkeys(spared, 0.1), **options)
        return optimizer, schedulers.warmup_cosine(optimizer, 5, 40)

    return build


def ours(name="adamw", lr=RATE, **options):
    return getattr(optim, name)(lr, no_decay="*.bias", **{"weight_decay": 0.1, **options})


def example(name):
    """The decay is left to `ours` and `builder`."""
    options = ROWS[name].example
    return {key: options[key] for key in options if key not in ("weight_decay", "no_decay")}


@pytest.mark.parametrize(("name", "options"), [("sgd", {}), *((n, example(n)) for n in ROWS)])
def test_there_and_back(device, name, options):
    if name in WITHOUT_DECAY:
        opt, build = getattr(optim, name)(RATE), builder(TORCH[name], spared=())
    else:
        opt, build = ours(name, **options), builder(TORCH[name], **options)
    shapes = SHAPES
    if name == "muon":
        shapes = dict.fromkeys(SHAPES, (3, 3))
    runs = relay(device, opt, build, shapes, use_like=name in WITHOUT_DECAY)
    device.assert_same_path(*runs, bound_for(name, "float32"))


def test_there_and_back_through_wrappers_and_groups(device):
    grouped = optim.groups({"bias": ("*.bias", ours())}, default=ours())
    opt = optim.skip_nonfinite(optim.master_weights(optim.freeze(grouped, "fc.*", until=0)))
    device.assert_same_path(*relay(device, opt, builder(), use_like=True), "float32")


@pytest.fixture
def trained(device):
    run = TorchRun(device, builder(), START)
    run.run(STREAM[:10])
    return run


def imported(run, opt, order=None, **options):
    params = as_ours(run.device.fetch_torch(run.params))
    return interop.import_optimizer_state(
        run.optimizer.state_dict(), opt, params, order or run.order, **options
    )


def test_both_clocks_go_on(trained):
    state = imported(trained, ours())
    assert (state.count, state.step.tolist()) == (10, [10] * 4)
    moment = trained.optimizer.state[trained.params["fc.weight"]]["exp_avg"]
    np.testing.assert_array_equal(state.exp_avg["fc.kernel"], moment.T.cpu())
    trained.scheduler.step()  # as after a skipped step
    state = imported(trained, ours(), scheduler=trained.scheduler.state_dict())
    assert (state.count, state.step.tolist()) == (11, [10] * 4)


def test_wrappers_go_on_counting(trained):
    state = imported(trained, optim.freeze(optim.accumulate(ours(), 4, first=1), "fc.*", until=99))
    assert (state.calls, state.inner.windows, state.inner.calls) == (37, 10, 0)


@pytest.mark.parametrize(
    ("opt", "message"),
    [
        (ours(weight_decay=1e-4), "weight_decay is 0.1 there and 0.0001 here, for .* and 2 more"),
        (
            optim.adamw(RATE, weight_decay=0.1),
            "weight_decay is 0.0 there and 0.1 here, for 'fc.bias'",
        ),
        (ours(betas=(0.9, 0.95)), r"betas is \(0.9, 0.999\) there and \(0.9, 0.95\) here"),
        (ours(lr=lambda step: RATE(step - 1)), "lr is"),
        (ours("adam"), "decoupled_weight_decay is True there and False here"),
        (ours("hf_adamw", eps=1e-8), "transformers' AdamW"),
        (optim.freeze(ours(), "conv.*"), "'conv.kernel' is frozen here"),
    ],
)
def test_disagreements_are_reported(trained, opt, message):
    with pytest.warns(UserWarning, match=message):
        imported(trained, opt)


@pytest.mark.parametrize(
    ("opt", "change", "message"),
    [
        (ours("sgd", momentum=0.9), None, r"sgd keeps \['momentum_buffer'\], but saved has \['exp"),
        (optax.adamw(0.1), None, "plain optax"),
        (ours(), lambda order: order[1:], "only here: 'fc.bias'"),
        (ours(), lambda order: [*order, "head.bias"], "only in order: 'head.bias'"),
        (ours(), lambda order: [*order, "fc.bias"], "'fc.bias' is named twice"),
        (ours(), lambda order: order[::-1], r"expected shape \(3,\), found .* Is order right"),
    ],
)
def test_bad_input(trained, opt, change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        imported(trained, opt, change and change(trained.order))


def test_saved_names_catch_a_wrong_order_among_leaves_of_one_shape():
    named = [(name, torch.zeros(2, requires_grad=True)) for name in "ab"]
    saved, params = torch.optim.SGD(named).state_dict(), {"a": jnp.ones(2), "b": jnp.ones(2)}
    assert interop.import_optimizer_state(saved, optim.sgd(), params, ["a", "b"]).count == 0
    with pytest.raises(ValueError, match="saved has 'a' where order has 'b'"):
        interop.import_optimizer_state(saved, optim.sgd(), params, ["b", "a"])


def test_a_whole_file_is_not_an_optimizer_s_state():
    with pytest.raises(ValueError, match=r"got the keys \['model', 'optimizer'\]"):
        interop.import_optimizer_state({"model": 0, "optimizer": 0}, optim.sgd(), {"w": 1.0}, ["w"])


def test_export_refuses_to_merge_different_settings_and_to_drop_an_open_window():
    params, opt = as_ours(START), optim.accumulate(ours(), 2)
    with pytest.raises(ValueError, match=r"'fc.kernel' and 'fc.bias' are in one param_group"):
        interop.export_optimizer_state(opt.init(params), opt, params, [list(SHAPES)])
    _, state = jax.jit(opt.step)(params, opt.init(params), params)
    with pytest.raises(ValueError, match="Finish the window, or call flush"):
        interop.export_optimizer_state(state, opt, params, list(SHAPES))


def test_anigen_s_flat_master(device):
    def flat(arrays):
        return {"flat": np.concatenate([arrays[name].ravel() for name in SHAPES])}

    def build(params):
        optimizer = torch.optim.AdamW(params.values(), 0.01)
        return optimizer, schedulers.warmup_cosine(optimizer, 5, 40)

    stream, order, opt = list(map(flat, STREAM)), list(SHAPES), optim.adamw(RATE)
    first = TorchRun(device, build, flat(START))
    first.run(stream[:10])
    params = interop.import_flat(first.params["flat"], as_ours(START), order)
    state = interop.import_optimizer_state(first.optimizer.state_dict(), opt, params, order)
    params, state = jax.jit(opt.step)(as_ours(STREAM[10]), state, params)
    last = TorchRun(device, build, {"flat": interop.export_flat(params, order)})
    exported = interop.export_optimizer_state(state, opt, params, order, flat=True)
    last.optimizer.load_state_dict(interop.to_torch(exported))
    device.assert_same_path(
        last.run(stream[11:]), first.run(stream[10:])[1:], flat(START), "float32"
    )


def test_elias_s_optimizers_keep_their_own_positions():
    params = {"tf": {"w": jnp.ones(2)}, "labels": jnp.ones(9), "rest": jnp.ones(3)}
    opt = bundles.elias("adamw", 0.01, 1e-4, 0.02, 9, 4, total_steps=100)
    orders, state = {"tf": ["tf.w"], "wl": ["labels"], "other": ["rest"]}, opt.init(params)
    step = jax.jit(opt.step)
    for _ in range(9):
        params, state = step(params, state, params)
    run = state, opt, params
    saved = [interop.export_optimizer_state(*run, orders[g], group=g) for g in orders]
    positions = [
        interop.export_scheduler_state(*run, one, group=g)
        for one, g in zip(saved, orders, strict=True)
    ]
    assert [position["last_epoch"] for position in positions] == [9, 3, 3]
    back = interop.import_optimizer_state(saved, opt, params, list(orders.values()), positions)
    jax.tree.map(np.testing.assert_array_equal, back, state)
    positions[0]["last_epoch"] = 11
    with pytest.warns(UserWarning, match="torch saved none of its 2 gradients"):
        back = interop.import_optimizer_state(saved, opt, params, list(orders.values()), positions)
    assert back["wl"].calls == 2


def test_the_state_of_an_nnx_optimizer_and_a_module_s_layouts():
    nnx = pytest.importorskip("flax.nnx")
    layer, model = torch.nn.ConvTranspose1d(2, 2, 3), nnx.ConvTranspose(2, 2, 3, rngs=nnx.Rngs(0))
    optimizer, opt = torch.optim.Adam(layer.parameters()), optim.adam()
    layer(torch.randn(2, 4)).square().sum().backward()
    optimizer.step()
    state = interop.import_optimizer_state(optimizer.state_dict(), opt, model, ["weight", "bias"])
    holder = nnx.Optimizer(model, opt, wrt=nnx.Param)
    nnx.update(holder.opt_state, nnx.state(nnx.as_pure(state)))
    moments = {name: optimizer.state[p]["exp_avg"] for name, p in layer.named_parameters()}
    expected = interop.import_weights(moments, model).kernel[...]
    np.testing.assert_array_equal(holder.opt_state.exp_avg["kernel"][...], expected)
    exported = interop.export_optimizer_state(holder.opt_state, opt, model, ["weight", "bias"])
    np.testing.assert_array_equal(exported["state"][0]["exp_avg"], moments["weight"])


def test_grad_scaler_goes_on():
    def clean_steps(scaler, count):
        param = torch.nn.Parameter(torch.ones(()))
        for _ in range(count):
            scaler.scale(param).backward()
            scaler.step(torch.optim.SGD([param]))
            scaler.update()
        return scaler

    first = clean_steps(torch.amp.GradScaler("cpu", 8.0, growth_interval=3), 4)
    scale = interop.import_loss_scale(first.state_dict(), precision.DynamicScale(growth_interval=3))
    last = torch.amp.GradScaler("cpu")
    last.load_state_dict(interop.export_loss_scale(scale.update(True)))
    assert clean_steps(last, 1).state_dict() == clean_steps(first, 2).state_dict()
    with pytest.warns(UserWarning, match="growth_interval is 3 in the saved scaler and 2000 here"):
        interop.import_loss_scale(first.state_dict(), precision.DynamicScale())


@pytest.mark.parametrize("log_scale", [20.0, 17.234, 21.5, -3.001])
def test_log_scale_goes_on(log_scale):
    scale = interop.import_loss_scale(log_scale, precision.LogScale())
    assert scale.value == np.float32(2**log_scale)
    assert interop.export_loss_scale(scale.update(True)) == pytest.approx(log_scale + 0.001)


def test_a_log_scale_that_no_run_reaches_is_refused():
    with pytest.raises(ValueError, match=r"Start a LogScale\(init=17.00005\)"):
        interop.import_loss_scale(17.00005, precision.LogScale())


def test_gpt2_example(device):
    pytest.importorskip("transformers")
    pytest.importorskip("flax")
    from examples import hand_over

    errors = hand_over.main(tiny=True)
    assert errors["whole state"] < 1e-4 < errors["weights alone"]
