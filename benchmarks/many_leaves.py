"""How much longer does a hand-over take for ten times the leaves?

Run `python -m benchmarks.many_leaves`. The tensors are tiny, so the time is that of the names.
"""

import argparse
import gc
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks import harness, torch_runs
from benchmarks.footprint import spread
from benchmarks.torch_runs import PLAIN, STACKED, flax_like, loss_fn
from functrain import checkpoint, interop, optim

LEAVES_PER_LAYER = 10
FIELDS = (("weight", "kernel"), ("bias", "bias"))


class Model:
    """A run with `count` tensors, saved with its parameters in groups of several kinds."""

    def __init__(self, count: int, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        for layer in range(count // LEAVES_PER_LAYER):
            for part in range(LEAVES_PER_LAYER // 2):
                self.shapes[f"layers.{layer}.fc{part}.weight"] = (3, 2)
                self.shapes[f"layers.{layer}.fc{part}.bias"] = (3,)
        self.names, self.folder = list(self.shapes), folder
        self.run = torch_runs.adamw_run(self.shapes, lambda shape: np.ones(shape, np.float32))
        self.weights, self.like = self.run["model"], flax_like(self.shapes)
        self.params = interop.import_weights(self.weights, self.like)

    def saved(self, group_size: int, rates: int = 1) -> Path:
        """The groups take turns at `rates` different rates."""
        optimizer, groups = self.run["optimizer"], []
        for number, start in enumerate(range(0, len(self.names), group_size)):
            members = list(range(start, start + group_size))
            rate = 1e-4 * 0.99 ** (number % rates)
            groups.append({**optimizer["param_groups"][0], "lr": rate, "params": members})
        path = self.folder / f"{len(self.names)}_{group_size}_{rates}.pt"
        interop.save(path, {**self.run, "optimizer": {**optimizer, "param_groups": groups}})
        return path


def cases(model: Model) -> dict[str, Callable[[], Any]]:
    like, weights, names, params = model.like, model.weights, model.names, model.params
    count, saved, adamw = len(names), model.run["optimizer"], optim.adamw(1e-4)
    ours = list(like)
    renamed = {f"old.{name}": value for name, value in weights.items()}
    by_name = {f"old.{name}": name for name in (n.rpartition(".")[0] for n in names)}
    layers = [f"layers.{layer}" for layer in range(count // LEAVES_PER_LAYER)]
    starred = {f"old.{layer}.*.{f}": f"{layer}.*.{o}" for layer in layers for f, o in FIELDS}
    resolved = interop.resolve_mapping(like, state_dict=weights)
    ties = dict(zip(ours[count // 2 :], ours, strict=False))
    listed = optim.adamw(1e-4, no_decay=ours[1::2])
    by_glob = optim.groups({layer: (f"{layer}.*", adamw) for layer in layers})
    adafactor, unstarted = (
        optim.adafactor(mapping=resolved),
        {"state": {}, "param_groups": [{"params": [*range(count)]}]},
    )
    whole_tensors = optim.groups({layer: (f"{layer}.*", adafactor) for layer in layers})
    one, each = model.saved(count), model.saved(1)
    ten, by_layer = model.saved(count // 10, 10), model.saved(LEAVES_PER_LAYER, count)
    trainer, state = interop.import_run(one, loss_fn, like, **PLAIN)
    own = model.folder / f"{count}.safetensors"
    checkpoint.save(own, state)

    def run(path: Path, **keywords: Any) -> Callable[[], Any]:
        return lambda: interop.import_run(path, loss_fn, like, **keywords, **PLAIN)

    return {
        "import_weights": lambda: interop.import_weights(weights, like),
        "import_weights, a resolved mapping": lambda: interop.import_weights(
            weights, like, resolved
        ),
        "import_weights, an entry a layer": lambda: interop.import_weights(renamed, like, by_name),
        "import_weights, a star a layer": lambda: interop.import_weights(renamed, like, starred),
        "import_weights, half of them tied": lambda: interop.import_weights(
            weights, like, ties=ties
        ),
        "import_weights, stacked": lambda: interop.import_weights(
            weights, flax_like(model.shapes, stacked=True), STACKED
        ),
        "import_optimizer_state, no_decay as names": lambda: interop.import_optimizer_state(
            saved, listed, params, names, mapping=resolved
        ),
        "import_optimizer_state, a glob a layer": lambda: interop.import_optimizer_state(
            saved, by_glob, params, names
        ),
        "import_optimizer_state, Adafactor, a glob a layer": lambda: interop.import_optimizer_state(
            unstarted, whole_tensors, params, names
        ),
        "export_optimizer_state": lambda: interop.export_optimizer_state(
            state.opt_state, adamw, params, names
        ),
        "import_run": run(one),
        "import_run, frozen as names": run(one, order=names, frozen=ours[::2]),
        "import_run, ten rates": run(ten, order=names),
        "import_run, a group a tensor": run(each, order=names),
        "import_run, a rate a layer": run(by_layer, order=names),
        "export_run": lambda: interop.export_run(model.folder / "back.pt", trainer, state, one),
        "checkpoint.load": lambda: checkpoint.load(own, state),
    }


def cpu_seconds(work: Callable[[], Any]) -> float:
    gc.collect()
    start = time.process_time()
    jax.block_until_ready(work())
    return time.process_time() - start


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leaves", type=int, default=300, help="and ten times as many")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    options = parser.parse_args(arguments)
    print(harness.hardware(), end="\n\n", flush=True)
    warnings.simplefilter("ignore")  # some cases differ from the saved run on purpose
    counts, rows = (options.leaves, 10 * options.leaves), []
    with tempfile.TemporaryDirectory() as folder:
        few, many = (cases(Model(count, Path(folder))) for count in counts)
        gc.freeze()  # or each collection would walk both models
        for name in (name for name in few if options.only in name):
            few[name]()
            pairs = [
                (cpu_seconds(few[name]), cpu_seconds(many[name])) for _ in range(options.rounds)
            ]
            medians = [f"{seconds:.3f}" for seconds in np.median(pairs, axis=0)]
            rows.append((name, *medians, spread([large / small for small, large in pairs])))
    header = ("CPU seconds", *(f"{count:,} leaves" for count in counts), "ratio")
    print(harness.table(header, rows))


if __name__ == "__main__":
    main()
