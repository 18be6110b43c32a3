"""PyTorch runs of real shapes as files, and the trees that take them over."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shapes = Mapping[str, tuple[int, ...]]
STACKED = {"layers.#": "layers"}
# What these files cannot tell.
PLAIN: dict[str, Any] = {"max_grad_norm": None, "accumulate": None, "dtype": None, "schedule": None}


def gpt2(layers: int = 12, width: int = 768) -> Shapes:
    """By default, GPT-2's 124M parameters, with the layouts of `nn.Linear`."""
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (50257, width)}
    shapes["embed_positions.weight"] = (1024, width)
    linear = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for layer in range(layers):
        for name, (outputs, inputs) in linear.items():
            shapes[f"layers.{layer}.{name}.weight"] = (outputs * width, inputs * width)
            shapes[f"layers.{layer}.{name}.bias"] = (outputs * width,)
        for name in ("norm1.weight", "norm1.bias", "norm2.weight", "norm2.bias"):
            shapes[f"layers.{layer}.{name}"] = (width,)
    return shapes | {"norm.weight": (width,), "norm.bias": (width,)}


def llama(layers: int = 32) -> Shapes:
    """By default, the 6.7 billion parameters of Llama 2 7B."""
    width, hidden, vocabulary = 4096, 11008, 32000
    shapes: dict[str, tuple[int, ...]] = {"embed.weight": (vocabulary, width)}
    linear = dict.fromkeys("qkvo", (width, width))
    linear |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    for layer in range(layers):
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in linear.items()}
        shapes |= {f"layers.{layer}.{name}.weight": (width,) for name in ("norm1", "norm2")}
    return shapes | {"norm.weight": (width,), "head.weight": (vocabulary, width)}


def state_bytes(shapes: Shapes) -> int:
    """The weights and AdamW's two moments, in float32."""
    return 12 * sum(map(math.prod, shapes.values()))


def adamw_run(shapes: Shapes, tensor: Callable[[tuple[int, ...]], Any]) -> dict[str, Any]:
    """What a script saves after ten steps, with `tensor(shape)` for each array."""
    group = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
    group |= {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}
    saved: dict[str, Any] = {
        "state": {},
        "param_groups": [{**group, "params": [*range(len(shapes))]}],
    }
    for number, shape in enumerate(shapes.values()):
        moments = {"exp_avg": tensor(shape), "exp_avg_sq": tensor(shape)}
        saved["state"][number] = {"step": 10, **moments}
    weights = {name: tensor(shape) for name, shape in shapes.items()}
    return {"model": weights, "optimizer": saved, "step": 10}


def save_random(path: Path, shapes: Shapes) -> None:
    import torch

    run = adamw_run(shapes, torch.rand)
    for state in run["optimizer"]["state"].values():
        state["step"] = torch.tensor(10.0)
    torch.save(run, path)


def save_sparse(path: Path, shapes: Shapes) -> None:
    """The tensors are holes in the file, which read as zeros and take no room on the disk."""
    import torch

    with torch.serialization.skip_data():
        torch.save(adamw_run(shapes, torch.empty), path)  # their memory is never touched


def flax_like(
    shapes: Shapes, mesh: jax.sharding.Mesh | None = None, *, stacked: bool = False
) -> dict[str, jax.ShapeDtypeStruct]:
    """Shapes in flax's names and layouts. On a mesh, each leaf is split along its last axis."""
    ours: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.items():
        layer, _, field = name.rpartition(".")
        if field == "weight" and layer.startswith("embed"):
            field = "embedding"
        elif field == "weight":
            field, shape = "kernel" if len(shape) == 2 else "scale", shape[::-1]
        number = re.match(r"layers\.(\d+)", layer)
        if stacked and number:
            layer, shape = layer.replace(number[0], "layers"), (int(number[1]) + 1, *shape)
        ours[f"{layer}.{field}"] = shape
    like = {}
    for name, shape in ours.items():
        spec = jax.P(*[None] * (len(shape) - 1), "devices")
        sharding = None if mesh is None else jax.NamedSharding(mesh, spec)
        like[name] = jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)
    return like


def mesh_of(count: int) -> jax.sharding.Mesh | None:
    """Start JAX with `count` CPU devices. One needs no mesh."""
    jax.config.update("jax_num_cpu_devices", count)
    devices = np.array(jax.devices("cpu"))
    return jax.sharding.Mesh(devices, ("devices",)) if count > 1 else None


def loss_fn(params: Any, batch: Any) -> Any:
    raise NotImplementedError("these benchmarks take no step")
