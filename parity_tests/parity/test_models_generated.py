"""Drawn models at their initial weights: a planted fault is found, and nothing else is blamed.

`python -m parity_tests.parity.test_models_generated 300` prints the counts for more draws.
"""

import sys
from collections import Counter

import pytest

pytest.importorskip("torch")

from functrain.parity import compare_models
from parity_tests.helpers.ported_models.drawn import DrawnModel


def verdicts(seed):
    drawn = DrawnModel(seed)
    fault, source = drawn.fault()
    unchanged = compare_models(*drawn.arguments(drawn.model.source))
    return unchanged, fault, compare_models(*drawn.arguments(source))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_a_planted_fault_is_found_and_the_unchanged_model_agrees(seed):
    unchanged, fault, faulty = verdicts(seed)
    unchanged.assert_ok()
    assert not faulty.ok, fault


if __name__ == "__main__":
    counts = Counter()
    for seed in range(*map(int, sys.argv[1:])):
        unchanged, fault, faulty = verdicts(seed)
        counts.update(draws=1, blamed=int(not unchanged.ok), missed=int(faulty.ok), **{fault: 1})
        print(
            seed, unchanged.ok, fault, faulty.ok, faulty.name, faulty.cause, sep=" | ", flush=True
        )
    print(dict(counts))
