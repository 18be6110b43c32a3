"""How fast are checkpoints beside torch.save and orbax, and how much memory do they need?

Run `python -m benchmarks.checkpoints` on Linux. It needs 12 GB of memory and 6 GB of disk.
"""

import argparse
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import harness
from benchmarks.footprint import in_fresh_process, measured
from functrain import checkpoint

LEAVES = 450
State = dict[str, jax.Array]


def make_state(megabytes: float) -> State:
    """Random float32 matrices, each with a bias, as in a model."""
    side = max(1, round((megabytes * 1e6 / 4 / (LEAVES // 2)) ** 0.5))
    keys = jax.random.split(jax.random.key(0), LEAVES)
    shapes = [(side, side), (side,)] * (LEAVES // 2)
    return {
        f"leaf{i}": jax.random.normal(key, shape).block_until_ready()
        for i, (key, shape) in enumerate(zip(keys, shapes, strict=True))
    }


def size_of(state: State) -> int:
    return sum(leaf.nbytes for leaf in state.values())


def remove(path: Path) -> None:
    if path.exists():
        (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    os.sync()  # Otherwise the next contender pays for what this one left unwritten.


def cache(path: Path, *, warm: bool) -> None:
    """Put the files into the page cache or take them out, so that all contenders start alike."""
    os.sync()
    for each in filter(Path.is_file, [path, *path.rglob("*")]):
        with open(each, "rb") as file:
            while warm and file.read(1 << 22):
                pass
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def beside_peers(folder: Path, megabytes: float, rounds: int) -> None:
    import orbax.checkpoint as ocp
    import torch

    state = make_state(megabytes)
    tensors = {name: torch.from_numpy(np.array(leaf)) for name, leaf in state.items()}
    orbax = ocp.StandardCheckpointer()

    def synced(name: str, write: Callable[[Any], object]) -> None:
        with open(folder / name, "wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())

    def orbax_save() -> None:
        orbax.save(folder / "orbax", state)
        orbax.wait_until_finished()

    saves = {
        "functrain": lambda: checkpoint.save(folder / "functrain", state),
        "torch": lambda: synced("torch", lambda file: torch.save(tensors, file)),
        "orbax": orbax_save,
        "bare write": lambda: synced(
            "bare write", lambda file: [file.write(np.asarray(x).data) for x in state.values()]
        ),
    }
    loads = {
        "functrain": lambda: checkpoint.load(folder / "functrain", state),
        "torch": lambda: torch.load(folder / "torch", weights_only=True),
        "orbax": lambda: orbax.restore(folder / "orbax", state),
    }
    for title, contenders, before in [
        ("save", saves, lambda name: remove(folder / name)),
        ("load, cached", loads, lambda name: cache(folder / name, warm=True)),
        ("load, from disk", loads, lambda name: cache(folder / name, warm=False)),
    ]:
        timings = harness.measure(contenders, rounds=rounds, before=before, title=title)
        title = f"{title}, {size_of(state) / 1e6:,.0f} MB"
        print(harness.report(title, timings, baseline="functrain"), flush=True)
    for name in saves:
        remove(folder / name)


def extra_memory(action: str, path: Path, megabytes: float) -> float:
    """The rise of peak resident memory, beyond the state itself, as a share of the state."""
    state = make_state(megabytes)
    with measured() as footprint:
        if action == "save":
            checkpoint.save(path, state)
        else:
            loaded = jax.block_until_ready(checkpoint.load(path, state))
    result_bytes = 0 if action == "save" else size_of(loaded)
    return max(0, footprint.peak_bytes - result_bytes) / size_of(state)


def memory(folder: Path, megabytes: float) -> None:
    rows = []
    for action in ("save", "load"):
        share = in_fresh_process(extra_memory, action, folder / "memory", megabytes)
        rows.append((action, f"{share:.1%}"))
    remove(folder / "memory")
    print(harness.table(("extra memory", "of the state's size"), rows), flush=True)


def timed_load(name: str, path: Path) -> float:
    import torch

    jax.devices()  # starts JAX off the clock
    with measured() as footprint:
        loaded = checkpoint.load(path) if name == "functrain" else torch.load(path)
        jax.block_until_ready(loaded)
    return footprint.seconds


def first_loads(folder: Path, megabytes: float, rounds: int) -> None:
    """Each in a process of its own, as when a run resumes. No memory is there to be used again."""
    import torch

    state = make_state(megabytes)
    checkpoint.save(folder / "functrain", state)
    torch.save({name: torch.from_numpy(np.array(x)) for name, x in state.items()}, folder / "torch")
    cache(folder, warm=True)
    names = ("functrain", "torch")
    times = [[in_fresh_process(timed_load, n, folder / n) for n in names] for _ in range(rounds)]
    timings = dict(zip(names, map(harness.Timing, zip(*times, strict=True)), strict=True))
    print(harness.report("first load of a process, cached", timings, baseline="torch"), flush=True)
    for name in names:
        remove(folder / name)


def growth(folder: Path, megabytes: float, rounds: int) -> None:
    states = {f"{mb:,.0f} MB": make_state(mb) for mb in (megabytes, 10 * megabytes)}
    saves = {n: lambda n=n: checkpoint.save(folder / n, states[n]) for n in states}
    loads = {n: lambda n=n: checkpoint.load(folder / n, states[n]) for n in states}
    for title, contenders, before in [
        ("save", saves, lambda name: remove(folder / name)),
        ("load, cached", loads, lambda name: cache(folder / name, warm=True)),
    ]:
        timings = harness.measure(contenders, rounds=rounds, before=before, title=title)
        print(harness.report(title, timings, baseline=next(iter(states))), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parts = ["peers", "first", "memory", "growth"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--megabytes", type=float, default=500, help="growth also takes 10 times this"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args(arguments)
    print(harness.hardware("torch", "orbax-checkpoint"), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder = Path(name).absolute()
        if "peers" in options.only:
            beside_peers(folder, options.megabytes, options.rounds)
        if "first" in options.only:
            first_loads(folder, options.megabytes, options.rounds)
        if "memory" in options.only:
            memory(folder, options.megabytes)
        if "growth" in options.only:
            growth(folder, options.megabytes, options.rounds)


if __name__ == "__main__":
    main()
