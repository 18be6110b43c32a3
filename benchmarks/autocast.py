"""What does autocast cost a small GPT in memory and time, beside casts placed by hand?"""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import harness
from benchmarks.small_gpt import BATCH, POSITIONS, gpt_loss, gpt_shapes, gpt_step
from functrain import precision

DTYPE, ROUNDS = jnp.bfloat16, 5
LOSSES: dict[str, Callable[..., Any]] = {
    "by hand": functools.partial(gpt_loss, dtype=DTYPE),
    "autocast": precision.autocast(gpt_loss, DTYPE),
}


def mebibytes_kept(loss: Callable[..., Any], scanned: bool) -> float:
    """What the forward pass hands to the backward pass, before a compiler has fused anything."""

    def pullback(params: Any, tokens: jax.Array) -> Any:
        return jax.vjp(lambda params: loss(params, tokens), params)[1]

    tokens = jax.ShapeDtypeStruct((BATCH, POSITIONS + 1), jnp.int32)
    kept = jax.tree.leaves(jax.eval_shape(pullback, gpt_shapes(scanned), tokens))
    return float(sum(leaf.size * leaf.dtype.itemsize for leaf in kept) / 2**20)


def milliseconds_to_trace(function: Callable[..., Any], *arguments: Any) -> float:
    """The least processor time of a few rounds from empty caches. Tracing uses one thread."""
    rounds = []
    for _ in range(ROUNDS):
        jax.clear_caches()
        gc.collect()
        start = time.process_time()
        jax.jit(function).trace(*arguments)
        rounds.append(time.process_time() - start)
    return 1e3 * min(rounds)


def time_gradients() -> str:
    """On one sequence, so that a CPU gets through it."""
    key = jax.random.key(0)
    params = jax.tree.map(lambda x: 0.02 * jax.random.normal(key, x.shape), gpt_shapes(True))
    tokens = jnp.arange(POSITIONS + 1)[None]
    contenders = {}
    for name, loss in LOSSES.items():
        contenders[name] = functools.partial(jax.jit(jax.grad(loss)), params, tokens)
    timings = harness.measure(contenders, rounds=ROUNDS)
    return harness.report("Gradient, layers scanned", timings, baseline="by hand")


def row(title: str, by_hand: float, automatic: float) -> list[str]:
    return [title, f"{by_hand:,.0f}", f"{automatic:,.0f}", f"{automatic / by_hand:.2f}"]


def main() -> None:
    rows = []
    for layers, scanned in (("unrolled", False), ("scanned", True)):
        kept = [mebibytes_kept(loss, scanned) for loss in LOSSES.values()]
        rows.append(row(f"MiB kept for the backward pass, layers {layers}", *kept))
        steps = [gpt_step(DTYPE, autocast=autocast, scanned=scanned) for autocast in (False, True)]
        times = [milliseconds_to_trace(*step) for step in steps]
        rows.append(row(f"ms to trace a step, layers {layers}", *times))
    print(harness.hardware())
    print(harness.table(["", "by hand", "autocast", "ratio"], rows))
    print(time_gradients())


if __name__ == "__main__":
    main()
