"""Which dtype autocast gives each operation, and the known answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from functrain import make_trainer, optim, precision
from functrain._core.jaxprs import all_equations
from functrain.precision import autocast, no_autocast

HALVES = [jnp.bfloat16, jnp.float16]
RNG = np.random.default_rng(0)
X, W, B = (RNG.normal(size=shape).astype(np.float32) for shape in [(4, 8), (8, 8), (8,)])
MASK = X > 0


def product_dtypes(function, *arguments):
    found = set()
    for equation in all_equations(jax.make_jaxpr(function)(*arguments)):
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            found |= {atom.aval.dtype.name for atom in [*equation.invars, *equation.outvars]}
    return found


def pool(h):
    return lax.reduce_window(h, -jnp.inf, lax.max, (2, 2), (2, 2), "VALID")


# Functions of a product's result `h`, and of two float32 inputs.
LAYERS = {
    "relu": lambda h, x, b: jax.nn.relu(h),
    "leaky relu": lambda h, x, b: jax.nn.leaky_relu(h),
    "gelu": lambda h, x, b: jax.nn.gelu(h),
    "exact gelu": lambda h, x, b: jax.nn.gelu(h, approximate=False),
    "silu": lambda h, x, b: jax.nn.silu(h),
    "mish": lambda h, x, b: jax.nn.mish(h),
    "gate": lambda h, x, b: h * jax.nn.sigmoid(h),
    "number": lambda h, x, b: 0.1 * h + 0.3,
    "computed number": lambda h, x, b: h / jnp.sqrt(8),
    "dropout": lambda h, x, b: jnp.where(MASK, h / 0.9, 0),
    "mask": lambda h, x, b: h * (x > 0),
    "clip": lambda h, x, b: jnp.clip(h, -0.1, 0.1),
    "reshape": lambda h, x, b: jnp.pad(h.T.reshape(2, -1)[::-1, 1:], 1),
    "join": lambda h, x, b: jnp.stack(jnp.split(jnp.concatenate([h, h]), 2)),
    "index": lambda h, x, b: h[jnp.array([1, 0])].at[0].set(h[2]),
    "maximum": lambda h, x, b: pool(h).max(0),
    "sort": lambda h, x, b: jnp.sort(lax.top_k(h, 2)[0]),
    "bias": lambda h, x, b: h @ W + b,
    "bias of two products": lambda h, x, b: h @ W + x @ W + b,
    "bias of one example": lambda h, x, b: W @ h[0] + b,
    "convolution": lambda h, x, b: lax.conv(x[None], W[..., None][:, :4], [1], "SAME") + b[:, None],
    "sum": lambda h, x, b: h.sum(0),
    "mean": lambda h, x, b: h.mean(),
    "cumsum": lambda h, x, b: h.cumsum(0),
    "prod": lambda h, x, b: h.prod(0),
    "softmax": lambda h, x, b: jax.nn.softmax(h),
    "log_softmax": lambda h, x, b: jax.nn.log_softmax(h),
    "logsumexp": lambda h, x, b: jax.nn.logsumexp(h, 0),
    "softplus": lambda h, x, b: jax.nn.softplus(h),
    "norm": lambda h, x, b: jnp.linalg.norm(h, axis=0),
    "standardize": lambda h, x, b: jax.nn.standardize(h),
    "exp": lambda h, x, b: jnp.exp(h),
    "log": lambda h, x, b: jnp.log(h),
    "rsqrt": lambda h, x, b: lax.rsqrt(h),
    "reciprocal": lambda h, x, b: 1 / h,
    "power": lambda h, x, b: h**1.5,
    "square": lambda h, x, b: jnp.square(h),
    "x * x": lambda h, x, b: h * h,
    "residual": lambda h, x, b: x + h @ W,
    "residual of one example": lambda h, x, b: b + W @ jnp.tanh(b),
    "positions": lambda h, x, b: h @ W + X,
    "target": lambda h, x, b: h @ W - b,
    "gain": lambda h, x, b: h * b,
    "running sum": lambda h, x, b: jnp.zeros(h.shape) + h,
    "huge fill": lambda h, x, b: jnp.where(MASK, h, jnp.finfo(jnp.float32).min),
    "tiny floor": lambda h, x, b: jnp.maximum(h, 1e-12),
    "unknown operation": lambda h, x, b: lax.lgamma(h),
}

# JAX writes these with products, and torch does not, or the user has asked for float32.
FLOAT32_PRODUCTS = {
    "sum of squares": lambda x: jnp.einsum("ij,ij->i", x, x),
    "vecdot": lambda x: jnp.vecdot(x, -x),
    "outer product": lambda x: jnp.einsum("i,j->ij", x[0], x[1]),
    "rotary angles": lambda x: x[:, :1] @ x[:1],
    "lookup": lambda x: jax.nn.one_hot(x.argmax(1), 8) @ W,
    "masked sum": lambda x: (x > 0).astype(x.dtype) @ W,
    "Fourier transform": lambda x: x @ jnp.cos(jnp.outer(jnp.arange(8), jnp.arange(8))),
    "patches": lambda x: lax.conv_general_dilated_patches(x[None], (2,), (1,), "VALID"),
    "pseudo-inverse": jnp.linalg.pinv,
    "region": no_autocast(lambda x: jax.nn.relu(x @ W)),
    "named algorithm": lambda x: jnp.dot(x, W, precision="F32_F32_F32"),
    "highest precision": lambda x: jnp.dot(x, W, precision="highest"),
}

HALF_PRODUCTS = {
    "one example": lambda x: W @ x[0],
    "one output": lambda x: x[:1] @ W[:, :1],
    "first state": lambda x: jnp.zeros_like(x) @ W,
    "pixels": lambda x: (x.astype(jnp.uint8) / 255) @ W,
    "dropout": lambda x: jnp.where(x > 0, x, 0) @ W,
    "cast operands": lambda x: x.astype(jnp.float32) @ W.astype(jnp.float32),
    "attention": lambda x: jax.nn.dot_product_attention(*[x.reshape(1, 4, 2, 4)] * 3),
}


@pytest.mark.parametrize("name", FLOAT32_PRODUCTS | HALF_PRODUCTS)
def test_which_products_are_half(name):
    mixed = autocast((FLOAT32_PRODUCTS | HALF_PRODUCTS)[name], jnp.float16)
    assert product_dtypes(mixed, X) == {"float16" if name in HALF_PRODUCTS else "float32"}


def test_a_default_precision_does_not_turn_autocast_off():
    def model(x):
        return jax.jit(jnp.matmul)(x, W), jax.image.resize(x, (3, 8), "bilinear")

    with jax.default_matmul_precision("highest"):
        table = precision.describe(autocast(model, jnp.float16), X)
    products = [row.split()[1] for row in table.splitlines() if row.startswith("dot_general")]
    assert products == ["float16", "float32"]


def test_every_layer_keeps_its_values_and_gradients():
    # Numbers that float16 holds exactly, and that keep `h` positive and away from ties.
    x, w = np.arange(1, 33, dtype=np.float32).reshape(4, 8) / 32, -np.eye(8, dtype=np.float32)

    def results(transform):
        def of_case(function):
            def whole(x, b):
                return jax.tree.leaves(function(-(x @ w), x, b))[0].astype(jnp.float32)

            value, pullback = jax.vjp(transform(whole), x, B)
            return value.astype(jnp.float32), *pullback(jnp.ones_like(value))

        return jax.jit(lambda: {name: of_case(case) for name, case in LAYERS.items()})()

    expected, found = results(lambda f: f), results(lambda f: autocast(f, jnp.float16))
    for name in expected:
        for ours, exact in zip(found[name], expected[name], strict=True):
            tolerance = 4e-3 * max(np.abs(exact).max(), 1)
            np.testing.assert_allclose(ours, exact, atol=tolerance, err_msg=name)


@pytest.mark.parametrize("dtype", HALVES)
def test_products_are_half_forward_and_backward_and_gradients_float32(dtype):
    def loss(params, x):
        hidden = jax.nn.gelu(x @ params["w"] + params["b"])
        return lax.conv(hidden[None], params["w"][:, :4, None], [1], "SAME").sum()

    gradient, params = jax.grad(autocast(loss, dtype)), {"w": W, "b": B}
    assert product_dtypes(gradient, params, X) == {dtype.dtype.name}
    assert {g.dtype.name for g in jax.eval_shape(gradient, params, X).values()} == {"float32"}


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.gelu, jax.nn.silu, jnp.tanh])
def test_saved_activations_are_half(activation):
    def loss(params, x):
        for _ in range(2):
            x = activation(x @ params["w"] + params["b"])
        return x.sum()

    def pullback(params, x):
        return jax.vjp(autocast(lambda params: loss(params, x), jnp.bfloat16), params)[1]

    saved = jax.tree.leaves(jax.eval_shape(pullback, {"w": W, "b": B}, X))
    assert {leaf.dtype.name for leaf in saved if leaf.shape == X.shape} - {"bool"} == {"bfloat16"}


def test_a_llama_block_saves_half_activations_and_its_residual_stream():
    def block(x, w):
        normed = rms_norm(x) * B
        query, key, value = (normed @ w for _ in range(3))
        x = x + jax.nn.softmax(rms_norm(query) @ key.T) @ value
        normed = rms_norm(x) * B
        return x + (jax.nn.silu(normed @ w) * (normed @ w)) @ w, None

    def pullback(weights, x):
        model = autocast(lambda weights, x: lax.scan(block, x, weights)[0], jnp.bfloat16)
        return jax.vjp(model, weights, x)[1]

    saved = jax.tree.leaves(jax.eval_shape(pullback, np.stack([W] * 3), X))
    dtypes = [leaf.dtype.name for leaf in saved if leaf.shape == (3, *X.shape)]
    # Two norms' outputs, `query` before and after its norm, `key`, `value`, and three in the MLP.
    assert dtypes.count("float32") == 2
    assert dtypes.count("bfloat16") <= 9


def test_the_gradients_of_an_operand_s_many_uses_add_up_in_float32():
    def loss(x):
        return (x @ W).sum() * 1024 + (x @ W).sum() - (x @ W).sum() * 1024

    gradient = jax.jit(jax.grad(autocast(loss, jnp.bfloat16)))(X)
    np.testing.assert_allclose(gradient[0], W.sum(1), atol=0.03)


def rms_norm(x):
    wide = x.astype(jnp.float32)
    return wide * lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + 1e-6)


def layer_norm(x):
    mean = x.mean(-1, keepdims=True)
    return (x - mean) / jnp.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_norms_in_float16_at_activations_of_400(norm):
    x = np.array([[400, -400, 300, -500, 400, 350, -450, 400]], np.float32)

    def loss(x):
        return (norm(x @ np.eye(8)) * B).sum()

    value, gradient = jax.jit(jax.value_and_grad(autocast(loss, jnp.float16)))(x)
    exact_value, exact_gradient = jax.jit(jax.value_and_grad(loss))(x)
    assert float(value) == pytest.approx(float(exact_value), rel=1e-5)
    np.testing.assert_allclose(gradient, exact_gradient, atol=2e-3 * np.abs(exact_gradient).max())


@pytest.mark.parametrize("dtype", HALVES)
def test_a_fully_masked_row_of_attention_stays_finite(dtype):
    def attend(x):
        scores = jnp.where(jnp.arange(4)[:, None] > 0, x @ x.T, jnp.finfo(jnp.float32).min)
        return jax.nn.softmax(scores)

    assert jax.jit(autocast(attend, dtype))(X)[0].tolist() == [0.25] * 4


def test_a_bias_gradient_is_summed_in_float32():
    rows = jnp.ones((4096, 8))
    gradient = jax.jit(jax.grad(autocast(lambda b: (rows @ W + b).sum(), jnp.bfloat16)))(B)
    assert gradient.tolist() == [4096] * 8


@pytest.mark.parametrize(("scale", "expected"), [(1023, 64 * 1023), (1024, np.nan)])
def test_a_bias_gradient_overflows_where_float16_ends(scale, expected):
    loss = autocast(lambda b: (np.ones((64, 8)) @ jnp.asarray(W) + b).sum() * scale, jnp.float16)
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(B), expected)


def test_the_gradient_of_a_division_does_not_underflow():
    def ratio(x):
        h = x @ np.eye(2)
        return h[0] / h[1]

    gradient = jax.jit(jax.grad(autocast(ratio, jnp.float16)))(jnp.array([8000.0, 8000.0]))
    np.testing.assert_allclose(gradient, [1 / 8000, -1 / 8000], rtol=1e-3)


def test_integers_keys_and_other_dtypes_are_left_alone():
    def function(x, key):
        ids = jnp.arange(4097) @ jnp.ones(4097, int)
        narrow = x.astype(jnp.bfloat16) @ W.astype(jnp.bfloat16)
        return ids, jax.random.normal(key, (2,)), narrow, (x @ W).astype(jnp.bfloat16)

    found = jax.jit(autocast(function, jnp.float16))(X, jax.random.key(0))
    expected = jax.jit(function)(X, jax.random.key(0))
    assert [leaf.dtype for leaf in found] == [leaf.dtype for leaf in expected]
    for ours, exact in zip(found[:3], expected[:3], strict=True):
        np.testing.assert_array_equal(ours, exact)


def test_float64_is_left_alone():
    with jax.enable_x64(True):
        mixed = autocast(lambda x, w: jax.nn.gelu(x @ w * 0.1), jnp.bfloat16)
        assert jax.eval_shape(mixed, X.astype(np.float64), W).dtype == jnp.float64
        assert product_dtypes(mixed, X, W) == {"bfloat16"}


def test_arguments_and_results_need_not_be_arrays():
    def function(x, rows, *, activation, train):
        return {"y": activation(x[:rows] @ W) if train else x, "name": "ok", "one": jnp.ones(())}

    result = autocast(function, jnp.bfloat16)(X, 2, activation=jnp.tanh, train=True)
    assert (result["y"].shape, result["y"].dtype, result["name"]) == ((2, 8), jnp.float32, "ok")
    assert isinstance(result["one"], jax.Array)


def test_regions_nest():
    def model(x):
        inner = no_autocast(lambda x: autocast(jnp.matmul, jnp.bfloat16)(x, W))
        return inner(x), no_autocast(jax.jit(jnp.matmul))(x, W), jax.jit(jnp.matmul)(x, W)

    nested = jax.make_jaxpr(autocast(autocast(model, jnp.float16), jnp.bfloat16))(X)
    products = [e for e in all_equations(nested) if e.primitive.name == "dot_general"]
    assert [e.outvars[0].aval.dtype for e in products] == [jnp.bfloat16, jnp.float32, jnp.float16]
    assert product_dtypes(
        autocast(jax.grad(no_autocast(lambda x: (x @ W).sum())), "float16"), X
    ) == {"float32"}


def test_describe_lists_each_operation_with_its_dtype_and_line():
    def loss(w):
        return jnp.exp(jax.nn.relu(X @ w) @ w).sum()

    table = precision.describe(autocast(loss, jnp.float16), W)
    rows = [line.split() for line in table.splitlines()[1:]]
    assert [row[:2] for row in rows] == [
        ["dot_general", "float16"],
        ["max", "float32"],
        ["dot_general", "float16"],
        ["exp", "float32"],
        ["reduce_sum", "float32"],
    ]
    assert all(row[3].startswith("test_autocast.py:") for row in rows)


def test_float32_turns_it_off_and_other_dtypes_are_refused():
    assert autocast(jnp.matmul, jnp.float32)(X, W).dtype == jnp.float32
    for bad in (jnp.int8, jnp.float8_e4m3fn, None):
        with pytest.raises((TypeError, ValueError), match="dtype"):
            autocast(jnp.matmul, bad)
    with pytest.raises(TypeError, match="fn"):
        autocast(None, jnp.bfloat16)


def loss_of(trainer, params, batch):
    return jax.jit(trainer.step)(trainer.init(params), batch)[1]["loss"]


def test_the_trainer_s_float16_loss_does_not_overflow():
    def loss(params, x):
        return ((x @ params["w"]) ** 2).sum()

    trainer = make_trainer(loss, optim.sgd(0.1), jnp.float16, autocast=True)
    assert loss_of(trainer, {"w": jnp.full((1, 1024), 10.0)}, jnp.ones((1, 1))) == 102400


@pytest.mark.parametrize(
    ("options", "cosine"),
    [({"autocast": True}, -0.525), ({"keep_float32": "frequency"}, -0.525), ({}, -0.162)],
)
def test_a_frozen_frequency_keeps_its_digits(options, cosine):
    def loss(params, position):
        return jnp.cos(position * params["frequency"]).sum() * params["w"]

    trainer = make_trainer(loss, optim.sgd(0.1), jnp.bfloat16, frozen="frequency", **options)
    params = {"frequency": jnp.array([0.1]), "w": jnp.ones(())}
    assert loss_of(trainer, params, jnp.array([4000.0])) == pytest.approx(cosine, abs=1e-3)


def test_keep_float32_casts_all_other_weights():
    def loss(params, batch):
        assert {name: leaf.dtype for name, leaf in params.items()} == {
            "w": "float16",
            "b": "float32",
        }
        return (batch @ params["w"] + params["b"]).sum()

    trainer = make_trainer(loss, optim.sgd(0.1), jnp.float16, keep_float32=lambda n, x: x.ndim < 2)
    state, _ = jax.jit(trainer.step)(trainer.init({"w": W, "b": B}), X)
    np.testing.assert_allclose(state.params["b"], B - 0.4, atol=1e-6)


def test_the_trainer_s_buffers_keep_their_dtype():
    def loss(params, batch, buffers):
        hidden = batch @ params
        return hidden.max(), {"largest": hidden.max(0)}

    trainer = make_trainer(
        loss, optim.sgd(0.1), jnp.float16, microbatches=2, has_buffers=True, autocast=True
    )
    state, metrics = jax.eval_shape(trainer.step, trainer.init(W, buffers={"largest": B}), X)
    assert state.buffers["largest"].dtype == metrics["loss"].dtype == jnp.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"autocast": True}, "autocast needs a dtype"),
        ({"keep_float32": "w"}, "keep_float32 needs a dtype"),
        ({"autocast": jnp.bfloat16}, "True or False"),
        ({"autocast": True, "dtype": jnp.float8_e5m2}, "bfloat16, float16"),
        ({"autocast": True, "dtype": jnp.float16, "keep_float32": "w"}, "not both"),
        ({"dtype": jnp.float16, "keep_float32": "v"}, "keep_float32: 'v' matches no leaf"),
    ],
)
def test_the_trainer_refuses(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_trainer(jnp.sum, optim.sgd(0.1), **options).init({"w": B})
