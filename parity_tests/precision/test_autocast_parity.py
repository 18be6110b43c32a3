"""Autocast and accumulation against live `torch.autocast` with a `GradScaler`.

torch has one set of lists for CUDA and another for the CPU. The training runs check the lists of
the platform that torch runs on. On the CPU, products, convolutions and losses are as on CUDA, but
softmax, sums and norms follow their inputs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

torch = pytest.importorskip("torch")

from torch.nn import functional

from functrain import make_trainer, optim, precision
from parity_tests.helpers.scanning import scanned, series

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

STEPS, BATCH, CLASSES = 24, 16, 10
nn = torch.nn


def linear(params, name, x):
    return x @ params[f"{name}.weight"].T + params[f"{name}.bias"]


def torch_mlp():
    return nn.Sequential(
        nn.Linear(16, 32), nn.GELU("tanh"), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, CLASSES)
    )


def jax_mlp(params, x, buffers):
    hidden = jnp.tanh(linear(params, "2", jax.nn.gelu(linear(params, "0", x))))
    return linear(params, "4", hidden), buffers


def torch_convnet():
    def block(inputs):
        return nn.Conv2d(inputs, 8, 3), nn.BatchNorm2d(8), nn.ReLU()

    return nn.Sequential(
        *block(3), *block(8), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32, CLASSES)
    )


def jax_convnet(params, x, buffers):
    for conv, norm in ("01", "34"):
        x = jax.lax.conv(x, params[f"{conv}.weight"], (1, 1), "VALID")
        x = x + params[f"{conv}.bias"][:, None, None]
        statistics = {"mean": x.mean((0, 2, 3)), "var": x.var((0, 2, 3), ddof=1)}
        for name, value in statistics.items():
            key = f"{norm}.running_{name}"
            buffers[key] = 0.9 * buffers[key] + 0.1 * value
        x = jax.nn.standardize(x, (0, 2, 3)) * params[f"{norm}.weight"][:, None, None]
        x = jax.nn.relu(x + params[f"{norm}.bias"][:, None, None])
    x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
    return linear(params, "8", x.reshape(len(x), -1)), buffers


class TorchTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions = nn.Parameter(torch.randn(6, 16))
        self.norm1, self.norm2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.down, self.head = nn.Linear(16, 64), nn.Linear(64, 16), nn.Linear(16, CLASSES)

    def forward(self, x):
        x = x + self.positions
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.down(functional.gelu(self.up(self.norm2(x))))
        return self.head(x.mean(1))


def jax_transformer(params, x, buffers):
    def norm(name, x):
        return jax.nn.standardize(x) * params[f"{name}.weight"] + params[f"{name}.bias"]

    x = x + params["positions"]
    qkv = linear(params, "qkv", norm("norm1", x)).reshape(*x.shape[:2], 3, 2, 8)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
    x = x + linear(params, "out", mixed.reshape(x.shape))
    hidden = jax.nn.gelu(linear(params, "up", norm("norm2", x)), approximate=False)
    return linear(params, "head", (x + linear(params, "down", hidden)).mean(1)), buffers


MODELS = {
    "MLP": (torch_mlp, jax_mlp, (16,)),
    "convnet": (torch_convnet, jax_convnet, (3, 8, 8)),
    "transformer": (TorchTransformer, jax_transformer, (6, 16)),
}
# Too high at first for float16, and then growing fast enough to overflow again and again.
SCALER = {
    "init_scale": 2.0**22,
    "growth_factor": 16.0,
    "backoff_factor": 2**-4,
    "growth_interval": 3,
}


def fresh_model(name):
    torch.manual_seed(0)
    return MODELS[name][0]()


def torch_run(device, name, batches, dtype, accumulate, skip=None):
    """A usual script. In float32 it leaves out the updates in `skip`, to be comparable."""
    model, is_mixed = fresh_model(name).to(device.torch), dtype != "float32"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = torch.amp.GradScaler(device.torch, **SCALER, enabled=is_mixed)
    skipped = []
    for call, (x, labels) in enumerate(zip(*map(device.tensor, batches), strict=True), 1):
        with torch.autocast(device.torch, getattr(torch, dtype) if is_mixed else None, is_mixed):
            loss = functional.cross_entropy(model(x), labels)
        scaler.scale(loss / accumulate).backward()
        if call % accumulate:
            continue
        scale = scaler.get_scale()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if is_mixed or not skip[len(skipped)]:
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        skipped.append(scaler.get_scale() < scale)
    return device.fetch_torch(model.state_dict()), skipped


def our_run(device, name, batches, dtype, accumulate):
    def loss_fn(params, batch, buffers):
        logits, buffers = MODELS[name][1](params, batch[0], buffers)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean(), buffers

    def step(state, batch):
        state, metrics = trainer.step(state, batch)
        return state, {"skipped": metrics["skipped"], "weights": state.params | state.buffers}

    trainer = make_trainer(
        loss_fn,
        optim.sgd(0.05, momentum=0.9),
        dtype,
        precision.DynamicScale(**SCALER),
        max_grad_norm=1.0,
        has_buffers=True,
        autocast=True,
        accumulate=accumulate,
    )
    model = fresh_model(name)
    params = device.put(device.fetch_torch(model.named_parameters()))
    buffers = {n: x for n, x in device.fetch_torch(model.named_buffers()).items() if x.ndim}
    run = scanned(device, step, trainer.init(params, buffers=device.put(buffers)), batches)
    return run["weights"][-1], series(run["skipped"])[accumulate - 1 :: accumulate].tolist()


@pytest.mark.parametrize(
    ("name", "dtype", "accumulate"),
    [(name, dtype, 1) for name in MODELS for dtype in ("bfloat16", "float16")]
    + [("convnet", "float16", 3)],
)
def test_as_near_to_float32_as_torch_and_the_same_steps_skipped(device, name, dtype, accumulate):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(STEPS * accumulate, BATCH, *MODELS[name][2])).astype(np.float32)
    batches = x, x.reshape(len(x), BATCH, -1)[..., :CLASSES].argmax(-1)

    theirs, their_skips = torch_run(device, name, batches, dtype, accumulate)
    exact, _ = torch_run(device, name, batches, "float32", accumulate, their_skips)
    ours, our_skips = our_run(device, name, batches, dtype, accumulate)

    def distance(weights):
        return np.linalg.norm([np.linalg.norm(weights[leaf] - exact[leaf]) for leaf in ours])

    print(f"{distance(ours) / distance(theirs):.2f} of torch's; {sum(our_skips)} skipped")
    assert our_skips == their_skips
    assert dtype == "bfloat16" or 2 < sum(our_skips) < STEPS / 2
    assert 0.05 * distance(theirs) < distance(ours) <= 2 * distance(theirs)
