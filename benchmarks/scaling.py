"""How does the whole update grow with many leaves, and with ten times the parameters?"""

import math

import jax
import jax.numpy as jnp

from benchmarks import contenders, harness

DTYPE = jnp.bfloat16


def many_leaves(count: int) -> None:
    shapes = {f"leaf{i}": ((32, 32), (32,), (64, 32), (64,))[i % 4] for i in range(count)}
    params, grads = (
        contenders.random_arrays(shapes, 0),
        contenders.random_arrays(shapes, 1, DTYPE, 1.0),
    )
    runners = {}
    for name, build in (
        ("functrain", contenders.functrain_update),
        ("optax", contenders.optax_update),
    ):
        update = build(DTYPE)
        print(
            f"{name}: {update.compile(shapes, DTYPE):.1f} s to trace and compile {count:,} leaves"
        )
        runners[name] = update.runner(params, jax.device_put(grads))
    timings = harness.measure(runners, rounds=21, seconds=0.1, warmup=2)
    print(harness.report(f"{count:,} leaves", timings, baseline="functrain"))


def ten_times() -> None:
    runners = {}
    for width, vocabulary in ((768, 8192), (2432, 28160)):
        shapes, update = (
            contenders.gpt2_shapes(6, width, vocabulary),
            contenders.functrain_update(DTYPE),
        )
        update.compile(shapes, DTYPE)
        memory, name = (
            update.step.memory_analysis(),
            f"{sum(map(math.prod, shapes.values())) / 1e6:.1f}M",
        )
        held = memory.argument_size_in_bytes + memory.temp_size_in_bytes
        print(f"{name}: {held / 2**20:,.0f} MiB")
        params, grads = (
            {n: jnp.full(s, 0.02, d) for n, s in shapes.items()} for d in (jnp.float32, DTYPE)
        )
        runners[name] = update.runner(params, grads)
    print(
        harness.report(
            "parameters",
            harness.measure(runners, rounds=7, seconds=0.1, warmup=2),
            baseline=next(iter(runners)),
        )
    )


if __name__ == "__main__":
    print(harness.hardware("optax"))
    many_leaves(100)
    many_leaves(1000)
    ten_times()
