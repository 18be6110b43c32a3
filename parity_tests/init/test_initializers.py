"""Initializers against the distributions of live torch."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
stats = pytest.importorskip("scipy.stats")

from functrain import init, interop

KEY, nn = jax.random.key(0), torch.nn
# A layout, its shape here, and its shape in torch.
LINEAR = "conv", (512, 32), (32, 512)
CONV = "conv", (3, 4, 8, 128), (128, 8, 3, 4)
TRANSPOSED = "conv_transpose", (3, 4, 8, 128), (8, 128, 3, 4)
SAME = "same", (32, 512), (32, 512)


def both(name, arguments, layout, ours, theirs):
    torch.manual_seed(0)
    expected = getattr(nn.init, f"{name}_")(torch.empty(theirs), *arguments).numpy()
    drawn = getattr(init, name)(*arguments, **({"layout": layout} if layout else {}))(KEY, ours)
    mapping = {"w": ("w", layout or "same")}
    return interop.export_weights({"w": drawn}, mapping)["w"], expected


def is_same_distribution(a, b):
    return stats.ks_2samp(np.ravel(a), np.ravel(b)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "arguments", "shapes"),
    [
        ("uniform", (-1, 3), (None, *SAME[1:])),
        ("normal", (1, 0.02), (None, *SAME[1:])),
        ("trunc_normal", (0, 0.02), (None, *SAME[1:])),
        ("trunc_normal", (1, 2, -1, 2), (None, *SAME[1:])),
        ("xavier_uniform", (2.0,), CONV),
        ("xavier_normal", (), LINEAR),
        *(("kaiming_uniform", (0.5,), shapes) for shapes in (LINEAR, CONV, TRANSPOSED, SAME)),
        *(
            ("kaiming_normal", (0, "fan_out", "tanh"), shapes)
            for shapes in (LINEAR, CONV, TRANSPOSED)
        ),
        ("orthogonal", (2.0,), CONV),
        ("sparse", (0.3, 0.1), LINEAR),
    ],
)
def test_distribution(name, arguments, shapes):
    ours, theirs = both(name, arguments, *shapes)
    assert is_same_distribution(ours, theirs)
    assert not is_same_distribution(ours * 1.15, theirs)


@pytest.mark.parametrize(
    ("name", "arguments", "shapes"),
    [
        ("dirac", (2,), CONV),
        ("dirac", (), TRANSPOSED),
        ("eye", (), (None, (2, 3), (2, 3))),
        ("constant", (0.3,), (None, (2,), (2,))),
        ("ones", (), (None, (2,), (2,))),
        ("zeros", (), (None, (2,), (2,))),
    ],
)
def test_fixed_values(name, arguments, shapes):
    np.testing.assert_array_equal(*both(name, arguments, *shapes))


def test_structure_lies_along_torch_s_axes():
    ours, theirs = both("sparse", (0.3,), *LINEAR)
    np.testing.assert_array_equal((ours == 0).sum(0), (theirs == 0).sum(0))
    ours, theirs = (w.reshape(128, -1) for w in both("orthogonal", (), *CONV))
    np.testing.assert_allclose(ours.T @ ours, theirs.T @ theirs, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["linear", "conv2d", "sigmoid", "tanh", "relu", "leaky_relu", "selu"]
)
def test_gain(name):
    assert init.calculate_gain(name) == nn.init.calculate_gain(name)


@pytest.mark.parametrize("framework", ["flax.nnx", "equinox"])
def test_defaults_of_a_whole_model(framework):
    library = pytest.importorskip(framework)
    torch.manual_seed(0)
    theirs = nn.ModuleList(
        [
            nn.Linear(256, 512),
            nn.Conv1d(4, 512, 3),
            nn.ConvTranspose1d(4, 512, 3),
            nn.Embedding(64, 64),
        ]
    ).append(nn.GroupNorm(2, 4))
    if framework == "equinox":
        layers, keyword = library.nn, {"key": KEY}
        model = [layers.Linear(256, 512, **keyword), layers.Conv1d(4, 512, 3, **keyword)]
        model += [layers.ConvTranspose1d(4, 512, 3, **keyword), layers.Embedding(64, 64, **keyword)]
        model += [jax.tree.map(lambda x: x + 5, layers.GroupNorm(2, 4))]
    else:
        keyword = {"rngs": library.Rngs(0)}
        model = [library.Linear(256, 512, **keyword), library.Conv(4, 512, 3, **keyword)]
        model += [library.ConvTranspose(4, 512, 3, **keyword), library.Embed(64, 64, **keyword)]
        model += [jax.tree.map(lambda x: x + 5, library.GroupNorm(4, 2, **keyword))]
    ours = interop.export_weights(init.reset_parameters(model, KEY))
    for name, expected in theirs.state_dict().items():
        assert is_same_distribution(ours[name], expected), name
    assert (ours["4.weight"].tolist(), ours["4.bias"].tolist()) == ([1] * 4, [0] * 4)


def test_defaults_as_flax_initializers():
    nnx = pytest.importorskip("flax.nnx")
    options = {"kernel_init": init.default_kernel(), "bias_init": init.default_bias(256)}
    layer = nnx.Linear(256, 512, **options, param_dtype="bfloat16", rngs=nnx.Rngs(0))
    assert layer.kernel[...].dtype == "bfloat16"
    assert np.float32(layer.kernel[...]).std() == pytest.approx(0.036, abs=5e-4)
    assert 0.06 < abs(layer.bias[...]).max() <= 1 / 16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: init.kaiming_normal()(KEY, (3,)), r"needs 2 to 5 axes, got shape \(3,\)"),
        (lambda: init.kaiming_normal(mode="fan_avg"), "mode must be one of"),
        (lambda: init.calculate_gain("gelu"), "nonlinearity must be one of"),
        (lambda: init.xavier_normal(layout="nchw"), "layout must be one of"),
        (lambda: init.uniform(1, 0), "b must be at least 1"),
        (lambda: init.dirac(3)(KEY, (3, 2, 4)), "groups=3 must divide the 4 outputs"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
