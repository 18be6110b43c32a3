"""The hand-over's drawn recipes under `take_over`, which needs no keyword for them."""

import os

import pytest

torch = pytest.importorskip("torch")
for library in ("accelerate", "lightning", "timm", "transformers"):
    pytest.importorskip(library)

from functrain import interop, take_over
from parity_tests.helpers import recipes
from parity_tests.helpers.programs import trained
from parity_tests.helpers.tiny_run import assert_same_end

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:functrain")]
SEEDS = range(int(os.environ.get("RECIPES", 20)))


@pytest.mark.parametrize("seed", [seed for seed in SEEDS if seed % len(recipes.LIBRARIES) < 2])
def test_a_drawn_recipe(tmp_path, seed):
    recipe = recipes.drawn(seed)
    original, ends = recipes.train(recipe, tmp_path / "unbroken")
    if seed % 3 == 0:
        original = None
    if recipe.library == "trainer":
        run = take_over(recipes.new_trainer(recipe, tmp_path / "unused"), original, check=False)
    else:
        trainer, module = recipes.new_lightning(recipe, tmp_path / "unused"), recipes.Module(recipe)
        run = take_over(trainer, original, module=module, loader=recipe.loader(), check=False)
    assert run.trainer.settings.dtype == recipe.dtype
    run.verify().assert_ok()
    state = trained(run, until=recipe.returns_at)
    run.export(tmp_path / "back", state)
    state = trained(run, state)
    _, resumed = recipes.train(recipe, tmp_path / "resumed", tmp_path / "back")
    for end, in_jax, given_back in zip(ends, (state.params, state.ema), resumed, strict=False):
        assert_same_end(end, interop.to_torch(in_jax))
        assert_same_end(end, given_back)
    assert not (tmp_path / "unused").exists() or not any((tmp_path / "unused").iterdir())
