"""Is a plain float32 step as fast as optax's, for each optimizer that both have?

Name some optimizers to time only those.
"""

import argparse
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import optax

from benchmarks import contenders, harness
from functrain import optim

LR, HISTORY = 1e-3, 10
# At full size, Muon's matrix products would take minutes, and L-BFGS's history gigabytes.
SMALL_SHAPES: dict[str, dict[str, tuple[int, ...]]] = {
    "muon": {"a": (256, 256), "b": (256, 1024)},
    "lbfgs": {"a": (768, 768), "b": (768, 3072), "c": (3072,)},
}
CLIP = optax.clip_by_global_norm(1.0)  # timm's Lamb does this itself
PAIRS = {
    "sgd": (optim.sgd(LR), optax.sgd(LR)),
    "sgd, momentum": (optim.sgd(LR, momentum=0.9), optax.sgd(LR, 0.9)),
    "adam, amsgrad": (optim.adam(LR, amsgrad=True), optax.amsgrad(LR)),
    **{
        name: (getattr(optim, name)(LR), getattr(optax, name)(LR))
        for name in (
            "adadelta",
            "adafactor",
            "adagrad",
            "adam",
            "adamax",
            "adamw",
            "nadam",
            "radam",
            "rmsprop",
            "rprop",
        )
    },
    "lamb": (optim.lamb(LR), optax.chain(CLIP, optax.lamb(LR, weight_decay=0.01))),
    "lars": (optim.lars(LR, momentum=0.9, weight_decay=0.01), optax.lars(LR, 0.01)),
    "lion": (optim.lion(LR, weight_decay=0.01), optax.lion(LR, weight_decay=0.01)),
    "rmsprop_tf": (optim.rmsprop_tf(LR), optax.rmsprop(LR, initial_scale=1.0)),
    "hf_adafactor": (optim.hf_adafactor(LR, relative_step=False), optax.adafactor(LR)),
    "muon": (optim.muon(LR), optax.contrib.muon(LR)),
    "lbfgs": (
        optim.lbfgs(LR, max_iter=1, history_size=HISTORY, tolerance_change=0),
        optax.lbfgs(LR, memory_size=HISTORY, linesearch=None),
    ),
}


def runner(opt: Any, params: Any, grads: Any) -> Callable[[], Any]:
    def optax_step(grads: Any, state: Any, params: Any) -> Any:
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    own_step = getattr(opt, "step", optax_step)
    # Donated buffers are paired with results by their order, so both come as (params, state).
    step = jax.jit(lambda p, state, grads: own_step(grads, state, p), donate_argnums=(0, 1))
    # Copies, since the state of optax's L-BFGS holds one buffer twice.
    carried = jax.tree.map(jax.numpy.array, [params, opt.init(jax.device_put(params))])

    def run() -> Any:
        carried[:] = step(*carried, grads)
        return carried

    return run


def lbfgs_runner(opt: Any, params: Any, curvatures: Any) -> Callable[[], Any]:
    """One iteration with a full history, which takes a loss whose gradient changes."""

    def loss(params: Any, curvatures: Any) -> Any:
        return sum((abs(curvatures[name]) * params[name] ** 2).sum() for name in params)

    def step(curvatures: Any, state: Any, params: Any) -> Any:
        value_fn = functools.partial(loss, curvatures=curvatures)
        value, grads = jax.value_and_grad(value_fn)(params)
        if hasattr(opt, "step"):
            return opt.step(grads, state, params, value=value, value_fn=value_fn)
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    run = runner(SimpleNamespace(init=opt.init, step=step), params, curvatures)
    for _ in range(HISTORY + 1):
        run()
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="optimizer")
    names = parser.parse_args().names or list(PAIRS)
    if not PAIRS.keys() >= set(names):
        parser.error(f"the optimizers are {list(PAIRS)}")
    print(harness.hardware("optax"))
    print("| optimizer | functrain ms | optax ms | optax / functrain (middle half) |")
    print("| --- | --- | --- | --- |")
    for name in names:
        ours, theirs = PAIRS[name]
        shapes = SMALL_SHAPES.get(name) or contenders.gpt2_shapes(2)
        start = lbfgs_runner if name == "lbfgs" else runner
        given = (
            contenders.random_arrays(shapes, 0),
            jax.device_put(contenders.random_arrays(shapes, 1)),
        )
        timings = harness.measure(
            {"ours": start(ours, *given), "optax": start(theirs, *given)},
            rounds=15,
            seconds=0.05,
            warmup=2,
            title=name,
        )
        medians = " | ".join(harness.digits(1e3 * timing.median) for timing in timings.values())
        ratio = harness.ratio(timings["optax"], timings["ours"])
        print(f"| {name} | {medians} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
