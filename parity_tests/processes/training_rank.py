"""One rank of a two-process run: `python -m parity_tests.processes.training_rank SIDE FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

STEPS, OVERFLOW = 20, 7
START = {"weight": np.random.default_rng(0).normal(0, 0.3, (4, 6)).astype(np.float32)}


def own_batch(step, rank):
    batch = np.random.default_rng([step, rank]).normal(size=(8, 6)).astype(np.float32)
    if (step, rank) == (OVERFLOW, 1):
        batch[0, 0] = 1e30
    return batch


def in_torch(folder, rank):
    import torch

    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    layer = torch.nn.Linear(6, 4, bias=False)
    layer.weight.data = torch.tensor(START["weight"])
    model, scaler = torch.nn.parallel.DistributedDataParallel(layer), torch.amp.GradScaler("cpu")
    optimizer, scales = torch.optim.AdamW(model.parameters(), 0.01), []
    for step in range(STEPS):
        scaler.scale((model(torch.tensor(own_batch(step, rank))) - 1).square().mean()).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    np.savez(folder / f"torch{rank}", weight=layer.weight.detach(), scales=scales)
    torch.distributed.destroy_process_group()


def trainer():
    from functrain import make_trainer, optim, precision

    def loss(params, batch):
        return ((batch @ params["weight"].T - 1) ** 2).mean()

    return make_trainer(loss, optim.adamw(0.01), None, precision.DynamicScale(), 0.5, ema_decay=0.9)


def in_jax(folder, rank):
    """A whole run; then, if asked, another in which rank 1 is killed or which resumes."""
    import jax

    from functrain import checkpoint, devices

    devices.join_cluster()
    mesh, step = devices.make_mesh(), jax.jit(trainer().step, donate_argnums=0)

    def run(name, saves=(), dies_at=None):
        state, scales = trainer().init(devices.shard(START, mesh)), []
        if saves and (path := checkpoint.latest(folder / "run")):
            state = checkpoint.load(path, state)
        first = int(state.step)
        for number in range(first, STEPS):
            state, _ = step(state, devices.split_batch(own_batch(number, rank), mesh))
            scales.append(float(state.loss_scale.value))
            if number + 1 in saves:
                checkpoint.save(folder / "run" / f"step_{number + 1}.safetensors", state)
            if (number, rank) == (dies_at, 1):
                os.kill(os.getpid(), signal.SIGKILL)
        whole = jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))
        weight, average = whole((state.params["weight"], state.ema["weight"]))
        np.savez(folder / f"{name}{rank}", weight=weight, ema=average, scales=scales, first=first)
        devices.on_first_process((folder / f"first{rank}").touch)()

    if (folder / "run").exists():
        run("resumed", saves=[STEPS])
    else:
        run("unbroken")
        run("killed", saves=[10], dies_at=13)


if __name__ == "__main__":
    {"torch": in_torch, "jax": in_jax}[sys.argv[1]](Path(sys.argv[2]), int(os.environ["RANK"]))
