"""Code that asks for float32 is at least as accurate as under live `torch.autocast`.

The products' operands are exact in half precision, and mostly their results too. So what is
measured is the arithmetic that the casts protect. Errors are taken from torch in float64.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

torch = pytest.importorskip("torch")

from torch.nn import functional

from functrain.precision import autocast, no_autocast
from parity_tests.precision.test_autocast import product_dtypes
from parity_tests.precision.test_autocast_generated import with_own_jvp, with_own_vjp

pytestmark = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])

RNG = np.random.default_rng(0)
EYE = np.eye(4, dtype=np.float32)
LOGITS = np.array([[7, 6.5, 5, 3], [8, 2, 7.5, 4]], np.float32)


def wide(tensor):
    """`.float()`, which leaves the run in float64 as it is."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def under_torch(function, arrays, dtype):
    """The result, and the gradient of its sum for the first array."""
    exact = dtype == "float64"
    tensors = [torch.tensor(x, dtype=torch.float64 if exact else torch.float32) for x in arrays]
    tensors[0].requires_grad_()
    with torch.autocast("cpu", None if exact else getattr(torch, dtype), enabled=not exact):
        result = function(*tensors)
    result.sum().backward()
    return result.detach().double().numpy(), tensors[0].grad.double().numpy()


def assert_as_accurate(ours, theirs, arrays, dtype, margin=1.0):
    def result_and_gradient(first, *others):
        result, pullback = jax.vjp(lambda first: autocast(ours, dtype)(first, *others), first)
        return result, *pullback(jnp.ones_like(result))

    # Without this option, XLA may skip a rounding to half precision that an accelerator makes.
    compiled = jax.jit(result_and_gradient, compiler_options={"xla_allow_excess_precision": False})
    runs = compiled(*arrays), *(under_torch(theirs, arrays, name) for name in (dtype, "float64"))
    for our_array, their_array, exact in zip(*runs, strict=True):
        assert our_array.dtype == np.float32
        our_error, their_error = (np.linalg.norm(x - exact) for x in (our_array, their_array))
        assert our_error <= margin * their_error + 2e-5 * np.linalg.norm(exact)


def saturating(z):
    return -jnp.log(1 - jax.nn.sigmoid(z.astype(jnp.float32)) + 1e-7)


def torch_saturating(x, w):
    return -torch.log(1 - torch.sigmoid(wide(x @ w)) + 1e-7)


def flax_promotion(z):
    return pytest.importorskip("flax.linen.dtypes").promote_dtype(z, dtype=jnp.float32)[0]


SPELLINGS = {
    "astype": lambda z: z.astype(jnp.float32),
    "asarray": lambda z: jnp.asarray(z, jnp.float32),
    "array": lambda z: jnp.array(z, "float32"),
    "float32": jnp.float32,
    "convert_element_type": lambda z: lax.convert_element_type(z, jnp.float32),
    "promotion": lambda z: z * jnp.ones(4, jnp.float32),
    "flax": flax_promotion,
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_the_cast_protects(spelling, dtype):
    def ours(x, w):
        return -jnp.log(1 - jax.nn.sigmoid(SPELLINGS[spelling](x @ w)) + 1e-7)

    assert_as_accurate(ours, torch_saturating, (LOGITS, EYE), dtype)
    assert product_dtypes(autocast(ours, dtype), LOGITS, EYE) == {dtype}


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: lax.map(f, x),
    "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, jnp.negative, x),
    "custom_jvp": with_own_jvp,
    "custom_vjp": with_own_vjp,
}


@pytest.mark.parametrize("product", ["inside", "outside"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_cast_protects_inside_a_transformation(wrapper, product, dtype):
    def ours(x, w):
        if product == "inside":
            return WRAPPERS[wrapper](lambda x: saturating(x @ EYE))(x)
        return WRAPPERS[wrapper](saturating)(x @ w)

    assert_as_accurate(ours, torch_saturating, (LOGITS, EYE), dtype)


PROTECTED = {
    "tanh near 1": (lambda z: 1 - jnp.tanh(z / 2), lambda z: 1 - torch.tanh(z / 2)),
    "phase": (lambda z: jnp.sin(z * 1001), lambda z: torch.sin(z * 1001)),
    "small step": (lambda z: (z + 2**-12) - z + z / 4096, lambda z: (z + 2**-12) - z + z / 4096),
    "past the range": (lambda z: z * 30000 / 1024, lambda z: z * 30000 / 1024),
    "comparison": (lambda z: z * (z + 2**-12 > z), lambda z: z * (z + 2**-12 > z)),
    "float32 bias": (lambda z: z + np.full(4, 1.001), lambda z: z + 1.001),
    "confident loss": (
        lambda z: jax.nn.logsumexp(2 * z, 1) - 2 * z[:, 0],
        lambda z: torch.logsumexp(2 * z, 1) - 2 * z[:, 0],
    ),
}


@pytest.mark.parametrize("name", PROTECTED)
def test_the_cast_protects_any_computation(name, dtype):
    ours, theirs = PROTECTED[name]
    assert_as_accurate(
        lambda x, w: ours((x @ w).astype(jnp.float32)),
        lambda x, w: theirs(wide(x @ w)),
        (LOGITS, EYE),
        dtype,
    )


def test_a_running_sum_that_starts_from_a_cast(dtype):
    def ours(x, w):
        h = x @ w
        return lax.scan(lambda total, row: (total + row, None), h[0].astype(jnp.float32), h[1:])[0]

    def theirs(x, w):
        first, *rows = x @ w
        return sum(rows, wide(first))

    rows = RNG.integers(1, 128, (2000, 4)).astype(np.float32) / 64
    assert_as_accurate(ours, theirs, (rows, EYE), dtype)


def test_the_gradient_of_a_cast_value_adds_up_in_float32_over_a_loop(dtype):
    def ours(x, w):
        z = (x @ w).astype(jnp.float32)
        return lax.scan(lambda total, _: (total + z, None), jnp.zeros_like(z), length=3000)[0]

    assert_as_accurate(ours, lambda x, w: sum([wide(x @ w)] * 3000), (LOGITS, EYE), dtype)


LABELS = np.array([[1, 2, 2], [3, 1, 2]])
NO_PRODUCTS_IN_TORCH = {
    "resize": (
        lambda x: jax.image.resize(x, (2, 30, 7), "bilinear") ** 2,
        lambda x: functional.interpolate(x[None], (30, 7), mode="bilinear")[0] ** 2,
    ),
    "vdot": (
        lambda x: jnp.vdot(100 * x, 99 * x),
        lambda x: torch.vdot(100 * x.flatten(), 99 * x.flatten()),
    ),
    "ctc_loss": (
        lambda x: optax.ctc_loss(x, jnp.zeros((2, 12)), LABELS, jnp.zeros((2, 3))),
        lambda x: functional.ctc_loss(
            x.log_softmax(-1).transpose(0, 1), torch.tensor(LABELS), (12, 12), (3, 3), 0, "none"
        ),
    ),
    "embedding": (
        lambda x: jax.nn.one_hot(LABELS, 12) @ x[0],
        lambda x: functional.embedding(torch.tensor(LABELS), x[0]),
    ),
    "outer": (
        lambda x: jnp.einsum("i,j->ij", x[0, 0], x[1, 0]),
        lambda x: torch.outer(x[0, 0], x[1, 0]),
    ),
}


@pytest.mark.parametrize("name", NO_PRODUCTS_IN_TORCH)
def test_what_is_no_product_in_torch_stays_float32(name, dtype):
    x = np.random.default_rng(0).normal(size=(2, 12, 4)).astype(np.float32)
    assert_as_accurate(*NO_PRODUCTS_IN_TORCH[name], (x,), dtype)


def test_a_llama_s_norm_rotary_embedding_and_attention(dtype):
    positions = np.arange(4000, 4032, dtype=np.float32)[:, None]
    frequencies = 10000 ** -np.linspace(0, 1, 32, dtype=np.float32)[None]

    def ours(x, w, positions, frequencies):
        hidden = x @ w[0]
        normed = hidden.astype(jnp.float32)
        normed = (normed * lax.rsqrt((normed**2).mean(-1, keepdims=True))).astype(hidden.dtype)
        rotation = no_autocast(lambda: jnp.cos(positions @ frequencies))()
        scores = (normed @ w[1] * rotation) @ (normed @ w[2] * rotation).T
        weights = jax.nn.softmax(scores.astype(jnp.float32) / 4).astype(scores.dtype)
        return weights @ (jax.nn.silu(normed @ w[3]) * (normed @ w[4]))

    def theirs(x, w, positions, frequencies):
        hidden = x @ w[0]
        normed = wide(hidden)
        normed = (normed * torch.rsqrt((normed**2).mean(-1, keepdim=True))).to(hidden.dtype)
        with torch.autocast("cpu", enabled=False):
            rotation = torch.cos(positions @ frequencies)
        scores = (normed @ w[1] * rotation) @ (normed @ w[2] * rotation).T
        weights = torch.softmax(wide(scores) / 4, -1).to(scores.dtype)
        return weights @ (functional.silu(normed @ w[3]) * (normed @ w[4]))

    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(np.float32) for shape in [(32, 32), (5, 32, 32)])
    arrays = 300 * x, w / 6, positions, frequencies
    # Here both sides round their products, and chance decides whose roundings add up to less.
    assert_as_accurate(ours, theirs, arrays, dtype, margin=1.1)
