"""Planted porting mistakes: each is placed at its first step and leaf, and most get their cause."""

import functools

import jax.numpy as jnp
import optax
import pytest

pytest.importorskip("torch")

from functrain import make_trainer, optim, parity, precision
from parity_tests.helpers.small_loops import RATE, Original, jax_loss, run_optax, run_trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
]
PLAIN, FIRST = Original(), "fc1.weight"
SGD = Original("SGD", (("momentum", 0.9),))
SCALED = Original(scaled=True, spike=1)


def adamw(rate=RATE, **options):
    return optax.adamw(rate, **{"weight_decay": 0.1, **options})


def replayed(build):
    return lambda original, trace, path, sample: parity.replay(trace, build())


def with_optax(build=adamw, **loop):
    def compared(original, trace, path, sample):
        run_optax(path, build(), original, sample=sample, **loop)
        return parity.compare(trace, path)

    return compared


def with_trainer(loss=jax_loss, change=lambda params: params, **options):
    def compared(original, trace, path, sample):
        trainer = make_trainer(loss, optim.adamw(RATE, weight_decay=0.1), **options)
        run_trainer(path, trainer, original, change=change, sample=sample)
        return parity.compare(path, trace)  # either order

    return compared


def scale(**options):
    return precision.DynamicScale(256.0, **{"growth_interval": 3, **options})


# name: (original, the port and how it is checked, step, quantity, leaf, part of the cause)
MISTAKES = {
    "rate late": (
        PLAIN,
        replayed(lambda: adamw(lambda t: RATE(t - 1))),
        0,
        "rate",
        FIRST,
        "one step late",
    ),
    "rate early": (
        PLAIN,
        replayed(lambda: optim.adamw(lambda t: RATE(t + 1), weight_decay=0.1)),
        0,
        "rate",
        FIRST,
        "one step early",
    ),
    "no schedule": (PLAIN, replayed(lambda: adamw(0.01)), 1, "rate", FIRST, "stays at 0.01"),
    "rate times devices": (
        PLAIN,
        with_optax(lambda: adamw(lambda t: 8 * RATE(t))),
        0,
        "rate",
        FIRST,
        "8 times",
    ),
    "schedule held on a skip": (
        SCALED,
        replayed(lambda: optax.apply_if_finite(adamw(), 9)),
        2,
        "rate",
        FIRST,
        "one step late",
    ),
    "optax's decay": (
        PLAIN,
        replayed(lambda: optax.adamw(RATE)),
        0,
        "weights",
        FIRST,
        "weight decay is 1e-4 here and 0.1 there",
    ),
    "an odd decay": (
        PLAIN,
        with_optax(lambda: adamw(weight_decay=0.033)),
        0,
        "weights",
        FIRST,
        "0.033 here",
    ),
    "coupled decay": (
        PLAIN,
        replayed(lambda: optim.adam(RATE, weight_decay=0.1)),
        0,
        "optimizer state",
        FIRST,
        "added to the gradient here",
    ),
    "decoupled decay": (Original("Adam"), replayed(adamw), 0, "weights", FIRST, "decoupled here"),
    "biases decay": (
        Original(spare_biases=True),
        replayed(adamw),
        0,
        "weights",
        "fc1.bias",
        "0.1 here and 0 there",
    ),
    "biases spared": (
        PLAIN,
        with_optax(lambda: adamw(mask=lambda p: {k: "bias" not in k for k in p})),
        0,
        "weights",
        "fc1.bias",
        "0 here and 0.1 there",
    ),
    "eps": (
        PLAIN,
        replayed(lambda: adamw(eps=1e-4)),
        0,
        "weights",
        FIRST,
        "eps is 1e-4 here and 1e-8 there",
    ),
    "beta2": (PLAIN, replayed(lambda: adamw(b2=0.95)), 1, "weights", FIRST, "(0.9, 0.95) here"),
    "our beta1": (
        PLAIN,
        replayed(lambda: optim.adamw(RATE, betas=(0.8, 0.999), weight_decay=0.1)),
        0,
        "optimizer state",
        FIRST,
        "(0.8, 0.999) here",
    ),
    "transformers' AdamW": (
        Original(options=(("eps", 1e-4),)),
        replayed(lambda: optim.hf_adamw(RATE, eps=1e-4, weight_decay=0.01)),
        0,
        "weights",
        FIRST,
        "transformers' AdamW",
    ),
    "no momentum": (
        SGD,
        replayed(lambda: optax.sgd(RATE)),
        1,
        "weights",
        FIRST,
        "momentum is 0 here",
    ),
    "nesterov": (
        SGD,
        replayed(lambda: optax.sgd(RATE, 0.9, True)),
        0,
        "weights",
        FIRST,
        "nesterov is True here",
    ),
    "rmsprop's decay": (
        Original("RMSprop", ()),
        replayed(lambda: optax.rmsprop(RATE, eps_in_sqrt=False)),
        0,
        "weights",
        FIRST,
        "alpha is 0.9 here",
    ),
    "adagrad's start": (
        Original("Adagrad", ()),
        replayed(lambda: optax.adagrad(RATE)),
        0,
        "weights",
        FIRST,
        "initial accumulator value is 0.1",
    ),
    "optax's nadam": (
        Original("NAdam", ()),
        replayed(lambda: optax.nadam(RATE)),
        0,
        "weights",
        FIRST,
        None,
    ),
    "zeros for None": (
        Original(sometimes=True),
        with_optax(),
        2,
        "gradients",
        "extra.weight",
        "taken as zeros",
    ),
    "frozen": (
        PLAIN,
        with_trainer(frozen="fc2.*"),
        0,
        "gradients",
        "fc2.weight",
        "no gradient here",
    ),
    "no clipping": (
        Original("SGD", (), clip=0.1),
        with_optax(lambda: optax.sgd(RATE)),
        0,
        "gradients",
        FIRST,
        "as by clipping, and not here",
    ),
    "no clipping in the trainer": (
        Original(clip=0.1),
        with_trainer(),
        0,
        "gradients",
        FIRST,
        "as by clipping, and not here",
    ),
    "another clip": (
        Original(clip=0.1),
        with_trainer(max_grad_norm=0.2),
        0,
        "optimizer state",
        FIRST,
        None,
    ),
    "summed microbatches": (
        Original(passes=4),
        with_optax(factor=4.0),
        0,
        "gradients",
        FIRST,
        "a sum in place of a mean",
    ),
    "summed loss": (
        PLAIN,
        with_trainer(lambda p, batch: 96 * jax_loss(p, batch)),
        0,
        "loss",
        None,
        "96 times",
    ),
    "not unscaled": (
        Original(scaled=True),
        with_optax(factor=256.0),
        0,
        "gradients",
        FIRST,
        "not unscaled",
    ),
    "growth interval": (
        Original(scaled=True),
        with_trainer(loss_scale=scale(growth_interval=4)),
        3,
        "loss scale",
        None,
        None,
    ),
    "no skip": (SCALED, with_optax(), 1, "skip", None, "skipped there and taken here"),
    "ema decay": (
        Original(ema=0.99),
        with_trainer(ema_decay=0.9),
        0,
        "ema",
        FIRST,
        "0.9 here and 0.99 there",
    ),
    "ema before the update": (
        Original(ema=0.9),
        with_optax(blend=lambda a, old, new: a + 0.1 * (old - a)),
        0,
        "ema",
        FIRST,
        "before the update",
    ),
    "ema in bf16": (
        Original(ema=0.999),
        with_optax(blend=lambda a, old, new: a + 0.001 * (new - a), ema_dtype=jnp.bfloat16),
        0,
        "ema",
        FIRST,
        "is bfloat16 here",
    ),
    "not transposed": (
        PLAIN,
        with_trainer(change=lambda p: {**p, "fc2.kernel": p["fc2.kernel"].T}),
        0,
        "initial weights",
        "fc2.weight",
        "transposed",
    ),
    "another activation": (
        PLAIN,
        with_trainer(functools.partial(jax_loss, activation=jnp.sin)),
        0,
        "loss",
        None,
        None,
    ),
}


@pytest.fixture(scope="module")
def trace_of(tmp_path_factory):
    @functools.cache
    def record(original, sample=None):
        path = tmp_path_factory.mktemp("torch")
        original.run(path, sample=sample)
        return path

    return record


@pytest.mark.parametrize("sample", [None, 12], ids=["whole", "sampled"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_found(mistake, sample, trace_of, tmp_path):
    original, check, step, quantity, leaf, cause = MISTAKES[mistake]
    report = check(original, trace_of(original, sample), tmp_path / "jax", sample)
    assert (report.ok, report.step, report.name) == (False, step, leaf), report
    if cause is None:
        assert report.cause is None, report
    else:
        assert (report.quantity, cause in str(report.cause)) == (quantity, True), report


def test_the_report_reads_well(trace_of):
    report = parity.replay(trace_of(Original(spare_biases=True)), adamw())
    lines = str(report).splitlines()
    assert lines[0] == "The runs part at step 0, in the weights of 'fc1.bias'."
    assert lines[3:] == [
        "  cause: weight decay is 0.1 here and 0 there",
        "  note: only biases differ",
    ]
    assert report.found == pytest.approx(report.expected, rel=2e-3)
    assert report._repr_html_().startswith("<pre><b>The runs part")
    with pytest.raises(AssertionError, match="only biases differ"):
        report.assert_ok()
    ax = report.plot(pytest.importorskip("matplotlib.figure").Figure().subplots())
    assert min(ax.lines[0].get_ydata()) > 1
    ax = parity.Report(steps=1, errors={"loss": {0: float("nan")}}).plot(ax)
    assert ax.lines[-2].get_ydata().tolist() == [1e9]


def test_two_optax_loops_whose_optimizers_are_unknown(tmp_path):
    for name, tx in (("a", adamw()), ("same", adamw()), ("other", adamw(b2=0.9))):
        run_optax(tmp_path / name, tx, PLAIN, factor=1 + 1e-7 * (name == "same"))
    same, other = (parity.compare(tmp_path / "a", tmp_path / name) for name in ("same", "other"))
    assert (same.ok, "judged loosely" in str(same)) == (True, True)
    assert (other.step, other.quantity, other.cause) == (1, "weights", None)
