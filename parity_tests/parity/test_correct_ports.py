"""No false alarm: 20 correct ports, each on 10 seeds, through both replay and compare.

The last three seeds are recorded as samples.
"""

import functools

import jax.numpy as jnp
import optax
import pytest

pytest.importorskip("torch")

from functrain import make_trainer, optim, parity, precision
from parity_tests.helpers.small_loops import (
    DTYPES,
    RATE,
    Original,
    jax_loss,
    run_optax,
    run_trainer,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]
DECAY, MOMENTUM = (("weight_decay", 0.1),), (("momentum", 0.9), ("nesterov", True))
FUSED, FOREACH = (("fused", True),), (("foreach", True),)

OURS = [
    Original(options=DECAY + FUSED, spare_biases=True, ema=0.999),
    Original(options=DECAY + FOREACH, clip=0.5, passes=4),
    Original(options=FUSED, scaled=True, spike=2, half="float16", ema=0.9),
    Original(options=FUSED, scaled=True, clip=0.5, half="float16"),
    Original(options=FOREACH, scaled=True, spike=2, half="float16"),
    Original(half="bfloat16", clip=0.5, ema=0.99),
    Original("Adam", (*DECAY, ("amsgrad", True), *FUSED), half="bfloat16", passes=2),
    Original("SGD", MOMENTUM + FOREACH),
    Original("SGD", MOMENTUM + DECAY + FUSED, half="bfloat16"),
    Original("Adagrad", FUSED),
    Original("RMSprop", (("centered", True), ("momentum", 0.5), *FOREACH)),
    Original("NAdam", FOREACH),
    Original("RAdam", DECAY),
    Original("Adafactor", DECAY),
    Original("Rprop", ()),
    Original("ASGD", FOREACH),
]
OPTAX = [
    (Original(), lambda: optax.adamw(RATE, weight_decay=0.1)),
    (Original("Adam", (("betas", (0.9, 0.9999)), *FUSED)), lambda: optax.adam(RATE, b2=0.9999)),
    (Original("SGD", MOMENTUM), lambda: optax.sgd(RATE, 0.9, nesterov=True)),
    (
        Original(clip=0.5),
        lambda: optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(RATE, weight_decay=0.1)),
    ),
]


def check(tmp_path, original, opt, run):
    for seed in range(10):
        theirs, ours = tmp_path / f"torch{seed}", tmp_path / f"jax{seed}"
        sample = None if seed < 7 else 12
        original.run(theirs, seed, sample=sample)
        run(ours, seed=seed, sample=sample)
        for report in (parity.replay(theirs, opt), parity.compare(theirs, ours)):
            report.assert_ok()
            assert (report.steps, len(report.errors["weights"])) == (6, 6)


@pytest.mark.parametrize("original", OURS, ids=lambda one: one.optimizer)
def test_our_trainer(tmp_path, original):
    options = {k: v for k, v in original.options if k not in ("fused", "foreach")}
    spared = {"no_decay": "*.bias"} if original.spare_biases else {}
    opt = getattr(optim, original.optimizer.lower())(RATE, **options, **spared)
    trainer = make_trainer(
        jax_loss,
        opt,
        DTYPES[original.half][1] if original.half else jnp.float32,
        precision.DynamicScale(256.0, growth_interval=3) if original.scaled else None,
        original.clip,
        original.passes,
        original.ema,
    )
    check(
        tmp_path, original, opt, functools.partial(run_trainer, trainer=trainer, original=original)
    )


@pytest.mark.parametrize(
    ("original", "build"), OPTAX, ids=lambda one: getattr(one, "optimizer", "")
)
def test_an_optax_loop(tmp_path, original, build):
    tx = build()
    check(tmp_path, original, tx, functools.partial(run_optax, tx=tx, original=original))
