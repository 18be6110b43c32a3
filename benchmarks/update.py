"""How fast is one whole mixed-precision update? Prints a table and draws out/update.png."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from matplotlib.figure import Figure

from benchmarks import contenders, harness

BYTES_PER_PARAMETER = 38  # gradients read twice; master, moments and average read and written; cast
FLOOR = "memory bandwidth"


def measure(dtype: Any) -> dict[str, harness.Timing]:
    shapes = contenders.gpt2_shapes()
    count = sum(map(math.prod, shapes.values()))
    params, grads = (
        contenders.random_arrays(shapes, 0),
        contenders.random_arrays(shapes, 1, dtype, 1.0),
    )
    runners = {}
    for name, build in (
        ("functrain", contenders.functrain_update),
        ("optax", contenders.optax_update),
    ):
        update = build(dtype)
        update.compile(shapes, dtype)
        temporary = update.step.memory_analysis().temp_size_in_bytes / count
        print(f"{name}, {dtype.__name__}: {temporary:.3f} temporary bytes a parameter")
        runners[name] = update.runner(params, jax.device_put(grads))
    runners["tuned PyTorch"] = contenders.TorchUpdate(params, grads).tuned()
    runners["the original"] = contenders.TorchUpdate(params, grads).original()

    # As many bytes as the update must move, read and written in place by one kernel.
    scale, stream = (
        jax.jit(lambda x: x * 1.0001, donate_argnums=0),
        [jnp.ones(count * BYTES_PER_PARAMETER // 8)],
    )

    def copy() -> Any:
        stream[0] = scale(stream[0])
        return stream

    return harness.measure({**runners, FLOOR: copy}, rounds=21, warmup=2, title=dtype.__name__)


def main() -> None:
    print(harness.hardware("optax", "torch"))
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for ax, dtype in zip(
        figure.subplots(1, 2, sharex=True, sharey=True), (jnp.bfloat16, jnp.float16), strict=True
    ):
        timings = measure(dtype)
        print(harness.report(dtype.__name__, timings, baseline="functrain"))
        medians = [1e3 * timing.median for timing in timings.values()]
        colors = ["tab:blue" if name == "functrain" else "lightgrey" for name in timings]
        ax.bar_label(ax.barh(list(timings), medians, color=colors), fmt="%.0f", padding=2)
        ax.set(
            title=dtype.__name__,
            xlabel="median ms for one update",
            xmargin=0.12,
            ylim=(len(medians) - 0.5, -0.5),
        )
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/update.png", dpi=120)


if __name__ == "__main__":
    main()
