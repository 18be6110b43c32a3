"""One training script for one device, eight, or several hosts. Run it again and it resumes.

python -m examples.many_devices out/run
JAX_NUM_CPU_DEVICES=8 python -m examples.many_devices out/run8
"""

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain import checkpoint, devices, make_trainer, optim, schedules
from functrain.train import TrainerState

STEPS, BATCH = 60, 64


def loss_fn(params: Any, batch: Any) -> jax.Array:
    predictions = jnp.tanh(batch["x"] @ params["hidden"]) @ params["out"]
    return jnp.mean(jnp.square(predictions - batch["y"]))


def own_rows(step: int) -> dict[str, Any]:
    """This process's part of a step's batch, which is the same however many there are."""
    x = np.random.default_rng(step).normal(size=(BATCH, 8))
    x = np.split(x, jax.process_count())[jax.process_index()]
    return {"x": x, "y": np.sin(x[:, 0]) + x[:, 1]}


def main(folder: str) -> TrainerState:
    devices.join_cluster()
    mesh, log = devices.make_mesh(), devices.on_first_process(print)
    rate = schedules.warmup_cosine(0.03, 5, STEPS)
    trainer = make_trainer(loss_fn, optim.adamw(rate), max_grad_norm=1.0, ema_decay=0.9)
    rng = np.random.default_rng(0)
    params = {"hidden": rng.normal(0, 0.3, (8, 32)), "out": rng.normal(0, 0.1, 32)}
    state = trainer.init(devices.shard(params, mesh))  # or devices.replicate
    if path := checkpoint.latest(folder):
        state = checkpoint.load(path, state)
        log(f"resumed at step {state.step}")

    step = jax.jit(trainer.step, donate_argnums=0)
    numbers = range(int(state.step), STEPS)
    batches = devices.prefetch(map(own_rows, numbers), place=lambda b: devices.split_batch(b, mesh))
    with checkpoint.Manager(folder, every=20, keep_last=2) as manager:
        for number, batch in zip(numbers, batches, strict=True):
            state, metrics = step(state, batch)
            if manager.save(number + 1, state):
                log(f"step {number + 1} on {mesh.size} devices: loss {metrics['loss']:.4f}")
    return state


if __name__ == "__main__":
    main(sys.argv[1])
