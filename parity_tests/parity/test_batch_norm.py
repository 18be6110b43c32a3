"""Running statistics are recorded and judged, and flax can be given torch's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")
linen = pytest.importorskip("flax.linen")

from flax import nnx

from functrain import interop, make_trainer, optim, parity

IMAGES = np.random.default_rng(0).normal(1, 2, (4, 8, 3, 4)).astype(np.float32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Adam moves the bias before the norm by noise alone, and the running mean with it."""
    path = tmp_path_factory.mktemp("torch")
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(4, 5), "bn": torch.nn.BatchNorm1d(5)})
    start = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with parity.record_torch(path, model, optimizer):
        for x in torch.tensor(IMAGES):
            optimizer.zero_grad()
            model.bn(model.fc(x).mT).sin().mean().backward()
            optimizer.step()
    return path, start


def compare(original, path, norm, keeps_buffers=True):
    def loss_fn(params, x, buffers):
        x = x @ params["fc"]["kernel"] + params["fc"]["bias"]
        variables = {"params": params["bn"], "batch_stats": buffers["bn"]}
        y, changed = norm.apply(variables, x, False, mutable="batch_stats")
        return jnp.sin(y).mean(), {"bn": changed["batch_stats"]} if keeps_buffers else buffers

    trace, start = original
    like = {
        "params": {
            "fc": {"kernel": jnp.ones((4, 5)), "bias": jnp.ones(5)},
            "bn": {"scale": jnp.ones(5), "bias": jnp.ones(5)},
        },
        "batch_stats": {"bn": {"mean": jnp.ones(5), "var": jnp.ones(5)}},
    }
    variables = interop.import_weights(start, like)
    trainer = make_trainer(loss_fn, optim.adam(0.01), has_buffers=True)
    state = trainer.init(variables["params"], buffers=variables["batch_stats"])
    with parity.record_jax(path) as recorder:
        for x in IMAGES:
            state, _ = recorder.step(trainer, state, x)
    return parity.compare(trace, path, {"fc.weight": ("fc.kernel", "linear")})  # for no buffer


@pytest.mark.parametrize(
    ("momentum", "name", "cause"),
    [
        (0.99, "bn.running_mean", "BatchNorm's momentum is 0.99 here and 0.9 there"),
        (0.1, "bn.running_mean", "torch's 0.1 is momentum=0.9 in flax"),
        (0.9, "bn.running_var", "the running variance is biased here"),
    ],
)
def test_flax_s_conventions_are_named(original, tmp_path, momentum, name, cause):
    report = compare(original, tmp_path, linen.BatchNorm(momentum=momentum))
    assert (report.step, report.quantity, report.name) == (0, "buffers", name)
    assert cause in report.cause
    assert "24/23 times as large. parity.with_unbiased_variance" in report.cause


def test_the_remedy_agrees(original, tmp_path):
    norm = parity.with_unbiased_variance(linen.BatchNorm)(momentum=0.9)
    report = compare(original, tmp_path / "right", norm)
    assert (report.ok, len(report.errors["buffers"])) == (True, 4), report
    dropped = compare(original, tmp_path / "dropped", norm, keeps_buffers=False)
    assert dropped.cause.startswith("the running statistics do not move here")


def test_buffers_of_one_side_are_said_not_to_be_compared(original, tmp_path):
    trace, start = original
    params = {
        name: start[name].numpy() for name in ("fc.weight", "fc.bias", "bn.weight", "bn.bias")
    }
    with parity.record_jax(tmp_path) as recorder:
        recorder.add((params, params), params)
    left_out = parity.compare(trace, tmp_path).not_compared
    assert "the buffers 'bn.running_mean', 'bn.running_var', not on both sides" in left_out


def torch_variance(rows):
    layer = torch.nn.BatchNorm1d(4)
    layer(torch.tensor(rows.reshape(-1, 4)))
    return layer.running_var.numpy()


def linen_variance(x, mask=None, average=False, **options):
    layer = parity.with_unbiased_variance(linen.BatchNorm)(momentum=0.9, **options)
    variables = layer.init(jax.random.key(0), x, False)
    _, changed = layer.apply(variables, x, average, mask=mask, mutable="batch_stats")
    return changed["batch_stats"]["var"]


def nnx_variance(x, mask=None, average=False, **options):
    layer = parity.with_unbiased_variance(nnx.BatchNorm)(
        4, momentum=0.9, rngs=nnx.Rngs(0), **options
    )
    layer(x, average, mask=mask)
    return layer.var[...]


@pytest.mark.parametrize("variance", [linen_variance, nnx_variance])
def test_the_layers_keep_torch_s_variance(variance):
    x = IMAGES[0]

    @jax.jit
    def variants(x):
        split = jax.vmap(lambda x: variance(x, axis_name="batch"), axis_name="batch")(x)[0]
        masked = variance(x, mask=(jnp.arange(8) < 5)[:, None, None])
        return variance(x), variance(x.mT, axis=1), split, masked, variance(x, average=True)

    expected = [*[torch_variance(x)] * 3, torch_variance(x[:5]), np.ones(4)]
    np.testing.assert_allclose(variants(x), expected, rtol=1e-6)


def test_another_class_is_refused():
    with pytest.raises(TypeError, match=r"must be flax.linen.BatchNorm or"):
        parity.with_unbiased_variance(nnx.LayerNorm)
