"""`compare_models` judges a port as it will train: past its initial weights, and with dropout."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from flax import nnx
from jax.lax import stop_gradient
from torch import nn

from functrain.parity import compare_models, with_unbiased_variance
from parity_tests.helpers.ported_models.weights import arrays
from parity_tests.helpers.ported_models.wired import (
    BATCH,
    KEPT,
    LENGTH,
    WIDTH,
    Net,
    X,
    around,
    chain,
    compared,
    dense,
    layer_norm,
)


def set_to(model, **values):
    for name, value in values.items():
        nn.init.constant_(model.get_parameter(name.replace("_", ".")), value)
    return model


def nameless(model, port, **options):
    """The port closes over its weights, so only what they do tells them apart."""
    w = jax.device_put(arrays(model))
    return compare_models(model, (torch.tensor(X),), lambda x: port(w, x), (X,), **options)


def test_an_adapter_that_starts_at_zero_hides_nothing():
    model = set_to(Net(lambda m, x: m.a(x) + m.c(m.b(x))), c_weight=0, c_bias=0)
    model.a.requires_grad_(False)
    before = arrays(model)

    def port(change):
        return lambda w, x: dense(w, "a", x) + dense(w, "c", change(dense(w, "b", x)))

    report = nameless(model, port(lambda x: x))
    assert report.ok, report
    assert "the gradients of 4 of its 6 weights" in str(report)
    assert nameless(model, port(stop_gradient)).quantity == "gradients"
    for compare in (nameless, compared):
        report = compare(model, lambda w, x: dense(w, "a", x))
        assert report.name == "b"
        assert "JAX uses no array in place of 'c." in str(report)
    nameless(model, lambda w, x: dense(w, "a", x), ignore=["b.*", "c.*"]).assert_ok()
    jax.tree.map(np.testing.assert_array_equal, arrays(model), before)


@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("lacking", [None, "a.bias", "norm.weight", "norm.bias", "b.bias"])
def test_a_weight_of_zeros_or_ones_that_the_port_lacks(lacking, gradients):
    model = chain(norm=nn.LayerNorm(WIDTH))
    set_to(model, a_bias=0, norm_weight=1, norm_bias=0, b_bias=0)

    def port(w, x):
        w = w | {lacking: float(lacking == "norm.weight")}
        return dense(w, "b", layer_norm(w, dense(w, "a", x)))

    report = nameless(model, port, gradients=gradients)
    assert report.name == (lacking and lacking.partition(".")[0]), report


@pytest.mark.parametrize("gate", [0.0, 1e-6])
def test_a_fault_behind_a_gate_and_a_head_of_zero(gate):
    model = Net(lambda m, x: m.c(x + m.gate * m.b(m.act(m.a(x)))), act=nn.GELU())
    model.gate = nn.Parameter(torch.full((WIDTH,), gate))
    set_to(model, a_bias=0, b_bias=0, c_weight=0, c_bias=0)

    def port(activation):
        return lambda w, x: dense(w, "c", x + w["gate"] * around(activation)(w, x))

    def gelu(x):
        return jax.nn.gelu(x, approximate=False)

    nameless(model, port(gelu)).assert_ok()
    report = nameless(model, port(jax.nn.relu))
    assert (report.name, report.cause) == ("act", "JAX computes ReLU")
    assert "stop_gradient" in nameless(model, port(lambda x: stop_gradient(gelu(x)))).cause


def test_a_stop_gradient_behind_a_scale_that_is_no_weight():
    model = Net(lambda m, x: m.c(x + 1e-6 * m.b(m.a(x))))

    def port(change):
        return lambda w, x: dense(w, "c", x + 1e-6 * around(change)(w, x))

    compared(model, port(lambda x: x)).assert_ok()
    assert "stop_gradient" in compared(model, port(stop_gradient)).cause


def test_a_gradient_that_is_zero_on_paper_raises_no_alarm():
    model = Net(lambda m, x: m.a(x) - m.a(x).mean((0, 1)))
    compared(model, lambda w, x: dense(w, "a", x) - dense(w, "a", x).mean((0, 1))).assert_ok()


def test_equal_weights_are_told_apart_by_their_names():
    model = set_to(chain(act=nn.Tanh()), a_bias=0, b_bias=0)

    def swapped(w, x):
        return around(jnp.tanh)(w | {"a.bias": w["b.bias"], "b.bias": w["a.bias"]}, x)

    assert compared(model, swapped).name == "a"
    nameless(model, swapped).assert_ok()  # it has the same weights in other places


def test_layers_that_start_equal_must_not_share_their_weights():
    model = chain(act=nn.Tanh())
    model.b = copy.deepcopy(model.a)
    nameless(model, around(jnp.tanh)).assert_ok()
    assert not nameless(model, lambda w, x: dense(w, "a", jnp.tanh(dense(w, "a", x))))


def test_new_weights_are_found_in_stacks_and_packs():
    layer = nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    w = jax.tree.map(lambda *rows: np.stack(rows), *map(arrays, model.layers))
    for field in ("weight", "bias"):
        pieces = np.split(w.pop(f"self_attn.in_proj_{field}"), 3, axis=1)
        w |= {f"{name}.{field}": piece for name, piece in zip("qkv", pieces, strict=True)}

    def block(x, w):
        def norm(name, x):
            return layer_norm({f"norm.{own}": w[f"{name}.{own}"] for own in ("weight", "bias")}, x)

        mixed = jax.nn.softmax(dense(w, "q", x) @ dense(w, "k", x).mT / 4) @ dense(w, "v", x)
        x = norm("norm1", x + dense(w, "self_attn.out_proj", mixed))
        return norm("norm2", x + dense(w, "linear2", jax.nn.relu(dense(w, "linear1", x)))), None

    report = compare_models(
        model, (torch.tensor(X),), lambda w, x: jax.lax.scan(block, x, w)[0], (w, X)
    )
    assert report.ok, report
    assert "the gradients of 24 of its 24 weights" in str(report)


def test_a_gradient_that_is_nan_at_the_start_alone():
    model = set_to(Net(lambda m, x: m.a(x) + m.a.bias.norm()), a_bias=0)
    report = compared(model, lambda w, x: dense(w, "a", x) + jnp.linalg.norm(w["a.bias"]))
    assert (report.quantity, report.error_after) == ("gradients", np.inf)


@pytest.mark.parametrize(
    "returned",
    [
        lambda y: {"logits": y, "loss": y.mean(-1), "more": y.max()},
        lambda y: {"logits": y, "loss": y.mean(-1), "mean": y.mean()},
        lambda y: ({"logits": y, "loss": y.mean(-1)}, 2 * y),
    ],
)
def test_an_output_of_the_same_name_must_be_the_same(returned):
    model = Net(lambda m, x: {"logits": m.a(x), "loss": m.a(x).mean()})
    assert not compared(model, lambda w, x: returned(dense(w, "a", x)))
    compared(model, lambda w, x: returned(dense(w, "a", x)), ignore="loss").assert_ok()


@pytest.mark.parametrize("pooled", [True, False])
def test_classes_are_not_taken_for_as_many_positions(pooled):
    def wiring(m, x, mask):
        return m.a(x)[:, 0, :LENGTH] if pooled else m.a(x)[:, :, 0]

    def port(w, x):
        y = dense(w, "a", x)
        return (y[:, 0, :LENGTH] if pooled else y[:, :, 0]) + ~KEPT

    model, theirs = Net(wiring), (torch.tensor(X), torch.tensor(KEPT))
    assert compare_models(model, theirs, port, (arrays(model), X)).ok != pooled


@pytest.mark.parametrize(
    ("layer", "momentum", "words"),
    [
        (with_unbiased_variance(nnx.BatchNorm), 0.99, "momentum is 0.99 here and 0.9 there"),
        (nnx.BatchNorm, 0.9, "the running variance is biased"),
    ],
)
def test_the_new_statistics_are_compared(layer, momentum, words):
    port = layer(LENGTH, axis=1, momentum=momentum, rngs=nnx.Rngs(0))
    report = compare_models(nn.BatchNorm1d(LENGTH), (torch.tensor(X),), port, (X,))
    assert report.quantity == "buffers"
    assert words in report.cause


def test_a_buffer_must_be_returned_and_keep_its_old_share():
    def wiring(m, x):
        m.mean = 0.9 * m.mean + 0.1 * x.mean((0, 1))
        return m.a(x)

    def port(kept):
        return lambda w, x: (dense(w, "a", x), kept * w["mean"] + 0.1 * x.mean((0, 1)))

    model = Net(wiring)
    model.register_buffer("mean", torch.zeros(WIDTH))
    nameless(model, port(0.9)).assert_ok()
    assert nameless(model, port(0.5)).quantity == "buffers"
    assert "Return the new buffers" in compared(model, lambda w, x: dense(w, "a", x)).cause


def dropped(x, rate=0.2, seed=0):
    return jnp.where(
        jax.random.bernoulli(jax.random.key(seed), 1 - rate, x.shape), x / (1 - rate), 0
    )


@pytest.mark.parametrize(
    ("middle", "name", "words"),
    [
        (lambda x: dropped(jnp.tanh(x)), None, "None"),
        (lambda x: dropped(jnp.tanh(x.swapaxes(0, 1))).swapaxes(0, 1), None, "None"),
        (jnp.tanh, "first", "dropout is missing"),
        (lambda x: dropped(jnp.tanh(x), 0.4), "first", "rate or the shape of dropout differs"),
        (lambda x: jnp.tanh(dropped(x)), "act", "dropout is misplaced"),
        (lambda x: dropped(jnp.tanh(dropped(x, seed=2))), "act", "dropout is on here"),
        (lambda x: dropped(jax.nn.relu(x)), "act", "JAX computes ReLU"),
    ],
)
def test_both_models_get_the_same_dropout(middle, name, words):
    drops = {"first": nn.Dropout(0.2), "second": nn.Dropout(0.2), "act": nn.Tanh()}
    model = Net(lambda m, x: m.second(m.b(m.first(m.act(m.a(x))))), **drops).train()
    report = compared(model, lambda w, x: dropped(around(middle)(w, x), seed=1))
    assert report.name == name, report
    assert words in str(report.cause)


def test_a_draw_that_changed_nothing_this_time_must_be_in_the_port():
    model = Net(lambda m, x: x if torch.rand(()) < 1e-9 else m.a(x))
    assert compared(model, lambda w, x: dense(w, "a", x)).quantity == "draws"


TIES = {
    "clip": (lambda x: x.clamp(0, 1), lambda x: jnp.clip(x, 0, 1)),
    "leaky_relu": (nn.functional.leaky_relu, jax.nn.leaky_relu),
    "max": (lambda x: x.max(1, True).values + x, lambda x: x.max(1, keepdims=True) + x),
}


@pytest.mark.parametrize("tie", TIES)
def test_a_tie_is_no_fault_and_hides_none(tie):
    theirs, ours = TIES[tie]
    x = np.maximum(X, 0)
    x[:, 1] = x[:, 0]
    model = Net(lambda m, x: m.b(m.a(theirs(x))))
    report = compared(model, lambda w, x: around(lambda x: x)(w, ours(x)), x)
    assert report.ok, report
    assert "The gradients differ at a tie" in str(report)
    assert (
        "stop_gradient" in compared(model, lambda w, x: around(stop_gradient)(w, ours(x)), x).cause
    )


def test_a_forgotten_padding_idx_is_named():
    model = nn.Sequential(nn.Embedding(LENGTH, WIDTH, padding_idx=0), nn.Tanh())
    tokens = np.arange(BATCH * LENGTH).reshape(BATCH, LENGTH) % LENGTH
    ours = (arrays(model)["0.weight"], tokens)
    report = compare_models(model, (torch.tensor(tokens),), lambda w, i: jnp.tanh(w[i]), ours)
    assert report.name == "0"
    assert "padding_idx gives that row no gradient" in report.cause


@pytest.mark.parametrize(
    ("options", "method", "words"),
    [
        ({"mode": "nearest"}, "nearest", "nearest-exact"),
        ({"mode": "bilinear", "align_corners": True}, "bilinear", "align_corners=False"),
        ({"mode": "bicubic"}, "bicubic", "antialias=True"),
    ],
)
def test_jax_s_way_to_resize_is_named(options, method, words):
    model, shape = nn.Sequential(nn.Upsample((8, 21), **options)), (1, BATCH, 8, 21)
    theirs = (torch.tensor(X[None]),)
    report = compare_models(model, theirs, lambda x: jax.image.resize(x, shape, method), (X[None],))
    assert report.name == "0"
    assert words in report.cause
    assert "jax.image.resize" in report.cause
