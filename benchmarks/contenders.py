"""One whole update in functrain and in optax: unscale, clip, check, AdamW, average and cast."""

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
