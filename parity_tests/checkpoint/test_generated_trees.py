"""Any pytree either comes back equal from a checkpoint or is refused."""

import collections
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from functrain import checkpoint, precision
from parity_tests.helpers.generated import effort
from parity_tests.helpers.stored_trees import Pair, assert_same

JAX_DTYPES = "bool int4 uint4 int8 uint32 float8_e4m3fn float8_e3m4 bfloat16 float32 complex64"
JAX_DTYPES = JAX_DTYPES.split()
NUMPY_DTYPES = [*JAX_DTYPES, "int64", "uint64", "float64", "complex128"]
REFUSED = [
    {1},
    object(),
    np.array(["text"]),
    np.array([None]),
    np.zeros(1, "datetime64[s]"),
    np.zeros(1, [("a", "f4")]),
    np.ma.array([1.0], mask=[True]),
    functools.partial(np.dot, np.ones(2)),
    bytearray(b"a"),
    type("Count", (int,), {})(1),
]


@st.composite
def arrays(draw, dtypes):
    """Arrays of any bits, not always in row-major order."""
    dtype = jnp.dtype(draw(st.sampled_from(dtypes)))
    shape = draw(st.sampled_from([(), (0,), (3,), (2, 0), (2, 3), (1, 2, 2)]))
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.frombuffer(draw(st.binary(min_size=size, max_size=size)), np.uint8)
    mask = {"bool": 1, "int4": 15, "uint4": 15}.get(dtype.name, 255)
    array = (bits & mask).view(dtype).reshape(shape)
    return array.T if draw(st.booleans()) else array


plain = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text(st.characters(), max_size=3),
    st.binary(max_size=3),
)
leaves = st.one_of(
    st.none(),
    plain,
    arrays(NUMPY_DTYPES),
    arrays(NUMPY_DTYPES).map(lambda array: array[()]),
    arrays(JAX_DTYPES).map(jax.device_put),
    st.sampled_from([0.5, 1]).map(jnp.asarray),
    st.sampled_from(["threefry2x32", "rbg"]).map(lambda impl: jax.random.key(1, impl=impl)),
    st.just(4.0).map(precision.DynamicScale),
)
awkward_names = st.sampled_from(["", ".", "a", "a.a", "0", "__metadata__", "\ud800", "None"])
key_kinds = [
    awkward_names | st.text(max_size=2),
    st.integers(-1, 2) | st.floats(allow_nan=False) | st.booleans(),
    st.tuples(st.integers(0, 1), awkward_names),
    st.binary(max_size=1),
    st.none(),
]


def containers(children):
    dicts = st.one_of(st.dictionaries(keys, children, max_size=3) for keys in key_kinds)
    mixed = st.dictionaries(st.one_of(key_kinds), children, max_size=3)
    return st.one_of(
        st.lists(children, max_size=3),
        st.lists(children, max_size=3).map(tuple),
        st.builds(Pair, children, children),
        dicts,
        mixed.map(collections.OrderedDict),
    )


trees = st.recursive(leaves, containers, max_leaves=6)


@pytest.fixture(autouse=True)
def no_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # Only slow, and tested elsewhere.


@effort(100, 600)
@given(t=trees)
def test_a_tree_comes_back_equal_unless_its_names_clash(path, t):
    try:
        checkpoint.save(path, t)
    except ValueError as error:
        assert "two leaves have the name" in str(error) or "reserves" in str(error)  # noqa: PT017
        return
    assert_same(checkpoint.load(path), t)
    assert_same(checkpoint.load(path, t), t)
    loaded, left_out = checkpoint.load_partial(path, t)
    assert_same(loaded, t)
    assert not left_out


@effort(60, 400)
@given(t=st.recursive(st.sampled_from(REFUSED), containers, max_leaves=3).filter(jax.tree.leaves))
def test_a_tree_with_a_leaf_that_cannot_be_stored_is_refused(path, t):
    with pytest.raises((TypeError, ValueError), match=r"be stored|two leaves have the name"):
        checkpoint.save(path, t)
    assert not list(path.parent.iterdir())
