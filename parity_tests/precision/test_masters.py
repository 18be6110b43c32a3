"""Masters and the flat vector: names, copies, purity and bad input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import precision, tree


def model():
    return {
        "w": jnp.array([[1, 2], [3, 4]], jnp.bfloat16),
        "norm": {"scale": jnp.array([5.0, 6.0])},
        "steps": jnp.array(7),
    }


def described(t):
    return {name: (leaf.dtype.name, leaf.tolist()) for name, leaf in tree.named_leaves(t).items()}


def test_masters_are_float32_and_other_leaves_stay():
    assert described(precision.to_master(model())) == {
        "w": ("float32", [[1, 2], [3, 4]]),
        "norm.scale": ("float32", [5, 6]),
        "steps": ("int32", 7),
    }


def test_float64_stays_float64():
    with jax.enable_x64(True):
        params = {"a": jnp.array([1 + 2**-40]), "b": jnp.ones(1, jnp.float16)}
        assert described(precision.to_master(params))["a"] == ("float64", [1 + 2**-40])
        assert described(precision.master_grads(params, params))["a"] == ("float64", [1 + 2**-40])
        assert precision.flatten(params).tolist() == [1 + 2**-40, 1]


COPIES = {
    "to_master": precision.to_master,
    "to_model": lambda w: precision.to_model(w, w),
    "flatten": precision.flatten,
    "unflatten": lambda w: precision.unflatten(w, w),
}


@pytest.mark.parametrize("function", COPIES.values(), ids=COPIES)
def test_a_float32_result_does_not_alias_its_source(function):
    source = jnp.array([1.0, 2.0])
    jax.jit(jnp.negative, donate_argnums=0)(function(source))
    assert source.tolist() == [1, 2]


def test_a_frozen_leaf_does_not_shift_the_pairing():
    like = {name: jnp.zeros(1, jnp.float16) for name in "abc"}
    written = precision.to_model({"a": None, "b": jnp.ones(1), "c": jnp.full(1, 2.0)}, like)
    assert described(written) == {n: ("float16", [value]) for value, n in enumerate("abc")}


def test_a_missing_branch_of_gradients_becomes_zeros():
    grads = precision.master_grads({"w": model()["w"], "norm": None, "steps": None}, model())
    assert described(grads) == {
        "w": ("float32", [[1, 2], [3, 4]]),
        "norm.scale": ("float32", [0, 0]),
    }


def test_the_flat_vector_follows_the_order():
    assert precision.flatten(model()).tolist() == [5, 6, 1, 2, 3, 4]
    assert precision.flatten(model(), ["w", "norm.scale"]).tolist() == [1, 2, 3, 4, 5, 6]
    assert precision.flatten({}).shape == (0,)


def round_trip(params):
    master = precision.to_master(params)
    return precision.to_model(precision.unflatten(precision.flatten(master), master), params)


TRANSFORMS = {
    "jit-donated": jax.jit(round_trip, donate_argnums=0),
    "vmap": jax.vmap(round_trip),
    "scan": lambda t: jax.lax.scan(lambda carry, _: (round_trip(carry), None), t, length=2)[0],
}


@pytest.mark.parametrize("transformed", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_round_trip_is_pure(transformed):
    batch = jax.tree.map(lambda leaf: np.stack([leaf, -leaf]), model())
    assert described(transformed(jax.device_put(jax.tree.map(np.copy, batch)))) == described(batch)


def test_flax_boxes_keep_their_place():
    nnx = pytest.importorskip("flax.nnx")
    params = nnx.State({"kernel": nnx.Param(model()["w"])})
    back = round_trip(params)
    assert jax.tree.structure(back) == jax.tree.structure(params)
    assert described(back) == described(params)


W = {"w": np.ones(2, np.float32)}
BAD = {
    "complex": (precision.to_master, [{"w": np.ones(2, np.complex64)}], "'w' is complex"),
    "shape": (precision.to_model, [{"w": np.ones(3)}, W], r"'w': expected shape \(2,\), .*\(3,\)"),
    "name": (precision.to_model, [{"v": W["w"]}, W], "'w': expected .* found no such leaf"),
    "no-gradient": (precision.master_grads, [{"w": None}, W, "error"], "'w': .* found None"),
    "missing": (precision.master_grads, [W, W, "skip"], "missing must .* 'skip'"),
    "order-unknown": (precision.flatten, [W, ["w", "ww"]], "'ww' is no floating leaf. Near .* w"),
    "order-twice": (precision.flatten, [W, ["w", "w"]], "'w' is named 2 times"),
    "order-short": (precision.unflatten, [np.ones(2), W, []], "'w' is named 0 times"),
    "order-string": (precision.flatten, [W, "w"], "order must be a list"),
    "length": (precision.unflatten, [np.ones(3), W], r"vector must have shape \(2,\).*\(3,\)"),
}


@pytest.mark.parametrize(("function", "arguments", "message"), BAD.values(), ids=BAD)
def test_bad_input_is_named(function, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)
