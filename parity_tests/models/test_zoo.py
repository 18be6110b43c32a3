"""Well-known models convert as their users have them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
for package in ("timm", "peft", "diffusers"):
    pytest.importorskip(package)

from functrain import interop, models, precision
from parity_tests.models import zoo
from parity_tests.models.comparing import Comparison, Function, converted


@pytest.mark.slow_unless("name", {"llama"})
@pytest.mark.parametrize("name", zoo.ZOO)
def test_converts_and_passes_the_check(name):
    module, inputs = zoo.ZOO[name]()
    model = models.from_torch(module, inputs)
    assert list(model.params) == [name for name, _ in module.named_parameters()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "bert"])
def test_padding_and_a_batch_of_one_that_the_example_lacked(name):
    module, _ = zoo.ZOO[name]()
    model = converted(module, zoo.text(padded=False), zoo.text(batch=1, length=9))
    with pytest.raises(ValueError, match="must have the keys"):
        model.apply(model.params, model.buffers, {"input_ids": np.ones((2, 5), int)})


@pytest.mark.slow
def test_the_loss_of_a_trainer_with_checkpoints_and_no_mask(tmp_path):
    module, _ = zoo.llama()
    module.gradient_checkpointing_enable()
    arguments = transformers.TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True)
    trainer = transformers.Trainer(module, arguments)

    def loss(m, batch, count):
        return trainer.compute_loss(m.model, dict(batch), num_items_in_batch=count)

    def inputs(batch, length):
        ids = torch.randint(50, (batch, length))
        return {"input_ids": ids, "labels": ids}, torch.tensor(batch * length)

    model = converted(Function(loss, model=module), inputs(3, 7), inputs(1, 4))
    assert "jax.checkpoint(" in model.source


@pytest.mark.slow
def test_stacked_layers_with_alternating_masks_under_autocast():
    module, inputs = zoo.gemma2()
    model = models.from_torch(module, inputs, scan=True)
    assert model.mapping == {"model.layers.#": "model.layers"}
    weights = interop.import_weights(
        module.state_dict(), model.params, model.mapping, ties=model.ties
    )
    jax.tree.map(np.testing.assert_array_equal, weights, model.params)

    def loss(params):
        return model.apply(params, model.buffers, inputs, train=True)[0]["loss"]

    half, gradients = jax.jit(jax.value_and_grad(precision.autocast(loss, jnp.bfloat16)))(weights)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(half, module(**inputs).loss.item(), rtol=1e-3)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.slow
def test_recurrent_layers_take_any_length():
    module, inputs = zoo.lstm()
    Comparison(module, models.from_torch(module, inputs, check=False)).assert_agrees(
        (torch.randn(1, 9, 4),)
    )


@pytest.mark.slow
def test_a_gated_delta_rule_is_solved_and_not_unrolled():
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    def forward(m, x, decay):
        return torch_chunk_gated_delta_rule(x, 0.3 * x.sin(), x, -decay, decay)[0]

    model = converted(Function(forward), (torch.randn(2, 9, 2, 4), torch.rand(2, 9, 2)))
    assert model.source.count("\n") < 300


@pytest.mark.slow
def test_the_source_of_a_llama_does_not_grow_with_depth():
    short, deep = (models.from_torch(*zoo.llama(depth=n), check=False).source for n in (2, 5))
    assert deep == short.replace("range(2)", "range(5)")
