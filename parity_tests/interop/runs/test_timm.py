"""timm's own saver, scheduler and average, with an nnx model that has BatchNorm."""

import argparse

import pytest

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
nnx = pytest.importorskip("flax.nnx")

from examples import take_over_timm as example
from examples.resnet import ResNet
from functrain import interop
from parity_tests.helpers.tiny_run import BATCHES, Net, asked, assert_at_step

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


def test_a_recovery_file_and_other_clipping_are_asked_about(tmp_path):
    model = Net()
    args = argparse.Namespace(**vars(example.ARGS) | {"clip_mode": "agc"})
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(args))
    timm.scheduler.create_scheduler(args, optimizer)[0].step(1)
    for batch in BATCHES[:12]:  # of 10 in an epoch
        model(batch).backward()
        optimizer.step()
    timm.utils.CheckpointSaver(model, optimizer, args, recovery_dir=str(tmp_path)).save_recovery(
        1, 1
    )
    path = tmp_path / "recovery-1-1.pth.tar"
    assert asked(interop.trainer_source, path) == {"steps_per_epoch", "max_grad_norm"}
    assert interop.read_schedules(path, steps_per_epoch=10)[0].schedule.steps_per_epoch == 10
