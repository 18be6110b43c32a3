"""Every planted mistake is placed at its module, and no correct port raises an alarm."""

import pytest

pytest.importorskip("torch")

from functrain.parity import compare_models
from parity_tests.helpers.ported_models import recurrent, resnet, transformer, vit

MODELS = {"transformer": transformer, "resnet": resnet, "vit": vit, "recurrent": recurrent}
PLANTED = [(model, mistake) for model in MODELS for mistake in MODELS[model].MISTAKES]
SEEDS = 20


@pytest.mark.parametrize("model", MODELS)
def test_a_correct_port_agrees_on_every_seed(model):
    for seed in range(SEEDS):
        compare_models(*MODELS[model].build(seed)).assert_ok()


@pytest.mark.parametrize(("model", "mistake"), PLANTED)
def test_a_mistake_is_placed(model, mistake):
    name, cause = MODELS[model].MISTAKES[mistake]
    report = compare_models(*MODELS[model].build(0, mistake))
    assert report.name == name, report
    assert report.line.file == MODELS[model].__file__, report
    if cause is not None:
        assert cause in report.cause, report
