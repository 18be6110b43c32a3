"""Train a flax nnx model on scikit-learn's digits, under autocast in bfloat16."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import functrain
from functrain import devices, init, optim, schedules

STEPS, BATCH_SIZE = 1000, 64
PLOT = Path("out/digits.png")


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.linear1 = nnx.Linear(64, 256, rngs=rngs)
        self.norm1 = nnx.BatchNorm(256, momentum=0.9, rngs=rngs)
        self.linear2 = nnx.Linear(256, 128, rngs=rngs)
        self.norm2 = nnx.BatchNorm(128, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2)
        self.head = nnx.Linear(128, 10, rngs=rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = self.dropout(nnx.relu(self.norm1(self.linear1(x))), rngs=rngs)
        x = self.dropout(nnx.relu(self.norm2(self.linear2(x))), rngs=rngs)
        return self.head(x)


def main() -> None:
    model_key, dropout_key = jax.random.split(init.seed_everything(0))
    images, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        images / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    model = Classifier(nnx.Rngs(model_key))
    graph = nnx.graphdef(model)
    params, stats = nnx.state(model, nnx.Param), nnx.state(model, nnx.BatchStat)

    def loss_fn(params: Any, batch: Any, key: jax.Array, buffers: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, buffers)
        logits = model(batch["x"], nnx.Rngs(dropout=key))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        return loss, nnx.state(model, nnx.BatchStat)

    def accuracy(params: Any, buffers: Any) -> float:
        model = nnx.merge(graph, params, buffers)
        model.eval()
        return float(jnp.mean(model(devices.put(test_x)).argmax(-1) == test_y))

    rate = schedules.warmup_cosine(5e-3, warmup_steps=100, total_steps=STEPS)
    trainer = functrain.make_trainer(
        loss_fn,
        optim.adamw(rate, weight_decay=0.05, no_decay=["*.bias", "*.scale"]),
        dtype=jnp.bfloat16,
        autocast=True,
        max_grad_norm=1.0,
        ema_decay=0.99,
        has_key=True,
        has_buffers=True,
    )
    state = trainer.init(params, key=dropout_key, buffers=stats)
    step = jax.jit(trainer.step, donate_argnums=0)

    losses, rates = [], []
    for _ in (progress := trange(STEPS, unit="step")):
        rows = np.random.choice(len(train_x), BATCH_SIZE, replace=False)
        state, metrics = step(state, devices.put({"x": train_x[rows], "y": train_y[rows]}))
        losses.append(float(metrics["loss"]))
        rates.append(float(metrics["lr"]))
        progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)

    print(f"held-out accuracy, weights: {accuracy(state.params, state.buffers):.2%}")
    print(f"held-out accuracy, average: {accuracy(state.ema, state.ema_buffers):.2%}")
    save_plot(losses, rates)
    print(f"plot: {PLOT}")


def save_plot(losses: list[float], rates: list[float]) -> None:
    figure = Figure(figsize=(7, 5), layout="constrained")
    top = figure.add_subplot(2, 1, 1, title="Digits", ylabel="training loss", yscale="log")
    top.plot(losses, linewidth=0.8)
    figure.add_subplot(2, 1, 2, sharex=top, xlabel="step", ylabel="learning rate").plot(rates)
    PLOT.parent.mkdir(exist_ok=True)
    figure.savefig(PLOT, dpi=120)


if __name__ == "__main__":
    main()
