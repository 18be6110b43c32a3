"""How long does a small GPT take to trace under autocast, beside casts placed by hand?"""

import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import harness
from benchmarks.small_gpt import gpt_loss, gpt_step
from functrain import precision

DTYPE, ROUNDS = jnp.bfloat16, 5


def seconds_to_trace(function: Callable[..., Any], *arguments: Any) -> float:
    """The least processor time of a few rounds from empty caches. Tracing uses one thread."""
    rounds = []
    for _ in range(ROUNDS):
        jax.clear_caches()
        gc.collect()
        start = time.process_time()
        jax.jit(function).trace(*arguments)
        rounds.append(time.process_time() - start)
    return min(rounds)


def row(title: str, by_hand: float, automatic: float) -> list[str]:
    return [title, f"{by_hand * 1e3:,.0f}", f"{automatic * 1e3:,.0f}", f"{automatic / by_hand:.2f}"]


def main() -> None:
    hand_gradient = jax.grad(functools.partial(gpt_loss, dtype=DTYPE))
    gradient = jax.grad(precision.autocast(gpt_loss, DTYPE))
    rows = []
    for layers, scanned in (("unrolled", False), ("scanned", True)):
        hand_step, state, tokens = gpt_step(DTYPE, autocast=False, scanned=scanned)
        step, _, _ = gpt_step(DTYPE, autocast=True, scanned=scanned)
        times = [seconds_to_trace(f, state, tokens) for f in (hand_step, step)]
        rows.append(row(f"step, layers {layers}", *times))
        times = [seconds_to_trace(f, state.params, tokens) for f in (hand_gradient, gradient)]
        rows.append(row(f"gradient, layers {layers}", *times))
    print(harness.hardware())
    print(harness.table(["Tracing", "by hand ms", "autocast ms", "ratio"], rows))


if __name__ == "__main__":
    main()
