from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

eqx = pytest.importorskip("equinox")
pytest.importorskip("flax")
pytest.importorskip("hypothesis")

from flax import linen, nnx
from flax.core import FrozenDict
from hypothesis import given
from hypothesis import strategies as st

from functrain import optim, tree

PARAMS = {
    "encoder": {"LayerNorm": {"scale": np.ones(3)}, "layers": [{"bias": np.zeros(2)}]},
    "head": {"bias": np.zeros(4), "kernel": np.zeros((3, 4))},
}


class Pair(NamedTuple):
    left: object
    right: object


def selected(t, selector):
    return {name for name, flag in tree.named_leaves(tree.mask(t, selector)).items() if flag}


@pytest.mark.parametrize(
    ("build", "names"),
    [
        (lambda: {"a": [1.0, (2.0,)], "b": None}, ["a.0", "a.1.0"]),
        (lambda: {3: Pair(1.0, {"w": 2.0})}, ["3.left", "3.right.w"]),
        (lambda: FrozenDict({"w": linen.Partitioned(jnp.ones(2), ("x",))}), ["w"]),
        (lambda: nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0))), ["bias", "kernel"]),
        (lambda: nnx.Linear(2, 3, rngs=nnx.Rngs(0)), ["bias", "kernel"]),
        (lambda: eqx.nn.Linear(2, 3, key=jax.random.key(0)), ["weight", "bias"]),
        (lambda: {"value": {"value": 1.0}}, ["value.value"]),
    ],
)
def test_names(build, names):
    leaves = tree.named_leaves(build())
    assert list(leaves) == names
    assert all(isinstance(leaf, float | jax.Array) for leaf in leaves.values())


def test_one_name_for_two_leaves_is_refused():
    with pytest.raises(ValueError, match=r"two leaves have the name 'a\.b'"):
        tree.named_leaves({"a.b": 1.0, "a": {"b": 2.0}})


@given(
    st.recursive(
        st.floats(allow_nan=False) | st.none(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab[]?", min_size=1), inner),
        max_leaves=8,
    )
)
def test_every_leaf_has_a_name_that_selects_it(t):
    leaves = tree.named_leaves(t)
    assert list(leaves.values()) == jax.tree.leaves(t)
    assert jax.tree.structure(tree.mask(t, "*")) == jax.tree.structure(t)
    assert all(name in selected(t, name) for name in leaves)


@pytest.mark.parametrize(
    ("selector", "names", "elements"),
    [
        ("*.bias", {"encoder.layers.0.bias", "head.bias"}, 6),
        (["head.*", "head.bias"], {"head.bias", "head.kernel"}, 16),
        (lambda name, leaf: leaf.ndim > 1, {"head.kernel"}, 12),
        (lambda name, leaf: False, set(), 0),
        ([], set(), 0),
    ],
)
def test_selectors(selector, names, elements):
    assert selected(PARAMS, selector) == names
    assert tree.count(PARAMS, selector) == elements


@pytest.mark.parametrize("function", [tree.mask, tree.count])
@pytest.mark.parametrize("selector", ["*.LayerNorm.weight", ["*.bias", "*.LayerNorm.weight"]])
def test_glob_that_matches_nothing_lists_near_names(function, selector):
    with pytest.raises(ValueError, match=r"LayerNorm\.weight.*Near names: encoder\.LayerNorm\.sc"):
        function(PARAMS, selector)


@pytest.mark.parametrize("selector", [None, 3, ["*.bias", 3], {"head": True}])
def test_what_is_no_selector_is_refused(selector):
    with pytest.raises(TypeError, match="selector must be a glob"):
        tree.mask(PARAMS, selector)


def test_count_is_torchs():
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 2))
    ours = eqx.nn.MLP(3, 2, 5, depth=1, key=jax.random.key(0))
    assert tree.count(ours) == sum(p.numel() for p in theirs.parameters())


def test_count_needs_only_shapes_and_passes_int32():
    assert tree.count({"w": jax.ShapeDtypeStruct((2**20, 2**20), jnp.float32)}) == 2**40


def test_cast_touches_floating_leaves_only():
    others = {"ids": jnp.arange(2), "on": jnp.ones(2, bool), "key": jax.random.key(0), "s": "x"}
    t = {"w": nnx.Param(jnp.ones(2)), "dropout": eqx.nn.Dropout(0.1), **others}
    cast = tree.cast(t, jnp.bfloat16)
    assert (type(cast["w"]), cast["w"].dtype) == (nnx.Param, jnp.bfloat16)
    assert t["w"].dtype == jnp.float32
    assert type(cast["dropout"].p) is float
    assert all(cast[name] is leaf for name, leaf in others.items())


def test_cast_refuses_complex_leaves_and_other_dtypes():
    with pytest.raises(TypeError, match=r"'fft\.w' is complex"):
        tree.cast({"fft": {"w": jnp.ones(2, jnp.complex64)}}, jnp.float16)
    with pytest.raises(TypeError, match="dtype must be a floating"):
        tree.cast(PARAMS, jnp.int8)


def test_tied_weight_sums_its_gradients_and_has_one_slot():
    ties, opt = {"head": "embed"}, optim.sgd(0.1, momentum=0.9)
    params = tree.drop_tied({"embed": jnp.ones(()), "head": jnp.ones(())}, ties)

    def loss(params):
        whole = tree.tie(params, ties)
        return whole["embed"] + 2 * whole["head"]

    params, state = opt.step(jax.jit(jax.grad(loss))(params), opt.init(params), params)
    assert jax.tree.map(float, tree.tie(params, ties)) == pytest.approx({"embed": 0.7, "head": 0.7})
    assert list(tree.named_leaves(state.momentum_buffer)) == ["embed"]


@pytest.mark.parametrize(
    ("stored", "alias", "whole"),
    [
        ({"a": {"w": 1.0}}, "b.w", {"a": {"w": 1.0}, "b": {"w": 1.0}}),
        ({"a.w": 1.0}, "b.w", {"a.w": 1.0, "b.w": 1.0}),
        ({"a": {"w": 1.0}, "b": [{}]}, "b.0.w", {"a": {"w": 1.0}, "b": [{"w": 1.0}]}),
        (FrozenDict(a={"w": 1.0}), "b.w", FrozenDict(a={"w": 1.0}, b={"w": 1.0})),
    ],
)
def test_tie_adds_a_missing_key(stored, alias, whole):
    tied = tree.tie(stored, {alias: "a.w"})
    assert (type(tied), tied) == (type(whole), whole)
    assert list(tree.named_leaves(stored)) == ["a.w"]


@pytest.mark.parametrize(
    ("function", "ties", "message"),
    [
        (tree.tie, {"head.bias": "head.kernal"}, "no leaf 'head.kernal'. Near names: head.kernel"),
        (tree.tie, {"a": "b", "b": "head.bias"}, "'b', is itself an alias"),
        (tree.tie, {"head.bias": "head.bias"}, "is itself an alias"),
        (tree.tie, {"head.bias.w": "head.kernel"}, "no place for 'head.bias.w'"),
        (tree.tie, {"encoder": "head.kernel"}, "'encoder'"),
        (tree.drop_tied, {"head.bais": "head.kernel"}, "no leaf 'head.bais'"),
        (tree.drop_tied, {"head.bias": "head.kernel"}, r"shape \(4,\) but .* shape \(3, 4\)"),
    ],
)
def test_bad_ties(function, ties, message):
    with pytest.raises(ValueError, match=message):
        function(PARAMS, ties)


@pytest.mark.parametrize("function", [tree.tie, tree.drop_tied])
@pytest.mark.parametrize("ties", [[("head.bias", "head.kernel")], {0: "head.bias"}, None])
def test_ties_must_map_names_to_names(function, ties):
    with pytest.raises(TypeError, match="ties must map"):
        function(PARAMS, ties)
