"""Imported layers must give torch's output, and export must give torch's bits back."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")
linen = pytest.importorskip("flax.linen")
eqx = pytest.importorskip("equinox")

from flax import nnx

from functrain import interop, tree

nn, KEY = torch.nn, jax.random.key(0)


def shaped(build):
    return nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))


# Square wherever it can be, so that no shape tells the layout.
# name: (torch layer, input shape, linen layer, nnx layer, equinox layer)
LAYERS = {
    "linear": (
        lambda: nn.Linear(3, 3),
        (2, 3),
        lambda: linen.Dense(3),
        lambda rngs: nnx.Linear(3, 3, rngs=rngs),
        lambda: eqx.nn.Linear(3, 3, key=KEY),
    ),
    "embedding": (
        lambda: nn.Embedding(3, 3),
        None,
        lambda: linen.Embed(3, 3),
        lambda rngs: nnx.Embed(3, 3, rngs=rngs),
        lambda: eqx.nn.Embedding(3, 3, key=KEY),
    ),
    "conv": (
        lambda: nn.Conv2d(3, 3, 3),
        (2, 3, 5, 4),
        lambda: linen.Conv(3, (3, 3), padding="VALID"),
        lambda rngs: nnx.Conv(3, 3, (3, 3), padding="VALID", rngs=rngs),
        lambda: eqx.nn.Conv2d(3, 3, 3, key=KEY),
    ),
    "grouped conv": (
        lambda: nn.Conv1d(4, 6, 2, groups=2),
        (2, 4, 5),
        lambda: linen.Conv(6, (2,), padding="VALID", feature_group_count=2),
        lambda rngs: nnx.Conv(4, 6, (2,), padding="VALID", feature_group_count=2, rngs=rngs),
        lambda: eqx.nn.Conv1d(4, 6, 2, groups=2, key=KEY),
    ),
    "transposed conv": (
        lambda: nn.ConvTranspose2d(2, 3, 3, stride=2),
        (2, 2, 4, 3),
        lambda: linen.ConvTranspose(3, (3, 3), (2, 2), "VALID"),
        lambda rngs: nnx.ConvTranspose(2, 3, (3, 3), (2, 2), padding="VALID", rngs=rngs),
        lambda: eqx.nn.ConvTranspose2d(2, 3, 3, stride=2, key=KEY),
    ),
    "transposed conv, transposed kernel": (
        lambda: nn.ConvTranspose1d(3, 3, 3),
        (2, 3, 4),
        None,
        lambda rngs: nnx.ConvTranspose(3, 3, 3, padding="VALID", transpose_kernel=True, rngs=rngs),
        None,
    ),
    "grouped transposed conv": (
        lambda: nn.ConvTranspose1d(4, 6, 3, groups=2),
        (2, 4, 4),
        None,
        None,
        lambda: eqx.nn.ConvTranspose1d(4, 6, 3, groups=2, key=KEY),
    ),
    "layer norm": (
        lambda: nn.LayerNorm(3, eps=1e-5),
        (2, 3),
        lambda: linen.LayerNorm(epsilon=1e-5),
        lambda rngs: nnx.LayerNorm(3, epsilon=1e-5, rngs=rngs),
        lambda: eqx.nn.LayerNorm(3),
    ),
    "group norm": (
        lambda: nn.GroupNorm(2, 4),
        (2, 4, 5),
        lambda: linen.GroupNorm(2, epsilon=1e-5),
        lambda rngs: nnx.GroupNorm(4, 2, epsilon=1e-5, rngs=rngs),
        lambda: eqx.nn.GroupNorm(2, 4),
    ),
    "rms norm": (
        lambda: nn.RMSNorm(3, eps=1e-5),
        (2, 3),
        lambda: linen.RMSNorm(epsilon=1e-5),
        lambda rngs: nnx.RMSNorm(3, epsilon=1e-5, rngs=rngs),
        lambda: eqx.nn.RMSNorm(3, use_bias=False),
    ),
    "batch norm": (
        lambda: nn.BatchNorm1d(3),
        (2, 3),
        lambda: linen.BatchNorm(use_running_average=True),
        lambda rngs: nnx.BatchNorm(3, use_running_average=True, rngs=rngs),
        None,
    ),
}
FRAMEWORKS = {"linen": 2, "nnx": 3, "equinox": 4}


def randomised(layer):
    torch.manual_seed(0)
    for value in layer.state_dict().values():
        if value.is_floating_point():
            value.uniform_(0.1, 1)
    return layer.eval()


def assert_exports(device, ours, layer, mapping=None):
    exported = interop.export_weights(ours, mapping)
    expected = {k: v for k, v in layer.state_dict().items() if "num_batches" not in k}
    device.assert_same_bits([exported], [device.fetch_torch(expected)])
    layer.load_state_dict(interop.to_torch(exported))


@pytest.mark.parametrize(
    ("name", "framework"),
    [(n, f) for n, row in LAYERS.items() for f, i in FRAMEWORKS.items() if row[i]],
)
def test_layer_gives_torch_s_output(device, name, framework):
    make_torch, shape, *_ = LAYERS[name]
    layer, make, mapping = randomised(make_torch()), LAYERS[name][FRAMEWORKS[framework]], None
    x = torch.randn(shape) if shape else torch.tensor([2, 0])
    channels_last = x.movedim(1, -1).numpy() if shape else x.numpy()
    if framework == "equinox":
        ours = interop.import_weights(layer.state_dict(), eqx.filter_eval_shape(make))
        output = jax.jit(jax.vmap(lambda row: ours(row)))(x.numpy())
    elif framework == "nnx":
        ours = interop.import_weights(layer.state_dict(), shaped(make))
        output = jnp.moveaxis(jax.jit(lambda x: ours(x))(channels_last), -1, 1)
    else:
        model = linen.compact(lambda self, x: make()(x))
        model = type("Model", (linen.Module,), {"__call__": model})()
        like = jax.eval_shape(model.init, KEY, channels_last)
        mapping = {"": next(iter(like["params"]))}
        ours = interop.import_weights(layer.state_dict(), like, mapping)
        output = jnp.moveaxis(jax.jit(model.apply)(ours, channels_last), -1, 1)
    np.testing.assert_allclose(device.fetch({"y": output})["y"], layer(x).detach(), atol=3e-6)
    assert_exports(device, ours, layer, mapping)


@pytest.mark.parametrize("mode", ["ema", "batch"])
@pytest.mark.parametrize("paired", [True, False])
def test_equinox_batch_norm_statistics(device, mode, paired):
    layer, x = randomised(nn.BatchNorm1d(3)), torch.randn(3)
    if paired:
        like = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode=mode)
        ours = model, state = interop.import_weights(layer.state_dict(), like)
    else:
        ours = model = interop.import_weights(
            layer.state_dict(), eqx.nn.BatchNorm(3, "batch", mode=mode)
        )
        state = eqx.nn.State(model)
    output, _ = model(x.numpy(), state, inference=True)
    np.testing.assert_allclose(
        device.fetch({"y": output})["y"], layer(x[None])[0].detach(), atol=1e-6
    )
    assert_exports(device, ours, layer)


def test_attention_projections_keep_their_heads(device):
    layer, x = randomised(nn.Linear(4, 4)), torch.randn(3, 4)
    ours = interop.import_weights(
        layer.state_dict(), nnx.LinearGeneral(4, (2, 2), rngs=nnx.Rngs(0))
    )
    output = device.fetch({"y": ours(x.numpy())})["y"]
    np.testing.assert_allclose(output.reshape(3, 4), layer(x).detach(), atol=1e-6)
    assert_exports(device, ours, layer)


def test_a_module_s_mapping_serves_its_state_and_random_streams_are_left_alone():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.up, self.drop = nnx.ConvTranspose(2, 2, 3, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    model, saved = (
        Model(nnx.Rngs(0)),
        nn.ModuleDict({"up": nn.ConvTranspose1d(2, 2, 3)}).state_dict(),
    )
    state = interop.import_weights(saved, nnx.state(model), interop.resolve_mapping(model))
    expected = interop.import_weights(saved, model).up.kernel[...]
    np.testing.assert_array_equal(tree.named_leaves(state)["up.kernel"], expected)


def test_wrapped_and_averaged_models():
    model = nn.Sequential(nn.Linear(2, 2))
    like = [{"kernel": jnp.zeros((2, 2)), "bias": jnp.zeros(2)}]
    averaged = torch.optim.swa_utils.AveragedModel(model)
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    for ours in (
        interop.import_weights(wrapped.state_dict(), like),
        interop.import_ema(averaged.state_dict(), like),
    ):
        np.testing.assert_array_equal(ours[0]["kernel"].T, model[0].weight.detach())
    averaged.load_state_dict(interop.to_torch(interop.export_ema(ours, n_averaged=7)))
    assert averaged.n_averaged == 7


def test_half_precision_keeps_its_bits():
    saved = {"bias": torch.tensor([1, -0.0, 1e30], dtype=torch.bfloat16)}
    ours = interop.import_weights(saved, {"bias": jnp.zeros(3, jnp.bfloat16)})
    back = interop.to_torch(interop.export_weights(ours))["bias"]
    assert back.dtype == torch.bfloat16
    assert torch.equal(back.view(torch.int16), saved["bias"].view(torch.int16))
