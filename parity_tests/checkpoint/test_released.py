"""What a release saved resumes, wherever its classes live today."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from functrain import checkpoint, optim
from functrain.checkpoint import _format
from parity_tests.helpers.released_runs import (
    CHECKED_AT,
    FIRST_RUNS,
    RELEASES,
    SAVED_AT,
    advanced,
    arrays_of,
    layers,
)

pytestmark = pytest.mark.optimized  # the last digits are their subject

RELEASED = Path(__file__).with_name("released")
FILES = [(release, run) for release, runs in RELEASES.items() for run in runs]


def next_steps(release, run):
    arrays = safetensors.numpy.load_file(RELEASED / release / "next_steps.safetensors")
    return {key.partition("/")[2]: x for key, x in arrays.items() if key.startswith(f"{run}/")}


@pytest.mark.parametrize(("release", "run"), FILES)
def test_a_released_checkpoint_resumes_with_a_template_and_without(release, run, path):
    fresh, step = RELEASES[release][run]()
    step, expected = jax.jit(step), next_steps(release, run)
    file = RELEASED / release / f"{run}.safetensors"
    partial, left_out = checkpoint.load_partial(file, fresh)
    assert not left_out
    checkpoint.save(path, fresh)
    without_classes = checkpoint.load(path)  # modules have become dicts, and boxes arrays
    for state, like in [
        (checkpoint.load(file, fresh), fresh),
        (partial, fresh),
        (checkpoint.load(file), without_classes if run.startswith("groups_of") else fresh),
    ]:
        assert jax.tree.structure(state) == jax.tree.structure(like)
        found = arrays_of(advanced(step, state, SAVED_AT, CHECKED_AT))
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-6, err_msg=name)


def test_the_released_windows_are_open():
    folder = RELEASED / "04ec8ac"
    state = checkpoint.load(folder / "trainer_window.safetensors", mmap=True)
    assert state.pending_calls == 1
    assert np.isfinite(state.window.grad_sum["w"]).all()
    assert checkpoint.load(folder / "groups.safetensors")["opt"]["head"].calls == 2


@pytest.mark.parametrize("other", [(1, 2), "another state on the same leaves"])
def test_only_groups_are_migrated(path, monkeypatch, other):
    state = optim.freeze(optim.adam(), "head.*").init(layers())
    saved = {"opt": state, "other": state if isinstance(other, str) else other}
    monkeypatch.setattr(_format, "VERSION", 1)
    checkpoint.save(path, saved)
    assert jax.tree.structure(checkpoint.load(path)) == jax.tree.structure(saved)


def test_a_group_resumes_from_trees_with_gaps():
    """As it must if a migration did not know the file's dict for the state of groups."""
    params = layers()
    opt = optim.groups({"body": ("body.*", optim.adam())}, default=optim.sgd(0.1))
    state = opt.init(params)
    with_gaps = {**state, "body": optim.freeze(optim.adam(), "head.*").init(params)}
    results = [arrays_of(opt.step(params, each, params)) for each in (state, with_gaps)]
    np.testing.assert_equal(*results)


def test_a_new_file_is_not_migrated(path):
    states = {
        name: optim.freeze(optim.adam(), f"{name}.*").init(layers()) for name in ("body", "head")
    }
    checkpoint.save(path, states)
    assert jax.tree.structure(checkpoint.load(path)) == jax.tree.structure(states)


@pytest.mark.parametrize("run", FIRST_RUNS)
def test_a_file_names_no_private_module(run, path):
    checkpoint.save(path, FIRST_RUNS[run]()[0])
    with safetensors.safe_open(path, "np") as file:
        structure = json.loads(file.metadata()["functrain.index"])["structure"]
    assert "functrain." not in json.dumps(structure)
