"""Is a plain float32 step as fast as optax's, for each optimizer that both have?"""

from collections.abc import Callable
from typing import Any

import jax
import optax

from benchmarks import contenders, harness
from functrain import optim

LR = 1e-3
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
}


def runner(opt: Any, params: Any, grads: Any) -> Callable[[], Any]:
    def optax_step(grads: Any, state: Any, params: Any) -> Any:
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    own_step = getattr(opt, "step", optax_step)
    # Donated buffers are paired with results by their order, so both come as (params, state).
    step = jax.jit(lambda p, state, grads: own_step(grads, state, p), donate_argnums=(0, 1))
    carried = [jax.tree.map(jax.numpy.array, params), opt.init(jax.device_put(params))]

    def run() -> Any:
        carried[:] = step(*carried, grads)
        return carried

    return run


def main() -> None:
    print(harness.hardware("optax"))
    print("| optimizer | functrain ms | optax ms | optax / functrain (middle half) |")
    print("| --- | --- | --- | --- |")
    for name, (ours, theirs) in PAIRS.items():
        # Muon's matrix products would take minutes at full size.
        shapes = (
            {"a": (256, 256), "b": (256, 1024)} if name == "muon" else contenders.gpt2_shapes(2)
        )
        given = (
            contenders.random_arrays(shapes, 0),
            jax.device_put(contenders.random_arrays(shapes, 1)),
        )
        timings = harness.measure(
            {"ours": runner(ours, *given), "optax": runner(theirs, *given)},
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
