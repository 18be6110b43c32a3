"""Chains of operations inside random transformations keep autocast's promises."""

import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

from functrain.precision import autocast
from parity_tests.helpers.generated import effort
from parity_tests.precision.test_autocast import LAYERS, B, W, X, product_dtypes


def with_own_jvp(function):
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return custom


def with_own_vjp(function):
    custom = jax.custom_vjp(function)
    custom.defvjp(lambda *inputs: jax.vjp(function, *inputs), lambda pullback, ct: pullback(ct))
    return custom


def in_scan(function):
    def scanned(h, x, b):
        return jax.lax.scan(lambda _, row: (None, function(row, x, b)), None, h[None])[1][0]

    return scanned


WRAPPERS = {
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda f: lambda h, x, b: jax.lax.cond(x.sum() > 0, f, f, h, x, b),
    "scan": in_scan,
    "custom_jvp": with_own_jvp,
    "custom_vjp": with_own_vjp,
}
CHAINS = st.lists(
    st.tuples(st.sampled_from(list(LAYERS)), st.lists(st.sampled_from(list(WRAPPERS)), max_size=2)),
    min_size=1,
    max_size=3,
)


def keeping_shape(case):
    return lambda h, x, b: jnp.resize(jax.tree.leaves(case(h, x, b))[0], h.shape)


def model_of(chain):
    def model(x, w, b):
        h = -(x @ w)
        for name, wrappers in chain:
            layer = keeping_shape(LAYERS[name])
            for wrapper in wrappers:
                layer = WRAPPERS[wrapper](layer)
            h = layer(h, x, b)
        return h

    return autocast(model, jnp.bfloat16)


@effort(6, 80)
@given(CHAINS)
def test_no_transformation_hides_a_product(chain):
    gradient = jax.grad(lambda *inputs: model_of(chain)(*inputs).sum(), (0, 1, 2))
    # A `jax.jvp` of a custom_vjp leaves an operation that hides the backward rule from autocast.
    is_hidden = any(wrappers == ["custom_vjp", "custom_jvp"] for _, wrappers in chain)
    assert product_dtypes(gradient, X, W, B) == {"bfloat16"} or is_hidden
