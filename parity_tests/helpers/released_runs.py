"""Small runs whose checkpoints a release wrote, with every kind of state that it had.

`released/RELEASE/` holds each run after `SAVED_AT` steps, and `next_steps.safetensors` the arrays
that the same release had at `CHECKED_AT`. Those files never change. To pin a later release, add it
to `RELEASES`, and run this file on that release's code, with its folder as the argument.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

from functrain import checkpoint, gradients, make_trainer, optim, precision, schedules, tree

SAVED_AT, CHECKED_AT = 5, 9
OVERFLOWS = (2, 6)  # one on each side of the save
RATE = schedules.warmup_cosine(0.05, 2, 20)


def weights():
    return {"w": jnp.linspace(-1, 1, 6).reshape(3, 2), "b": jnp.linspace(0.5, 1, 4).reshape(2, 2)}


def layers():
    return {"body": weights(), "head": [weights()["w"]], "seen": jnp.zeros(2, jnp.int32)}


def linen_layers():
    boxed = pytest.importorskip("flax.linen").Partitioned
    return {"body": {"w": boxed(weights()["w"], ("rows", None))}, "head": weights()}


def nnx_layers():
    nnx = pytest.importorskip("flax.nnx")
    linear = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    return nnx.state(nnx.Dict(body=linear, head=nnx.Sequential(nnx.clone(linear))))


def equinox_layers():
    nn = pytest.importorskip("equinox.nn")
    linear = nn.Linear(2, 2, key=jax.random.key(0))
    return {"body": linear, "head": nn.Sequential([nn.Linear(2, 1, False, key=jax.random.key(1))])}


def optimizer_run(opt, overflows=False):
    def step(state, number):
        grads = jax.tree.map(lambda p: jnp.cos(3 * p + number), state["params"])
        if overflows:
            grads["w"] *= jnp.where(jnp.isin(number, jnp.array(OVERFLOWS)), jnp.inf, 1)
        active = {"w": True, "b": number % 3 != 1}  # so that the leaves' counts differ
        params, opt_state = opt.step(grads, state["opt"], state["params"], active=active)
        return {"params": params, "opt": opt_state}

    return {"params": weights(), "opt": opt.init(weights())}, step


def groups_run(params, head=None):
    """Its windows are open at the save."""
    head = head or optim.accumulate(optim.master_weights(optim.nadam(RATE)), 3)
    opt = optim.groups({"head": ("head.*", head)}, default=optim.adamw(RATE))

    def step(state, number):
        grads = jax.tree.map(lambda p: jnp.cos(3 * p + number), state["params"])
        params, opt_state = opt.step(grads, state["opt"], state["params"])
        return {"params": params, "opt": opt_state}

    return {"params": params, "opt": opt.init(params)}, step


def nested_groups():
    sparse = optim.accumulate(optim.sparse_adam(RATE), 2, "sum", first=4)
    return optim.groups({"b": ("*.b", sparse)}, default=optim.adafactor(RATE))


def scale_run(scale):
    def step(state, number):
        scale = state["scale"].update(~jnp.isin(number, jnp.array(OVERFLOWS)))
        return {"scale": scale, "value": scale.value}

    return {"scale": scale, "value": scale.value}, step


def plateau_run():
    plateau = schedules.reduce_lr_on_plateau(1.0, factor=0.5, patience=1, cooldown=2)
    return plateau, lambda state, number: state.update(jnp.maximum(3.0 - number, 2.0))


def trainer_run(for_b=None, **options):
    def loss_fn(params, batch, key, buffers):
        noisy = batch + 0.1 * jax.random.normal(key, batch.shape)
        outputs = noisy @ params["w"] @ params["b"] + params["shift"]
        return jnp.mean(outputs**2), {"mean": 0.9 * buffers["mean"] + 0.1 * outputs.mean()}

    for_b = for_b or optim.sgd(RATE, momentum=0.9)
    trainer = make_trainer(
        loss_fn,
        optim.groups({"b": ("b", for_b)}, default=optim.adamw(RATE)),
        loss_scale=precision.DynamicScale(8.0, growth_interval=2),
        max_grad_norm=gradients.PercentileClip(5.0, percentile=50, window=3),
        microbatches=2,
        ema_decay=(0.5, 0.9),
        frozen="shift",
        has_key=True,
        has_buffers=True,
        **options,
    )

    def step(state, number):
        batch = jnp.sin(jnp.arange(12.0).reshape(4, 3) + number)
        batch *= jnp.where(jnp.isin(number, jnp.array(OVERFLOWS)), jnp.inf, 1)
        return trainer.step(state, batch)[0]

    params = {**weights(), "shift": jnp.ones(2, jnp.bfloat16)}
    return trainer.init(params, key=jax.random.key(0), buffers={"mean": jnp.zeros(())}), step


FIRST_RUNS = {
    "adadelta": lambda: optimizer_run(optim.adadelta(RATE, eps=1e-3)),
    "adafactor": lambda: optimizer_run(optim.adafactor(RATE, weight_decay=0.1)),
    "adagrad": lambda: optimizer_run(optim.adagrad(RATE, lr_decay=0.1)),
    "adam": lambda: optimizer_run(optim.adam(RATE, amsgrad=True)),
    "adamax": lambda: optimizer_run(optim.adamax(RATE)),
    "adamw": lambda: optimizer_run(optim.adamw(RATE, no_decay="b")),
    "asgd": lambda: optimizer_run(optim.asgd(RATE, t0=1)),
    "hf_adamw": lambda: optimizer_run(optim.hf_adamw(RATE, weight_decay=0.1)),
    # No Newton-Schulz step: its bfloat16 products differ from one processor to the next.
    "muon": lambda: optimizer_run(optim.muon(RATE, ns_steps=0)),
    "nadam": lambda: optimizer_run(optim.nadam(RATE)),
    "radam": lambda: optimizer_run(optim.radam(RATE)),
    "rmsprop": lambda: optimizer_run(optim.rmsprop(RATE, momentum=0.9, centered=True)),
    "rprop": lambda: optimizer_run(optim.rprop(0.01)),
    "sgd": lambda: optimizer_run(optim.sgd(RATE, momentum=0.9, dampening=0.1)),
    "sgd_without_momentum": lambda: optimizer_run(optim.sgd(RATE)),
    "sparse_adam": lambda: optimizer_run(optim.sparse_adam(RATE)),
    "accumulate": lambda: optimizer_run(optim.accumulate(optim.sparse_adam(RATE), 3)),
    "clipped": lambda: optimizer_run(optim.clipped(optim.adamw(RATE), 1.0)),
    "freeze": lambda: optimizer_run(optim.freeze(optim.adamw(RATE), "b", until=6)),
    "freeze_for_good": lambda: optimizer_run(optim.freeze(optim.adamw(RATE), "b")),
    "groups": lambda: optimizer_run(
        optim.groups({"b": ("b", optim.nadam(RATE))}, default=optim.adamw(RATE))
    ),
    "master_weights": lambda: optimizer_run(optim.master_weights(optim.adamw(RATE))),
    "skip_nonfinite": lambda: optimizer_run(optim.skip_nonfinite(optim.adamw(RATE)), True),
    "plain_optax": lambda: optimizer_run(optim.accumulate(optax.adamw(RATE), 2)),
    "static_scale": lambda: scale_run(precision.StaticScale(128.0)),
    "dynamic_scale": lambda: scale_run(precision.DynamicScale(8.0, 1.5, 0.25, 3)),
    "log_scale": lambda: scale_run(precision.LogScale(10.0, 0.25)),
    "plateau": plateau_run,
    "trainer": trainer_run,
}
SECOND_RUNS = {
    "accumulate": FIRST_RUNS["accumulate"],
    "trainer": trainer_run,
    # The window that is open at the save has no overflow, so its gradients count.
    "trainer_window": lambda: trainer_run(
        optim.sparse_adam(RATE), accumulate=2, microbatch_weight=lambda x: 1 + jnp.abs(x[0, 0])
    ),
    "groups": lambda: groups_run(layers()),
    "groups_in_groups": lambda: groups_run({"body": weights(), "head": weights()}, nested_groups()),
    "groups_with_optax": lambda: groups_run(layers(), optim.accumulate(optax.adam(RATE), 2)),
    "groups_of_linen": lambda: groups_run(linen_layers()),
    "groups_of_nnx": lambda: groups_run(nnx_layers()),
    "groups_of_equinox": lambda: groups_run(equinox_layers()),
}
RELEASES = {"dfb9ea5": FIRST_RUNS, "04ec8ac": SECOND_RUNS}


def advanced(step, state, first, last):
    for number in range(first, last):
        state = step(state, jnp.int32(number))
    return state


def arrays_of(state):
    arrays = {}
    for name, leaf in tree.named_leaves(state).items():
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        arrays[name] = np.array(jax.random.key_data(leaf) if is_key else leaf, np.float64)
    return arrays


def write(folder):
    expected = {}
    for run, build in RELEASES[folder.name].items():
        state, step = build()
        state = advanced(jax.jit(step), state, 0, SAVED_AT)
        checkpoint.save(folder / f"{run}.safetensors", state)
        state = advanced(jax.jit(step), state, SAVED_AT, CHECKED_AT)
        expected |= {f"{run}/{name}": array for name, array in arrays_of(state).items()}
    safetensors.numpy.save_file(expected, folder / "next_steps.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
