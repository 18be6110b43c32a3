"""Well-known models convert, and pass the check of `from_torch`."""

import pytest

torch = pytest.importorskip("torch")
for package in ("transformers", "timm", "peft", "diffusers"):
    pytest.importorskip(package)

from functrain import models
from parity_tests.models.zoo import ZOO


@pytest.mark.slow_unless("name", {"llama", "mlp"})
@pytest.mark.parametrize("name", ZOO)
def test_converts_and_agrees_with_the_module(name):
    module, inputs = ZOO[name]()
    model = models.from_torch(module, inputs)
    assert list(model.params) == [name for name, _ in module.named_parameters()]
