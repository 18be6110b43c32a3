"""torch's own test inputs for its optimizers: each CPU configuration, and each error input."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.testing._internal.common_optimizers import optim_db

from functrain import optim
from parity_tests.helpers.optimizer_runs import assert_parity, inputs
from parity_tests.helpers.pages import ROOT
from parity_tests.helpers.rule_cases import ROWS
from parity_tests.helpers.torch_rules import TORCH, bound_for, shapes_for

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

IMPLEMENTATION = {"foreach", "fused", "capturable", "differentiable"}
INFOS = {
    info.optim_cls.__name__.lower().replace("sparse", "sparse_"): info
    for info in optim_db
    if info.optim_cls is not torch.optim.LBFGS
}
CONFIGURATIONS = [
    pytest.param(name, one.kwargs, id=f"{name}-{one.desc}")
    for name, info in INFOS.items()
    for one in info.optim_inputs_func(device="cpu")
]
ERRORS = [
    (name, error.optimizer_error_input)
    for name, info in INFOS.items()
    for error in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
]
# What only torch can get wrong: lists of tensors, sparse storage, and its choice of kernels.
ONLY_IN_TORCH = (
    "invalid param type",
    "a param group cannot have duplicate",
    "with/without names",
    "dense params required",
    "foreach",
    "both floats or both Tensors",
)
MEANINGFUL = [
    pytest.param(name, error, id=f"{name}-{error.desc}")
    for name, error in ERRORS
    if not any(text in error.desc for text in ONLY_IN_TORCH)
]


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if key not in IMPLEMENTATION}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.squeeze().tolist() if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
def test_configuration(device, dtype, name, options):
    # A tensor's value goes to both sides as a number: torch would take its powers in float32.
    def build(params):
        return TORCH[name](params.values(), **plain(options))

    opt, given = getattr(optim, name)(**plain(options)), inputs(dtype, shapes_for(name))
    assert_parity(device, dtype, opt, build, *given, bound_for(name, dtype))


@pytest.mark.parametrize(("name", "error"), MEANINGFUL)
def test_error_input(name, error):
    factory, params = getattr(optim, name), {"p": np.ones((2, 2), np.float32)}
    if "across param groups" in error.desc:
        opt = optim.groups({"a": ("p", factory()), "b": ("p", factory())})
        with pytest.raises(ValueError, match="'p' is in both 'a' and 'b'"):
            opt.init(params)
        return
    if error.params is not None:
        params = {"p": error.params[0].detach().numpy()}
    with pytest.raises((TypeError, ValueError), match="|".join(error.kwargs) or "'p'"):
        factory(**plain(error.kwargs)).init(params)


def test_the_manual_has_the_counts():
    torch_s = {name for name, row in ROWS.items() if row.original.startswith("torch.")}
    assert set(INFOS) == {*torch_s, "sparse_adam"}
    if torch.__version__.startswith("2.13."):
        text = " ".join((ROOT / "docs" / "parity.md").read_text(encoding="utf-8").split())
        assert f"all {len(CONFIGURATIONS)} CPU configurations" in text
        assert f"{len(MEANINGFUL)} of its {len(ERRORS)} error inputs" in text
