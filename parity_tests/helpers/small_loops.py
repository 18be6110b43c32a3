"""One small model, trained by a PyTorch loop and by a JAX port of it, both recorded."""

import contextlib
import copy
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch

from functrain import interop, parity, schedules, tree

STEPS = 6
RATE = schedules.lambda_lr(0.01, lambda step: 1 + step / 8)
DTYPES = {"bfloat16": (torch.bfloat16, jnp.bfloat16), "float16": (torch.float16, jnp.float16)}


def new_model(seed=0):
    """`extra` takes part on every third step only."""
    torch.manual_seed(seed)
    layers = {
        "fc1": torch.nn.Linear(6, 6),
        "fc2": torch.nn.Linear(6, 6),
        "extra": torch.nn.Linear(6, 6, False),
    }
    return torch.nn.ModuleDict(layers)


def batches(seed=0, steps=STEPS, spike=None):
    rng = np.random.default_rng(seed)
    for step in range(steps):
        x = rng.normal(size=(16, 6)).astype(np.float32) * (1e30 if step == spike else 1 + step)
        yield {"x": x, "y": np.sin(x[:, ::-1]), "extra": np.float32(step % 3 != 2)}


def torch_loss(model, batch, rows=slice(None)):
    x, y = (torch.tensor(batch[key][rows]).to(model.fc1.weight.dtype) for key in "xy")
    out = model.fc2(torch.tanh(model.fc1(x))) + model.fc1(x) / 4
    return ((out + model.extra(x) if batch["extra"] else out).float() - y).square().mean()


def jax_loss(params, batch, activation=jnp.tanh):
    x = batch["x"].astype(params["fc1.kernel"].dtype)
    hidden = x @ params["fc1.kernel"] + params["fc1.bias"]
    out = activation(hidden) @ params["fc2.kernel"] + params["fc2.bias"] + hidden / 4
    return jnp.square(out + batch["extra"] * (x @ params["extra.kernel"]) - batch["y"]).mean()


def params_of(model):
    like = {
        n.replace("weight", "kernel"): np.zeros(p.shape[::-1], "f4")
        for n, p in model.named_parameters()
    }
    return interop.import_weights(model.state_dict(), like)


@dataclass(frozen=True)
class Original:
    """The PyTorch side."""

    optimizer: str = "AdamW"
    options: tuple = (("weight_decay", 0.1),)
    spare_biases: bool = False
    clip: float | None = None
    passes: int = 1
    half: str | None = None
    scaled: bool = False
    ema: float | None = None
    spike: int | None = None
    sometimes: bool = False

    def batches(self, seed=0, steps=STEPS):
        for batch in batches(seed, steps, self.spike):
            yield batch if self.sometimes else {**batch, "extra": np.float32(1)}

    def run(self, path, seed=0, steps=STEPS, **recording):
        model = new_model(seed)
        groups = [{"params": list(model.parameters())}]
        if self.spare_biases:
            groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
            groups[1]["weight_decay"] = 0.0
        optimizer = getattr(torch.optim, self.optimizer)(groups, lr=0.01, **dict(self.options))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 + step / 8)
        scaler = torch.amp.GradScaler("cpu", 256.0, growth_interval=3, enabled=self.scaled)
        average, loss = copy.deepcopy(model) if self.ema else None, None
        recorder = contextlib.nullcontext()
        if path:
            recorder = parity.record_torch(
                path, model, optimizer, ema=average, loss=lambda: loss, **recording
            )
        with recorder:
            for batch in self.batches(seed, steps):
                loss = 0
                for rows in np.split(np.arange(16), self.passes):
                    with torch.autocast(
                        "cpu", self.half and DTYPES[self.half][0], enabled=bool(self.half)
                    ):
                        part = torch_loss(model, batch, rows) / self.passes
                    scaler.scale(part).backward()
                    loss += part.detach()
                if self.clip:
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip)
                scaler.step(optimizer)
                scaler.update()
                scheduler.step()
                optimizer.zero_grad()
                for mean, param in (
                    zip(average.parameters(), model.parameters(), strict=True) if average else ()
                ):
                    mean.data.lerp_(param.data, 1 - self.ema)
        return model


def run_trainer(path, trainer, original, seed=0, change=lambda params: params, **recording):
    state = trainer.init(change(params_of(new_model(seed))))
    with parity.record_jax(path, **recording) as recorder:
        for batch in original.batches(seed):
            state, _ = recorder.step(trainer, state, batch)


@functools.partial(jax.jit, static_argnums=0)
def optax_step(tx, params, state, batch, factor):
    loss, grads = jax.value_and_grad(jax_loss)(params, batch)
    grads = optax.tree.scale(factor, grads)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state, loss, grads


def run_optax(
    path, tx, original, seed=0, factor=1.0, blend=None, ema_dtype=jnp.float32, **recording
):
    """A hand-written optax loop. `blend(average, before, after)` moves its average."""
    params = params_of(new_model(seed))
    state, average = tx.init(params), tree.cast(params, ema_dtype)
    with parity.record_jax(path, **recording) as recorder:
        for batch in original.batches(seed):
            after, state, loss, grads = optax_step(tx, params, state, batch, factor)
            blended = blend and tree.cast(jax.tree.map(blend, average, params, after), ema_dtype)
            recorder.add((params, after), grads, loss=loss, ema=blend and (average, blended))
            params, average = after, blended
