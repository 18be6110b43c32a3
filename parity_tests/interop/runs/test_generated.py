"""Drawn recipes under the real libraries. A hand-over is right, or asks and is then right.

RECIPES=400 runs that many, and `-s` prints how often each keyword was asked for.
"""

import collections
import copy
import dataclasses
import os

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
for library in ("accelerate", "diffusers", "lightning", "timm", "transformers"):
    pytest.importorskip(library)

from functrain import interop, make_trainer, parity
from parity_tests.helpers import recipes
from parity_tests.helpers.recipes import Recipe, loss_fn
from parity_tests.helpers.tiny_run import Net, advanced, assert_same_end

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:functrain")]
ASKED = collections.Counter()
COUNT = int(os.environ.get("RECIPES", 8))


def answered(call, truth, tally=None):
    answers = {}
    while True:
        try:
            return call(**answers), answers
        except interop.MissingFacts as missing:
            if not missing.questions.keys() - answers.keys():
                raise
            for keyword in missing.questions:
                answers |= truth[keyword]
                if tally is not None:
                    tally.add(keyword)


def as_torch(tree):
    return {name: torch.tensor(np.asarray(value)) for name, value in tree.items()}


def cross(recipe, folder):
    """Returns the keywords that the import has asked for."""
    truth, live, asked = recipe.truth(), {}, set()

    def port_at(step, model, optimizer, scheduler):
        if step == recipe.leaves_at:
            params = {name: x.numpy().copy() for name, x in model.state_dict().items()}
            port, _ = answered(
                lambda **facts: parity.port(model, optimizer, scheduler, params=params, **facts),
                truth,
            )
            live["port"] = dataclasses.replace(port, state=copy.deepcopy(port.state))

    original, ends = recipes.train(recipe, folder / "unbroken", on_step=port_at)
    like = {name: value.numpy() for name, value in Net().state_dict().items()}
    (trainer, start), answers = answered(
        lambda **facts: interop.import_run(original, loss_fn, like, **facts), truth, asked
    )
    assert int(start.step) == recipe.leaves_at or recipe.optimizer.endswith(
        "SGD"
    )  # which counts none
    assert (trainer.settings.dtype, trainer.settings.autocast) == (recipe.dtype, bool(recipe.dtype))

    state = advanced(trainer, start, recipe.batches(recipe.leaves_at, recipe.returns_at))
    back = folder / "back"
    answered(lambda **facts: interop.export_run(back, trainer, state, original, **facts), truth)
    state = advanced(trainer, state, recipe.batches(recipe.returns_at, recipe.total_steps))
    _, resumed = recipes.train(recipe, folder / "resumed", back)
    for end, in_jax, given_back in zip(ends, (state.params, state.ema), resumed, strict=False):
        assert_same_end(end, as_torch(in_jax))
        assert_same_end(end, given_back)

    source, _ = answered(lambda **more: interop.trainer_source(original, **answers | more), truth)
    exec(source, pasted := {"loss_fn": loss_fn} | answers)
    settings = dataclasses.asdict(dataclasses.replace(trainer.settings, optimizer=None))
    ported = make_trainer(**settings | {"optimizer": live["port"].optimizer})
    window = list(recipe.batches(recipe.leaves_at, recipe.leaves_at + 1))
    expected = advanced(trainer, start, window).params
    for other, its_start in (
        (pasted["trainer"], start),
        (ported, start._replace(opt_state=live["port"].state)),
    ):
        stepped = advanced(other, its_start, window).params
        jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-7), stepped, expected)
    return asked


@pytest.fixture(scope="module", autouse=True)
def _tally():
    yield
    print(f"\nasked for: {dict(ASKED)}")


# These have each shown a fault once.
@pytest.mark.parametrize("seed", sorted({*range(COUNT), 18, 52, 106, 119, 175, 233}))
def test_a_drawn_recipe(tmp_path, seed):
    ASKED.update(cross(recipes.drawn(seed), tmp_path) or ["nothing"])


SHORT_WINDOWS = {"accumulate": 4, "leaves_at": 4, "returns_at": 7}  # 10 batches, 3 updates
OF_LIGHTNING = {"max_grad_norm", "dtype"}


@pytest.mark.parametrize(
    ("recipe", "asked"),
    [
        (Recipe("trainer", clip=0.5), {"order"}),
        (Recipe("trainer", loss="tokens", **SHORT_WINDOWS), {"order", "reduce"}),
        (Recipe("trainer", loss="sum", **SHORT_WINDOWS), {"order", "reduce"}),
        (Recipe("trainer", dtype="float16", optimizer="fused", returns_at=14), {"order"}),
        (Recipe("trainer", dtype="float16", returns_at=14), {"order"}),
        (
            Recipe("lightning", clip=0.5, dtype="bfloat16", leaves_at=10, returns_at=14),
            OF_LIGHTNING,
        ),
        (Recipe("lightning", **SHORT_WINDOWS), OF_LIGHTNING),
        (
            Recipe("lightning", rows=400, accumulate=32, leaves_at=4),
            {*OF_LIGHTNING, "accumulate"},
        ),
        (
            Recipe("lightning", rows=20, by_epoch=True, frequency=2, leaves_at=10, returns_at=12),
            {*OF_LIGHTNING, "scheduler_every"},
        ),
    ],
    ids=lambda value: "" if isinstance(value, set) else value.library,
)
def test_a_recipe_that_was_once_taken_over_wrongly(tmp_path, recipe, asked):
    assert cross(recipe, tmp_path) == asked
