"""The quick ways through a tree's names give what the plain ways give."""

import fnmatch

import jax.numpy as jnp
import pytest

from functrain._core.selectors import NameIndex

NAMES = ["a", "a.b", "a.b1", "a.b[1]", "a0", "ab.c", "b.a", "", "é.a"]
W = jnp.ones(1)


@pytest.mark.parametrize("glob", ["*", "a*", "a.*", "a.b?", "a.b[1]", "*.a", "a.b", "c*", "", "é*"])
def test_a_glob_finds_what_a_scan_of_all_names_finds(glob):
    expected = {name for name in NAMES if name == glob or fnmatch.fnmatchcase(name, glob)}
    assert set(NameIndex(NAMES).matching(glob)) == expected
