"""timm's own saver, scheduler and average, with an nnx model that has BatchNorm."""

import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
nnx = pytest.importorskip("flax.nnx")

from examples import take_over_timm as example
from examples.resnet import ResNet
from parity_tests.helpers.tiny_run import assert_at_step

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests|examples)"),
]


def test_there_and_back(tmp_path, monkeypatch):
    monkeypatch.setattr(example.ARGS, "lr", 1e-3)
    torch.manual_seed(0)
    widths = (64, 4, 6, 8)
    blocks = timm.models.resnet.BasicBlock, (1, 1, 1, 1)
    model = timm.models.ResNet(*blocks, num_classes=10, channels=widths)
    ported = nnx.eval_shape(lambda: ResNet(widths, 1, 10, nnx.Rngs(0)))
    batches = [(torch.randn(16, 3, 8, 8), torch.randint(10, (16,))) for _ in range(2)]
    shares = example.main(model, ported, batches, tmp_path)
    assert_at_step(tmp_path / "back.pth.tar", 2 * example.RETURNS_AFTER)
    assert max(shares.values()) < 1e-4
