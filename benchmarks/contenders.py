"""One whole update, written four ways: unscale, norm, clip, finite check, AdamW, average, cast."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functrain import make_trainer, optim, precision, tree

Shapes = Mapping[str, tuple[int, ...]]
LR, DECAY, EMA, MAX_NORM, SCALE = 1e-4, 0.01, 0.999, 1.0, 1024.0


def gpt2_shapes(layers: int = 6, width: int = 768, vocabulary: int = 8192) -> Shapes:
    """By default, 50M parameters in 74 leaves."""
    shapes: dict[str, tuple[int, ...]] = {"wte": (vocabulary, width), "wpe": (1024, width)}
    dense = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(layers):
        for name, (inputs, outputs) in dense.items():
            shapes[f"h{layer}.{name}.kernel"] = inputs * width, outputs * width
            shapes[f"h{layer}.{name}.bias"] = (outputs * width,)
        for name in ("ln1.scale", "ln1.bias", "ln2.scale", "ln2.bias"):
            shapes[f"h{layer}.{name}"] = (width,)
    return shapes


def random_arrays(shapes: Shapes, seed: int, dtype: Any = np.float32, std: float = 0.02) -> Any:
    rng = np.random.default_rng(seed)
    return {n: (std * rng.standard_normal(s, np.float32)).astype(dtype) for n, s in shapes.items()}


class JaxUpdate:
    """`step(state, grads) -> (state, weights)`, jitted with the state and old weights donated."""

    def __init__(self, init: Callable[[Any], Any], step: Callable[..., Any]) -> None:
        self.init = init
        # The last step's half-precision weights are dead, and lend the new ones their memory.
        self.step: Any = jax.jit(
            lambda state, _, grads: step(state, grads), donate_argnums=(0, 1), keep_unused=True
        )

    def compile(self, shapes: Shapes, dtype: Any) -> float:
        """Make `step` the compiled program, and return the seconds that this took."""
        params, half = (
            {n: jax.ShapeDtypeStruct(s, d) for n, s in shapes.items()} for d in (jnp.float32, dtype)
        )
        state, start = jax.eval_shape(self.init, params), time.perf_counter()
        self.step = self.step.lower(state, half, half).compile()
        return time.perf_counter() - start

    def runner(self, params: Any, grads: Any) -> Callable[[], Any]:
        carried = [self.init(jax.tree.map(jnp.array, params)), jax.tree.map(jnp.array, grads)]

        def run() -> Any:
            carried[:] = self.step(*carried, grads)
            return carried

        return run


def functrain_update(dtype: Any) -> JaxUpdate:
    opt = optim.adamw(LR, weight_decay=DECAY)
    trainer = make_trainer(
        jnp.sum, opt, dtype, precision.DynamicScale(SCALE), MAX_NORM, ema_decay=EMA
    )

    def step(state: Any, grads: Any) -> Any:
        state, _ = trainer.apply_gradients(state, grads)
        return state, tree.cast(state.params, dtype)

    return JaxUpdate(trainer.init, step)


def optax_update(dtype: Any) -> JaxUpdate:
    adamw = optax.adamw(LR, weight_decay=DECAY)
    tx = optax.apply_if_finite(optax.chain(optax.clip_by_global_norm(MAX_NORM), adamw), 2**30)

    def step(state: Any, grads: Any) -> Any:
        params, opt_state, average, scale = state
        grads = jax.tree.map(lambda g: g.astype(jnp.float32) * (1 / scale), grads)
        updates, opt_state = tx.update(grads, opt_state, params)
        params = optax.apply_updates(params, updates)
        average = optax.incremental_update(params, average, 1 - EMA)
        return (params, opt_state, average, scale), tree.cast(params, dtype)

    return JaxUpdate(lambda p: (p, tx.init(p), jax.tree.map(jnp.copy, p), jnp.float32(SCALE)), step)


class TorchUpdate:
    """Half-precision weights with their gradients, on the device that JAX uses if torch has it."""

    def __init__(self, params: Any, grads: Any) -> None:
        import torch

        self.torch = torch
        self.device = "cuda" if jax.default_backend() == "gpu" else "cpu"
        dtype = getattr(torch, next(iter(grads.values())).dtype.name)
        self.masters = [torch.tensor(p, device=self.device) for p in params.values()]
        self.weights = [master.to(dtype) for master in self.masters]
        self.grads = [
            torch.tensor(np.float32(grads[n]), device=self.device).to(dtype) for n in params
        ]

    def _wait(self) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def original(self) -> Callable[[], None]:
        """AniGen's way: one flat master, and the default `torch.optim.AdamW`."""
        torch, sizes = self.torch, [weight.numel() for weight in self.weights]
        master = torch.cat([piece.ravel() for piece in self.masters])
        average, optimizer = master.clone(), torch.optim.AdamW([master], LR, weight_decay=DECAY)

        def run() -> None:
            master.grad = torch.cat([grad.float().ravel() for grad in self.grads]).mul_(1 / SCALE)
            torch.nn.utils.clip_grad_norm_(master, MAX_NORM)
            if master.grad.isfinite().all():
                optimizer.step()
                for weight, piece in zip(self.weights, master.split(sizes), strict=True):
                    weight.copy_(piece.view_as(weight))
            average.mul_(EMA).add_(master, alpha=1 - EMA)
            self._wait()

        return run

    def tuned(self) -> Callable[[], None]:
        """A fused AdamW that unscales, clips and skips by itself, with foreach copies and lerp."""
        torch, masters = self.torch, self.masters
        averages, wide = ([master.clone() for master in masters] for _ in range(2))
        for master, grad in zip(masters, wide, strict=True):
            master.grad = grad
        optimizer = torch.optim.AdamW(masters, LR, weight_decay=DECAY, fused=True)

        def run() -> None:
            torch._foreach_copy_(wide, self.grads)
            norm = torch.stack(torch._foreach_norm(wide)).norm() / SCALE
            optimizer.grad_scale = SCALE * ((norm + 1e-6) / MAX_NORM).clamp(min=1)
            optimizer.found_inf = (~norm.isfinite()).float()
            optimizer.step()
            torch._foreach_copy_(self.weights, masters)
            torch._foreach_lerp_(averages, masters, 1 - EMA)
            self._wait()

        return run
