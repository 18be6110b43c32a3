"""A PyTorch run stops half-way. JAX takes it over, proves that it is the same run, and ends it."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn
from tqdm import tqdm

import functrain

EPOCHS, STOPS_AFTER, MAX_NORM = 12, 6, 1.0
PLOT = Path("out/demo.png")
_IMAGES, _LABELS = load_digits(return_X_y=True)
IMAGES, LABELS = torch.tensor(_IMAGES / 16).float().view(-1, 1, 8, 8), torch.tensor(_LABELS)
TRAINING, HELD_OUT = torch.arange(len(LABELS)) % 4 > 0, slice(0, None, 4)


def loss(model: Any, batch: Any) -> Any:
    images, labels = batch
    return nn.functional.cross_entropy(model(images), labels, label_smoothing=0.05)


class Script:
    """An ordinary PyTorch script, on scikit-learn's digits."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Conv2d(1, 16, 3, bias=False),
            nn.BatchNorm2d(16),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(16 * 6 * 6, 10),
        )
        rows = torch.utils.data.TensorDataset(IMAGES[TRAINING], LABELS[TRAINING])
        order = torch.Generator().manual_seed(0)
        self.loader = torch.utils.data.DataLoader(rows, 64, shuffle=True, generator=order)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0.05)
        steps = EPOCHS * len(self.loader)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 3e-3, steps)

    def train(self, checkpoint: Path) -> list[float]:
        losses = []
        for epoch in range(EPOCHS):
            if epoch == STOPS_AFTER:
                parts = {"model": self.model, "optimizer": self.optimizer, "lr": self.scheduler}
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
            for batch in self.loader:
                self.optimizer.zero_grad()
                value = loss(self.model, batch)
                value.backward()
                nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
                self.optimizer.step()
                self.scheduler.step()
                losses.append(value.item())
        return losses

    def accuracy(self) -> float:
        guesses = self.model.eval()(IMAGES[HELD_OUT]).argmax(1)
        return float((guesses == LABELS[HELD_OUT]).float().mean())


def finish_in_jax(script: Script, checkpoint: Path) -> list[float]:
    run = functrain.take_over(
        script.model,
        checkpoint,
        loss=loss,
        loader=script.loader,
        epochs=EPOCHS,
        optimizer=script.optimizer,
        scheduler=script.scheduler,
        max_grad_norm=MAX_NORM,
        accumulate=None,
        dtype=None,
    )
    report = run.verify()
    print(report)
    report.assert_ok()
    state, step, losses = run.state, jax.jit(run.step, donate_argnums=0), []
    for batch in tqdm(run.batches(state), unit="step"):
        state, metrics = step(state, batch)
        losses.append(float(metrics["loss"]))
    run.to_torch(state)
    return losses


def save_plot(unbroken: list[float], in_jax: list[float]) -> None:
    steps = np.arange(len(unbroken) - len(in_jax), len(unbroken))
    figure = Figure(figsize=(7, 5), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
    top.plot(unbroken, linewidth=3, color="silver", label="PyTorch, unbroken")
    top.plot(steps, in_jax, linewidth=1, label="JAX, taken over")
    top.set(title="One run on the digits, in two frameworks", ylabel="training loss")
    top.legend(frameon=False)
    bottom.plot(steps, np.subtract(in_jax, unbroken[steps[0] :]), linewidth=1)
    bottom.set(xlabel="update", ylabel="JAX minus PyTorch")
    for axes in (top, bottom):
        axes.axvline(steps[0], color="black", linestyle=":", linewidth=0.8)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=120)


def main() -> None:
    unbroken, stopped = Script(), Script()
    with tempfile.TemporaryDirectory() as folder:
        in_torch = unbroken.train(Path(folder, "half.pt"))
        in_jax = finish_in_jax(stopped, Path(folder, "half.pt"))
    print(f"last loss: PyTorch {in_torch[-1]:.6f}, JAX {in_jax[-1]:.6f}")
    print(f"held-out accuracy: PyTorch {unbroken.accuracy():.1%}, JAX {stopped.accuracy():.1%}")
    save_plot(in_torch, in_jax)
    print(f"plot: {PLOT}")


if __name__ == "__main__":
    main()
