"""Each rule's counterpart in PyTorch, and what a comparison with it must allow for."""

from collections.abc import Mapping
from importlib.util import find_spec

import pytest

from parity_tests.helpers.optimizer_runs import SHAPES
from parity_tests.helpers.rule_cases import ROWS


class _Originals(Mapping):
    """Each rule's class. A library is imported by the first test that needs it."""

    def __getitem__(self, name):
        module, _, class_name = ROWS[name].original.rpartition(".")
        return getattr(pytest.importorskip(module), class_name)

    def __iter__(self):
        return iter(ROWS)

    def __len__(self):
        return len(ROWS)


TORCH = _Originals()
INSTALLED = [name for name, row in ROWS.items() if find_spec(row.original.partition(".")[0])]
WITHOUT_DECAY = [name for name, row in ROWS.items() if "weight_decay" not in row.ranges]


def shapes_for(name):
    if name == "muon":
        return {"weight": (16, 8), "bias": (6, 12), "conv": (8, 8)}
    return {key: shape for key, shape in SHAPES.items() if shape or name != "sparse_adam"}


def bound_for(name, dtype):
    if name == "muon":
        return "Muon"
    if dtype != "float64":
        return str(dtype)
    return ROWS[name].float64_bound
