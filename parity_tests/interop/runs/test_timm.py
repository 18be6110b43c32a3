"""timm's own saver, scheduler and average, with an nnx model that has BatchNorm."""

import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
nnx = pytest.importorskip("flax.nnx")

from examples import take_over_timm as example
from examples.resnet import ResNet

pytestmark = pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests|examples)")


def test_there_and_back(tmp_path, monkeypatch):
    monkeypatch.setattr(example.ARGS, "lr", 1e-3)
    torch.manual_seed(0)
    widths = (64, 4, 6, 8)
    blocks = timm.models.resnet.BasicBlock, (1, 1, 1, 1)
    model = timm.models.ResNet(*blocks, num_classes=10, channels=widths, zero_init_last=False)
    ported = nnx.eval_shape(lambda: ResNet(widths, 1, 10, nnx.Rngs(0)))
    shares = example.main(model, ported, example.digits(count=2, size=16, pixels=16), tmp_path)
    assert max(shares.values()) < 1e-4
