"""How far from torch's path are functrain's optimizers, and optax's?

    python -m benchmarks.optax_gap

Every side takes the same float32 gradients for 200 steps. A figure is the largest error of any
step, as a share of the farthest that torch's leaf travelled, for the worst leaf.
"""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import torch

from benchmarks.harness import hardware, table
from functrain import optim, schedules

STEPS = 200
SHAPES = {"tall": (16, 8), "wide": (6, 12)}  # Matrices, which every rule takes.

Arrays = Mapping[str, Any]


class Case(NamedTuple):
    """`plain` is optax given torch's numbers; `closest` also sets options that only optax has."""

    name: str
    theirs: Callable[..., Any]
    ours: optax.GradientTransformation
    plain: optax.GradientTransformation | None
    closest: optax.GradientTransformation | None = None
    scheduler: Callable[[Any], Any] | None = None
    norm: Callable[[Any], Any] = lambda difference: np.abs(difference).max()


def cases() -> Iterator[Case]:
    """torch's defaults, except for the options that a case names."""
    t = torch.optim
    yield Case("Adadelta", t.Adadelta, optim.adadelta(), optax.adadelta(1.0))
    yield Case(
        "Adafactor",
        t.Adafactor,
        optim.adafactor(),
        optax.adafactor(0.01),
        optax.adafactor(0.01, min_dim_size_to_factor=1),
    )
    yield Case(
        "Adagrad",
        t.Adagrad,
        optim.adagrad(),
        optax.adagrad(0.01, initial_accumulator_value=0.0, eps=1e-10),
        optax.adagrad(0.01, initial_accumulator_value=0.0, eps=1e-20),
    )
    yield Case("Adam", t.Adam, optim.adam(), optax.adam(1e-3))
    yield Case(
        "Adam, amsgrad",
        partial(t.Adam, amsgrad=True),
        optim.adam(amsgrad=True),
        optax.amsgrad(1e-3),
    )
    yield Case("Adamax", t.Adamax, optim.adamax(), optax.adamax(2e-3))
    yield Case("AdamW", t.AdamW, optim.adamw(), optax.adamw(1e-3, weight_decay=0.01))
    yield Case("ASGD", t.ASGD, optim.asgd(), None)
    muon = partial(optax.contrib.muon, 1e-3, weight_decay=0.1, eps=1e-7)
    torch_layout = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=0)
    yield Case(
        "Muon",
        t.Muon,
        optim.muon(),
        muon(),
        muon(muon_weight_dimension_numbers=dict.fromkeys(SHAPES, torch_layout)),
        norm=np.linalg.norm,
    )
    yield Case("NAdam", t.NAdam, optim.nadam(), optax.nadam(2e-3))
    yield Case("RAdam", t.RAdam, optim.radam(), optax.radam(1e-3))
    yield Case(
        "RMSprop",
        t.RMSprop,
        optim.rmsprop(),
        optax.rmsprop(0.01, decay=0.99),
        optax.rmsprop(0.01, decay=0.99, eps_in_sqrt=False),
    )
    yield Case("Rprop", t.Rprop, optim.rprop(), optax.rprop(0.01))
    yield Case(
        "SGD, momentum 0.9",
        partial(t.SGD, momentum=0.9),
        optim.sgd(momentum=0.9),
        optax.sgd(1e-3, momentum=0.9),
    )
    yield Case("SparseAdam", t.SparseAdam, optim.sparse_adam(), None)
    yield Case(
        "SGD, OneCycleLR",
        partial(t.SGD, momentum=0.9),
        optim.sgd(schedules.one_cycle_lr(0.1, STEPS), momentum=0.9),
        optax.sgd(optax.cosine_onecycle_schedule(STEPS, 0.1), momentum=0.9),
        scheduler=partial(t.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=STEPS),
    )
    if importlib.util.find_spec("timm") and importlib.util.find_spec("transformers"):
        yield from other_libraries()


def other_libraries() -> Iterator[Case]:
    timm = importlib.import_module("timm.optim")
    yield Case("timm's Lion", timm.Lion, optim.lion(), optax.lion(1e-4, weight_decay=0.0))
    lamb = optax.lamb(1e-3, weight_decay=0.01)
    clipped_lamb = optax.chain(optax.clip_by_global_norm(1.0), lamb)
    yield Case("timm's Lamb", timm.Lamb, optim.lamb(), lamb, clipped_lamb)
    yield Case(
        "timm's Lars, momentum 0.9, decay 0.1",
        partial(timm.Lars, momentum=0.9, weight_decay=0.1),
        optim.lars(momentum=0.9, weight_decay=0.1),
        optax.lars(1.0, weight_decay=0.1, eps=1e-8),
    )
    yield Case(
        "timm's RMSpropTF",
        timm.RMSpropTF,
        optim.rmsprop_tf(),
        optax.rmsprop(0.01, eps=1e-10),
        optax.rmsprop(0.01, eps=1e-10, initial_scale=1.0),
    )
    yield Case(
        "transformers' Adafactor",
        importlib.import_module("transformers.optimization").Adafactor,
        optim.hf_adafactor(),
        optax.adafactor(0.01),
        optax.adafactor(0.01, min_dim_size_to_factor=1),
    )


def inputs(sparse: bool) -> tuple[Arrays, Arrays]:
    """Weights, and stacked gradients: noise around a drift, with sizes from 1e-4 to 1."""
    rng = np.random.default_rng(0)
    start, grads = {}, {}
    for name, shape in SHAPES.items():
        start[name] = rng.normal(0, 0.1, shape).astype(np.float32)
        size, drift = 10 ** rng.uniform(-4, 0, shape), rng.choice([-0.5, 0.5], shape)
        grads[name] = (size * (drift + rng.normal(size=(STEPS, *shape)))).astype(np.float32)
        if sparse:
            grads[name] *= rng.random((STEPS, shape[0], 1)) < 0.5
    return start, grads


def torch_path(case: Case, start: Arrays, grads: Arrays, sparse: bool) -> Arrays:
    params = {name: torch.nn.Parameter(torch.tensor(value)) for name, value in start.items()}
    opt = case.theirs(params.values())
    scheduler = case.scheduler(opt) if case.scheduler else None
    path = {name: np.empty_like(value) for name, value in grads.items()}
    for step in range(STEPS):
        for name, param in params.items():
            grad = torch.tensor(grads[name][step])
            param.grad = grad.to_sparse(sparse_dim=1) if sparse else grad
        opt.step()
        if scheduler is not None:
            scheduler.step()
        for name, param in params.items():
            path[name][step] = param.detach().numpy()
    return path


def jax_path(opt: optax.GradientTransformation, start: Arrays, grads: Arrays) -> Any:
    def step(carry: tuple[Arrays, Any], grad: Arrays) -> tuple[tuple[Arrays, Any], Arrays]:
        params, state = carry
        if isinstance(opt, optim.Optimizer):
            params, state = opt.step(grad, state, params)
        else:
            updates, state = opt.update(grad, state, params)
            params = optax.apply_updates(params, updates)
        return (params, state), params

    return jax.device_get(jax.lax.scan(step, (start, opt.init(start)), grads)[1])


def row(case: Case) -> tuple[str, ...]:
    sparse = case.theirs is torch.optim.SparseAdam
    start, grads = inputs(sparse)
    expected = torch_path(case, start, grads, sparse)

    def gap(opt: optax.GradientTransformation | None, absent: str = "") -> str:
        if opt is None:
            return absent
        path = jax_path(opt, start, grads)
        shares = [
            np.max([*map(case.norm, path[name] - theirs)])
            / np.max([*map(case.norm, theirs - start[name])])
            for name, theirs in expected.items()
        ]
        worst = np.max(shares)
        return f"{worst:.1e}" if worst < 0.01 else f"{worst:.2f}"

    return case.name, gap(case.ours), gap(case.plain, "none"), gap(case.closest)


def main() -> None:
    print(hardware("optax", "torch"), end="\n\n")
    print(table(("torch", "functrain", "optax", "optax, closest options"), map(row, cases())))


if __name__ == "__main__":
    main()
