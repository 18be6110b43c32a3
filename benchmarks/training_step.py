"""What does the faster update do for a whole training step of a small GPT?"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import contenders, harness
from examples.gpt2 import GPT2
from functrain import tree

DTYPE = jnp.bfloat16


def main() -> None:
    graph, params = nnx.split(GPT2(4096, 128, 384, 6, 4, nnx.Rngs(0)))
    tokens = jax.random.randint(jax.random.key(0), (4, 129), 0, 4096)

    def runner(update: contenders.JaxUpdate) -> Callable[[], Any]:
        def step(state: Any, weights: Any) -> Any:
            grads = jax.grad(lambda w: nnx.merge(graph, w).loss(tokens) * contenders.SCALE)(weights)
            return update.step(state, weights, grads)

        jitted = jax.jit(step, donate_argnums=(0, 1))
        carried = [update.init(jax.tree.map(jnp.copy, params)), tree.cast(params, DTYPE)]

        def run() -> Any:
            carried[:] = jitted(*carried)
            return carried

        return run

    runners = {
        "functrain": runner(contenders.functrain_update(DTYPE)),
        "optax": runner(contenders.optax_update(DTYPE)),
    }
    print(harness.hardware("optax", "flax"))
    title = f"{tree.count(params) / 1e6:.1f}M parameters, {tokens[:, 1:].size} tokens"
    timings = harness.measure(runners, rounds=15, seconds=0.1, warmup=2)
    print(harness.report(title, timings, baseline="functrain"))


if __name__ == "__main__":
    main()
