"""How fast is one whole mixed-precision update? Prints tables and draws out/update.png.

The contenders take turns in one process, and then each has processes to itself, where no other
library's threads or memory can slow it. Only those processes touch the device.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from benchmarks import contenders, harness

BYTES_PER_PARAMETER = 38  # gradients read twice; master, moments and average read and written; cast
OURS, FLOOR = "functrain", "memory traffic alone"
JAX_UPDATES = {OURS: contenders.functrain_update, "optax": contenders.optax_update}
# The classes of torch_contenders.py, which only a process that times one imports.
TORCH_UPDATES = {
    "PyTorch, plain": "Plain",
    "PyTorch, fused": "Fused",
    "PyTorch, fused in blocks": "InBlocks",
    "PyTorch, compiled": "Compiled",
}
ONLY_TOGETHER = ("PyTorch, plain", FLOOR)  # far from the others, so not worth more processes

Timings = dict[str, dict[str, harness.Timing]]  # by dtype and contender
_Result = TypeVar("_Result")


def choose_contenders() -> tuple[list[str], str]:
    """The contenders that can run on JAX's device, and torch's name for that device."""
    platform, names = jax.default_backend(), [*JAX_UPDATES, FLOOR]
    if importlib.util.find_spec("torch") is None:
        print(harness.hardware("optax"), "PyTorch is left out: it is not installed.\n", sep="\n")
        return names, ""
    import torch

    print(harness.hardware("optax", "torch"))
    if platform == "cpu":
        print(f"PyTorch runs on the CPU, with {torch.get_num_threads()} threads.\n")
        return [*names, *TORCH_UPDATES], "cpu"
    if platform == "gpu" and torch.cuda.is_available():
        print(f"PyTorch runs on CUDA, on {torch.cuda.get_device_name()}.\n")
        return [*names, *(name for name in TORCH_UPDATES if "blocks" not in name)], "cuda"
    print(f"PyTorch is left out: it would run on the host's CPU, not on the {platform.upper()}.\n")
    return names, ""


def floor_runner(parameters: int) -> Callable[[], Any]:
    """As many bytes as the update must move, read and written in place by one kernel."""
    scale = jax.jit(lambda x: x * 1.0001, donate_argnums=0)
    stream = [jnp.ones(parameters * BYTES_PER_PARAMETER // 8)]

    def run() -> Any:
        stream[0] = scale(stream[0])
        return stream

    return run


def make_runners(
    names: Sequence[str], params: Any, grads: Any, torch_device: str
) -> dict[str, Callable[[], Any]]:
    parameters = sum(param.size for param in params.values())
    dtype = next(iter(grads.values())).dtype
    runners = {}
    for name in names:
        if name == FLOOR:
            runners[name] = floor_runner(parameters)
        elif name in JAX_UPDATES:
            update = JAX_UPDATES[name](dtype)
            update.compile({leaf: param.shape for leaf, param in params.items()}, dtype)
            runners[name] = update.runner(params, jax.device_put(grads))
            if len(names) > 1:
                temporary = update.step.memory_analysis().temp_size_in_bytes / parameters
                print(f"{name}, {dtype}: {temporary:.2g} temporary bytes a parameter")
        else:
            from benchmarks import torch_contenders

            run = getattr(torch_contenders, TORCH_UPDATES[name])(params, grads, torch_device)
            try:
                run()
            except RuntimeError as error:  # torch.compile needs a C++ compiler, or Triton
                print(f"{name} is left out: {str(error).strip().splitlines()[0]}")
            else:
                runners[name] = run
    return runners


def measure(names: Sequence[str], torch_device: str, options: argparse.Namespace) -> Timings:
    shapes = contenders.gpt2_shapes(width=options.width)
    params, wide = contenders.random_arrays(shapes, 0), contenders.random_arrays(shapes, 1, std=1.0)
    timings = {}
    for dtype in options.dtypes:
        grads = {name: grad.astype(jnp.dtype(dtype)) for name, grad in wide.items()}
        runners = make_runners(names, params, grads, torch_device)
        timings[dtype] = harness.measure(runners, rounds=11, seconds=0.05, warmup=2, title=dtype)
        del runners
        if len(names) > 1:
            title = f"{dtype}, taking turns"
            print("", harness.report(title, timings[dtype], baseline=OURS), sep="\n", flush=True)
    return timings


def measure_together(options: argparse.Namespace) -> tuple[Timings, str]:
    names, torch_device = choose_contenders()
    return measure(names, torch_device, options), torch_device


def in_new_process(function: Callable[..., _Result], *arguments: Any) -> _Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_apart(names: list[str], torch_device: str, options: argparse.Namespace) -> Timings:
    timings: Timings = defaultdict(dict)
    for name in names:
        for dtype, alone in in_new_process(measure, [name], torch_device, options).items():
            timings[dtype] |= alone
            print(f"- {name}, alone, {dtype}: {harness.digits(1e3 * alone[name].median)} ms")
    return timings


def summary(runs: list[Timings]) -> str:
    """The range of each contender's medians over the runs, and of their ratios to ours."""
    header, rows = ["all runs"], {name: [name] for name in next(iter(runs[0].values()))}
    for dtype in runs[0]:
        header += [f"{dtype} ms", f"time / {OURS}"]
        for name, row in rows.items():
            timed = [run[dtype] for run in runs if name in run[dtype]]
            row.append(harness.span([1e3 * run[name].median for run in timed]))
            row.append(harness.span([run[name].median / run[OURS].median for run in timed]))
    return harness.table(header, rows.values())


def draw(runs: list[Timings], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes = figure.subplots(1, len(runs[0]), sharex=True, sharey=True, squeeze=False)[0]
    for ax, (dtype, together) in zip(axes, runs[0].items(), strict=True):
        for name in together:
            times = [1e3 * run[dtype][name].median for run in runs if name in run[dtype]]
            middle = statistics.median(times)
            bar = ax.barh(
                name,
                middle,
                xerr=[[middle - min(times)], [max(times) - middle]],
                color="tab:blue" if name == OURS else "lightgrey",
            )
            ax.bar_label(bar, [harness.digits(middle)], padding=3)
        ax.set(title=dtype, xlabel="ms for one update", xmargin=0.15)
    axes[0].invert_yaxis()
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=120)


def main() -> None:
    dtypes = ["bfloat16", "float16"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes)
    parser.add_argument("--width", type=int, default=768, help="the model's (default: 768)")
    parser.add_argument("--processes", type=int, default=2, help="for each contender (default: 2)")
    options = parser.parse_args()
    shapes = contenders.gpt2_shapes(width=options.width).values()
    print(f"{sum(map(math.prod, shapes)) / 1e6:.1f}M parameters in {len(shapes)} leaves")

    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache  # the processes compile the same programs
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # torch shares the GPU
        together, torch_device = in_new_process(measure_together, options)
        runs = [together]
        names = [name for name in together[options.dtypes[0]] if name not in ONLY_TOGETHER]
        for _ in range(options.processes):
            runs.append(measure_apart(names, torch_device, options))
    if options.processes:
        print("", summary(runs), sep="\n")
    if importlib.util.find_spec("matplotlib"):
        draw(runs, Path("out/update.png"))


if __name__ == "__main__":
    main()
