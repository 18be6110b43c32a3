"""Every planted mistake is placed at its module, and no correct port raises an alarm."""

import jax.numpy as jnp
import pytest

torch = pytest.importorskip("torch")

from functrain import precision
from functrain.parity import compare_models
from parity_tests.helpers.ported_models import recurrent, resnet, transformer, vit

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

MODELS = {"transformer": transformer, "resnet": resnet, "vit": vit, "recurrent": recurrent}
PLANTED = [(model, mistake) for model in MODELS for mistake in MODELS[model].MISTAKES]
SEEDS = 10


@pytest.mark.parametrize("model", MODELS)
def test_a_correct_port_agrees_on_every_seed(model):
    summed = ["lstm.bias_*"] if model == "recurrent" else []
    for seed in range(SEEDS):
        compare_models(*MODELS[model].build(seed), ignore=summed).assert_ok()


def test_two_biases_that_the_port_has_summed_must_be_waived():
    report = compare_models(*recurrent.build(0))
    assert (report.quantity, report.name) == ("weights", "lstm")
    assert "ignore=['lstm.bias_ih_l0']" in report.cause


@pytest.mark.parametrize(("model", "mistake"), PLANTED)
def test_a_mistake_is_placed(model, mistake):
    name, cause = MODELS[model].MISTAKES[mistake]
    report = compare_models(*MODELS[model].build(0, mistake))
    assert report.name == name, report
    assert report.line.file == MODELS[model].__file__, report
    if cause is not None:
        assert cause in report.cause, report


@pytest.mark.parametrize("mistake", [None, "interleaved rotary", "stopped mlp"])
def test_layers_in_a_scan_with_remat_and_cond(mistake):
    name, _ = transformer.MISTAKES.get(mistake, (None, None))
    report = compare_models(*transformer.build(0, mistake, scanned=True))
    assert (report.ok, report.name) == (mistake is None, name), report


def test_different_tokens_are_named():
    model, theirs, port, (params, tokens) = transformer.build(0)
    assert compare_models(model, theirs, port, (params, tokens[::-1])).quantity == "inputs"


def test_a_branch_that_starts_at_zero_hides_nothing():
    compare_models(*resnet.build(0, zero_init=True)).assert_ok()
    assert compare_models(*resnet.build(0, "flipped kernel", zero_init=True)).name == "block.conv1"
    compare_models(*vit.build(0, layer_scale=1e-6)).assert_ok()
    for mistake in ("tanh gelu", "no attention scale"):
        report = compare_models(*vit.build(0, mistake, layer_scale=1e-6))
        assert report.name == vit.MISTAKES[mistake][0], report


def test_float64_finds_an_eps_deep_in_the_model():
    arguments = transformer.build(0, "small norm eps", embedding_scale=30)
    assert compare_models(*arguments, gradients=False).ok
    assert compare_models(*arguments, float64=True).name == "layers.1.norm1"
    compare_models(*transformer.build(0, embedding_scale=30), float64=True).assert_ok()


@pytest.mark.parametrize("mistake", [None, "small norm eps", "interleaved rotary"])
def test_under_autocast_only_large_faults_show(mistake):
    model, theirs, port, ours = transformer.build(0, mistake)
    report = compare_models(model, theirs, precision.autocast(port, jnp.bfloat16), ours)
    if mistake == "interleaved rotary":
        assert report.name == "layers.1.attn", report
    else:
        assert report.ok, report
        assert f"would show changes an output by {report.tolerance:.0e}" in str(report)


@pytest.mark.parametrize("float64", [False, True])
def test_values_and_gradients_pass_through_complex_numbers(float64):
    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return (torch.fft.rfft(x) * 1.5j).abs()

    def port(x):
        return jnp.abs(jnp.fft.rfft(x) * 1.5j)

    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    report = compare_models(Spectrum(), (x,), port, (x.numpy(),), float64=float64)
    assert report.ok, report
    assert report.layers[0].gradient_error < 1e-5
    assert report.layers[-1].error < (1e-14 if float64 else 1e-6)
