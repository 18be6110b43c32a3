"""What a release saved resumes, wherever its classes live today."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from functrain import checkpoint
from parity_tests.helpers.released_runs import CHECKED_AT, RUNS, SAVED_AT, advanced, arrays_of

pytestmark = pytest.mark.optimized  # the last digits are their subject

RELEASED = Path(__file__).with_name("released")


def next_steps(run):
    arrays = safetensors.numpy.load_file(RELEASED / "next_steps.safetensors")
    return {key.partition("/")[2]: x for key, x in arrays.items() if key.startswith(f"{run}/")}


@pytest.mark.parametrize("run", RUNS)
def test_a_released_checkpoint_resumes_with_a_template_and_without(run):
    fresh, step = RUNS[run]()
    step, expected = jax.jit(step), next_steps(run)
    for like in (fresh, None):
        state = checkpoint.load(RELEASED / f"{run}.safetensors", like)
        assert jax.tree.structure(state) == jax.tree.structure(fresh)
        found = arrays_of(advanced(step, state, SAVED_AT, CHECKED_AT))
        assert found.keys() == expected.keys()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("run", RUNS)
def test_a_file_names_no_private_module(run, path):
    checkpoint.save(path, RUNS[run]()[0])
    with safetensors.safe_open(path, "np") as file:
        structure = json.loads(file.metadata()["functrain.index"])["structure"]
    assert "functrain." not in json.dumps(structure)
