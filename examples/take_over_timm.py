"""Fine-tune ResNet-18 as timm's train.py does, go on in nnx, and resume in timm.

python -m examples.take_over_timm
"""

import argparse
import copy
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import optax
import timm
import timm.optim
import timm.scheduler
import timm.utils
import torch
from flax import nnx
from sklearn.datasets import load_digits

from examples.distances import change_last_bits, share_of_distance
from examples.resnet import ResNet
from functrain import interop

Batches = Sequence[tuple[Any, Any]]

MODEL = "resnet18.a1_in1k"
LEAVES_AFTER, RETURNS_AFTER, EPOCHS = 2, 4, 6
ARGS = argparse.Namespace(
    model=MODEL,
    opt="adamw",
    opt_eps=1e-3,
    lr=1e-4,
    momentum=0.9,
    weight_decay=0.05,
    sched="cosine",
    epochs=EPOCHS,
    warmup_epochs=1,
    warmup_lr=1e-5,
    min_lr=1e-6,
    clip_grad=5.0,
    grad_accum_steps=1,
    amp=False,
    model_ema_decay=0.9,
    model_ema_warmup=True,
)


def train(model: Any, batches: Batches, folder: Path, resume: Path | None = None) -> Any:
    """The PyTorch script. It saves after each epoch, and returns the weights and their average."""
    optimizer = timm.optim.create_optimizer_v2(model, **timm.optim.optimizer_kwargs(ARGS))
    first = 0 if resume is None else timm.models.resume_checkpoint(model, str(resume), optimizer)
    average = timm.utils.ModelEmaV3(model, ARGS.model_ema_decay, use_warmup=ARGS.model_ema_warmup)
    if resume is not None:
        timm.models.load_checkpoint(average.module, str(resume), use_ema=True)
    scheduler, _ = timm.scheduler.create_scheduler(ARGS, optimizer)
    scheduler.step(first)
    folder.mkdir()
    saver = timm.utils.CheckpointSaver(model, optimizer, ARGS, average, checkpoint_dir=str(folder))
    for epoch in range(first, EPOCHS):
        for index, (images, labels) in enumerate(batches):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), ARGS.clip_grad)
            optimizer.step()
            average.update(model, step=epoch * len(batches) + index + 1)
        saver.save_checkpoint(epoch, metric=epoch)
        scheduler.step(epoch + 1)
    return model.state_dict(), average.module.state_dict()


def through_jax(model: ResNet, batches: Batches, original: Path, back: Path) -> None:
    graph = nnx.graphdef(model)
    like, statistics = nnx.state(model, nnx.Param), nnx.state(model, nnx.BatchStat)

    def loss_fn(params: Any, batch: Any, buffers: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, buffers)
        losses = optax.softmax_cross_entropy_with_integer_labels(model(batch[0]), batch[1])
        return losses.mean(), nnx.state(model, nnx.BatchStat)

    began = time.perf_counter()
    trainer, state = run = interop.import_run(original, loss_fn, like, buffers=statistics)
    print(f"{run}\nimport_run took {time.perf_counter() - began:.1f} s")

    step = jax.jit(trainer.step, donate_argnums=0)
    for _ in range(LEAVES_AFTER, RETURNS_AFTER):
        for images, labels in batches:
            state, _ = step(state, (images.permute(0, 2, 3, 1).numpy(), labels.numpy()))

    jax.block_until_ready(state)
    began = time.perf_counter()
    interop.export_run(back, trainer, state, original)
    print(f"export_run took {time.perf_counter() - began:.1f} s")


def main(model: Any, ported: ResNet, batches: Batches, folder: Path) -> dict[str, float]:
    start = copy.deepcopy(model.state_dict())
    unbroken = train(copy.deepcopy(model), batches, folder / "unbroken")
    original = folder / "unbroken" / f"checkpoint-{LEAVES_AFTER - 1}.pth.tar"
    through_jax(ported, batches, original, folder / "back.pth.tar")
    resumed = train(model, batches, folder / "resumed", resume=folder / "back.pth.tar")

    # ReLUs and max-pooling make rounding grow. This shows by how much, in PyTorch alone.
    saved = torch.load(original, weights_only=False)
    change_last_bits(saved["state_dict"])
    torch.save(saved, folder / "control.pth.tar")
    control = train(copy.deepcopy(model), batches, folder / "control", folder / "control.pth.tar")

    params = [name for name, _ in model.named_parameters()]
    buffers = [name for name, _ in model.named_buffers()]
    compared = {"weights": (0, params), "average": (1, params), "statistics": (0, buffers)}
    shares = {}
    for what, (index, names) in compared.items():
        theirs = {name: unbroken[index][name] for name in names}
        shares[what] = share_of_distance(start, theirs, resumed[index])
        alone = share_of_distance(start, theirs, control[index])
        print(f"{what}: {shares[what]:.1e} of the distance travelled; the control: {alone:.1e}")
    return shares


def digits(count: int, size: int, pixels: int) -> list[tuple[Any, Any]]:
    data = load_digits()
    images = torch.tensor(data.images[: count * size, None] / 8 - 1, dtype=torch.float32)
    images = torch.nn.functional.interpolate(images, pixels, mode="bicubic").expand(-1, 3, -1, -1)
    labels = torch.tensor(data.target[: count * size])
    return list(zip(images.split(size), labels.split(size), strict=True))


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        main(
            timm.create_model(MODEL, pretrained=True, num_classes=10),
            nnx.eval_shape(lambda: ResNet((64, 128, 256, 512), 2, 10, nnx.Rngs(0))),
            digits(count=4, size=16, pixels=64),
            Path(scratch),
        )
