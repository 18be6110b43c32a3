"""How long does it take to hand a whole AdamW run over, and how much memory does that need?

Run `python -m benchmarks.take_over` on Linux. It needs 5 GB of memory and 4 GB of disk. With
`--only 7b`, it needs 9 GB of memory.
"""

import argparse
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks import harness, torch_runs
from benchmarks.checkpoints import cache
from benchmarks.footprint import Footprint, in_fresh_process, measured, spread
from benchmarks.torch_runs import PLAIN, STACKED, Shapes, flax_like, loss_fn, mesh_of
from functrain import interop, optim
from functrain._core import placement, transfer


def torch_resume(path: Path, shapes: Shapes) -> Footprint:
    """The model and its optimizer are built off the clock. The model's memory counts."""
    import torch

    model = torch.nn.Module()
    for name, shape in shapes.items():
        *way, field = name.split(".")
        module = model
        for child in way:
            if not hasattr(module, child):
                module.add_module(child, torch.nn.Module())
            module = getattr(module, child)
        module.register_parameter(field, torch.nn.Parameter(torch.ones(shape)))
    optimizer = torch.optim.AdamW(model.parameters())
    with measured() as footprint:
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    footprint.peak_bytes += sum(param.nbytes for param in model.parameters())
    return footprint


def import_run(path: Path, shapes: Shapes, devices: int = 1, stacked: bool = False) -> Footprint:
    like = flax_like(shapes, mesh_of(devices), stacked=stacked)
    with measured() as footprint:
        _, state = interop.import_run(path, loss_fn, like, STACKED if stacked else None, **PLAIN)
        jax.block_until_ready(state)
    return footprint


def import_parts(path: Path, shapes: Shapes) -> Footprint:
    like, optimizer = flax_like(shapes, mesh_of(1)), optim.adamw(1e-4)
    with measured() as footprint:
        saved = interop.load(path)
        params = interop.import_weights(saved["model"], like)
        state = interop.import_optimizer_state(saved["optimizer"], optimizer, params, list(shapes))
        jax.block_until_ready((params, state))
    return footprint


def export_run(path: Path, shapes: Shapes, devices: int = 1, stacked: bool = False) -> Footprint:
    """The memory is that beyond the state."""
    like = flax_like(shapes, mesh_of(devices), stacked=stacked)
    trainer, state = interop.import_run(path, loss_fn, like, STACKED if stacked else None, **PLAIN)
    with measured() as footprint:
        interop.export_run(path.with_name("back.pt"), trainer, state, path)
    path.with_name("back.pt").unlink()
    return footprint


def bare_write(path: Path, shapes: Shapes) -> Footprint:
    """The state's bytes as they lie, with fsync."""
    _, state = interop.import_run(path, loss_fn, flax_like(shapes, mesh_of(1)), **PLAIN)
    with measured() as footprint, open(path.with_name("bare"), "wb") as file:
        for leaf in jax.tree.leaves((state.params, state.opt_state)):
            file.write(np.asarray(leaf).data)
        file.flush()
        os.fsync(file.fileno())
    path.with_name("bare").unlink()
    return footprint


def import_and_drop(path: Path, shapes: Shapes, devices: int) -> Footprint:
    """Each large array is deleted once it is on its devices, so that the host's share remains.

    This stands in for accelerators, whose memory is their own. That of CPU devices is the host's.
    """

    def put_and_drop(values: Any, sharding: Any) -> jax.Array:
        placed = transfer.put(values, sharding)
        if placed.ndim > 1:
            placed.delete()
        return placed

    like = flax_like(shapes, mesh_of(devices))
    with mock.patch.object(placement, "put", put_and_drop), measured() as footprint:
        interop.import_run(path, loss_fn, like, **PLAIN)
    return footprint


def compare(
    title: str, contenders: dict[str, Any], path: Path, shapes: Shapes, rounds: int
) -> None:
    """The contenders take turns. Each time is also given as a multiple of the first's."""
    results: dict[str, list[Footprint]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            results[name].append(in_fresh_process(contender, path, shapes))
    size, rows = torch_runs.state_bytes(shapes), []
    baseline = statistics.median(one.seconds for one in next(iter(results.values())))
    for name, footprints in results.items():
        seconds = [one.seconds for one in footprints]
        peak = max(one.peak_bytes for one in footprints)
        cpu = statistics.median(one.cpu_seconds for one in footprints)
        ratio = f"{statistics.median(seconds) / baseline:.2f}"
        rows.append(
            (name, spread(seconds), ratio, f"{cpu:.2f}", f"{peak / 1e9:.2f}", f"{peak / size:.2f}")
        )
    header = ("seconds", "time / first", "CPU seconds", "peak GB", "peak / state")
    print(harness.table((f"{title}, {size / 1e9:.1f} GB", *header), rows), flush=True)


def gpt2_sized(path: Path, parts: list[str], rounds: int) -> None:
    shapes = torch_runs.gpt2()
    in_fresh_process(torch_runs.save_random, path, shapes)
    cache(path, warm=True)
    imports = {
        "torch's own resume": torch_resume,
        "import_run": import_run,
        "load, import_weights, import_optimizer_state": import_parts,
        "import_run, stacked layers": partial(import_run, stacked=True),
        "import_run, mesh of 8": partial(import_run, devices=8),
    }
    exports = {
        "bare write": bare_write,
        "export_run": export_run,
        "export_run, mesh of 8": partial(export_run, devices=8),
        "export_run, mesh of 8, stacked layers": partial(export_run, devices=8, stacked=True),
    }
    if "import" in parts:
        compare("import", imports, path, shapes, rounds)
    if "export" in parts:
        compare("export", exports, path, shapes, min(rounds, 3))


def llama_sized(path: Path, layers: int) -> None:
    for shapes, name, contender in (
        (torch_runs.llama(2), "2 layers, kept", import_run),
        (torch_runs.llama(layers), f"{layers} layers, dropped on arrival", import_and_drop),
    ):
        in_fresh_process(torch_runs.save_sparse, path, shapes)
        compare("7B's shapes, mesh of 8", {name: partial(contender, devices=8)}, path, shapes, 1)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["import", "export", "7b"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts[:2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--layers", type=int, default=32, help="of the 7B model")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args(arguments)
    print(harness.hardware("torch"), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        path = Path(folder, "run.pt").absolute()
        if options.only != ["7b"]:
            gpt2_sized(path, options.only, options.rounds)
        if "7b" in options.only:
            llama_sized(path, options.layers)


if __name__ == "__main__":
    main()
