"""The quick ways through a tree's names give what the plain ways give."""

import fnmatch

import jax.numpy as jnp
import pytest

from functrain._core.leaves import flatten
from functrain._core.selectors import NameIndex

NAMES = ["a", "a.b", "a.b1", "a.b[1]", "a0", "ab.c", "b.a", "", "é.a"]
W = jnp.ones(1)


@pytest.mark.parametrize("glob", ["*", "a*", "a.*", "a.b?", "a.b[1]", "*.a", "a.b", "c*", "", "é*"])
def test_a_glob_finds_what_a_scan_of_all_names_finds(glob):
    expected = {name for name in NAMES if name == glob or fnmatch.fnmatchcase(name, glob)}
    assert set(NameIndex(NAMES).matching(glob)) == expected


@pytest.mark.parametrize(
    "other",
    [
        {"a": None, "b": [W, None]},
        {"a": W, "b": None},
        {"a": {"c": W}, "b": [W, W]},
        {"a": W, "b": (W, W)},
        {"a": W},
        None,
    ],
)
def test_flatten_alike_is_flatten(other):
    found, expected = flatten({"a": W, "b": [W, W]}).flatten_alike(other), flatten(other)
    assert (list(found), found.source.names) == (list(expected), expected.source.names)
    assert found.merge({}) == other
