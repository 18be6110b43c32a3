"""A run of Hugging Face's Trainer, with a JAX model whose layers are stacked and packed."""

import copy
import functools
import json
import shutil
import sys

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from examples import llama
from examples import take_over_trainer as example
from functrain import cli, interop, optim
from parity_tests.helpers.tiny_run import advanced, assert_at_step, assert_same_end

pytestmark = [
    pytest.mark.slow,
    pytest.mark.optimized,
    pytest.mark.filterwarnings("error::UserWarning:(functrain|parity_tests|examples)"),
]

CONFIG = transformers.LlamaConfig(
    vocab_size=32,
    hidden_size=16,
    intermediate_size=24,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    initializer_range=0.3,
)
ROWS = torch.randint(32, (36, example.LENGTH), generator=torch.Generator().manual_seed(0))
BATCHES = ROWS.numpy().reshape(-1, example.BATCH, example.LENGTH)
LOSS = functools.partial(llama.loss, CONFIG)
RATE = {"learning_rate": 1e-2, "adam_epsilon": 1e-5}


def new_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(CONFIG)


def imported(folder, **keywords):
    return interop.import_run(folder, LOSS, llama.template(CONFIG), llama.MAPPING, **keywords)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder / "checkpoint-3", example.train(new_model(), ROWS, folder, **RATE)


def test_there_and_back(unbroken, tmp_path, capsys):
    original, end = unbroken
    example.through_jax(CONFIG, ROWS, original, tmp_path / "checkpoint-6")
    assert_at_step(tmp_path / "checkpoint-6", 6)
    resumed = example.train(new_model(), ROWS, tmp_path, tmp_path / "checkpoint-6", **RATE)
    assert_same_end(end, resumed, new_model().state_dict())
    names = [sorted(f.name for f in one.iterdir()) for one in (original, tmp_path / "checkpoint-6")]
    assert names[0] == names[1]
    printed = capsys.readouterr().out
    for fact in (
        "config.json, through transformers",
        "from_transformers('cosine'",
        "rng_state.pth",
    ):
        assert fact in printed


def test_k_listed_before_q_is_an_error(unbroken):
    model = new_model()
    order = [name for name, param in model.named_parameters() if param.ndim > 1]
    order += [name for name, param in model.named_parameters() if param.ndim == 1]
    assert int(imported(unbroken[0], order=order)[1].step) == 3
    order[1:3] = order[2], order[1]
    with pytest.raises(ValueError, match=r"has '.*q_proj.weight' where order has '.*k_proj"):
        imported(unbroken[0], order=order)


def test_without_transformers_the_order_is_asked_for_but_port_works(unbroken, monkeypatch, capsys):
    model = new_model()
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match=r"(?s)cannot build its model.*print\(\[name for group"):
        imported(unbroken[0])
    trainer, state = imported(unbroken[0], order=model)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert cli.main(["port", str(unbroken[0])]) == 0
    monkeypatch.undo()
    source = capsys.readouterr().out
    exec(source, namespace := {"loss_fn": LOSS})
    assert all(text in source for text in ("max_grad_norm=1.0", "accumulate=2", "leaf.ndim <= 1"))
    assert namespace["optimizer"].next_lr(state.opt_state) == trainer.optimizer.next_lr(
        state.opt_state
    )


def test_keywords_win_over_the_file(unbroken):
    with pytest.warns(UserWarning, match="weight_decay is 0.1 there and 0.01 here"):
        trainer, state = imported(
            unbroken[0], optimizer=optim.adamw(1e-3), microbatches=2, max_grad_norm=None
        )
    assert int(advanced(trainer, state, BATCHES[:1]).step) == 4


def test_half_precision_and_a_share_of_warm_up(tmp_path):
    example.train(new_model(), ROWS, tmp_path, bf16=True, warmup_steps=0.5, max_steps=8, **RATE)
    source = interop.trainer_source(tmp_path / "checkpoint-3")
    assert all(text in source for text in ("dtype=jnp.bfloat16", "autocast=True", "0.01, 4, 8)"))
    trainer, state = imported(tmp_path / "checkpoint-3")
    assert "bf16" in str(jax.make_jaxpr(trainer.step)(state, BATCHES[0]))


def test_an_export_is_whole_or_absent_and_loses_no_file(unbroken, tmp_path, monkeypatch):
    trainer, state = imported(unbroken[0])
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").write_text("keep")
    with pytest.raises(FileExistsError, match="is not a Hugging Face Trainer's checkpoint"):
        interop.export_run(tmp_path / "mine", trainer, state, unbroken[0])
    with pytest.raises(ValueError, match="window of accumulate is open"):
        interop.export_run(
            tmp_path / "a", trainer, advanced(trainer, state, BATCHES[:1]), unbroken[0]
        )

    again = shutil.copytree(unbroken[0], tmp_path / "again")
    (again / "notes.txt").write_text("keep")
    later = state._replace(step=state.step + 1)
    with monkeypatch.context() as patch:
        patch.setattr("functrain.interop.files.zip_format.write", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            interop.export_run(again, trainer, later, unbroken[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again", "mine"]
    assert json.loads((again / "trainer_state.json").read_text())["global_step"] == 3
    interop.export_run(again, trainer, later, unbroken[0])
    assert json.loads((again / "trainer_state.json").read_text())["global_step"] == 4
    assert (again / "notes.txt").read_text() == "keep"


def test_adapters_there_and_back(tmp_path):
    peft = pytest.importorskip("peft")
    new_model().save_pretrained(tmp_path / "base")

    def adapted():
        base = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["o_proj"], task_type="CAUSAL_LM")
        return peft.get_peft_model(base, config)

    def loss_fn(params, tokens):
        params = copy.deepcopy(params)
        layer = params["layers"]["self_attn"]["o_proj"]
        layer["kernel"] += 8 / 2 * layer.pop("lora_A")["kernel"] @ layer.pop("lora_B")["kernel"]
        return LOSS(params, tokens)

    end = example.train(adapted(), ROWS, tmp_path, **RATE)
    base = interop.import_weights(
        interop.load(tmp_path / "base"), llama.template(CONFIG), llama.MAPPING
    )
    adapters = {
        "lora_A": {"kernel": np.zeros((2, 16, 2))},
        "lora_B": {"kernel": np.zeros((2, 2, 16))},
    }
    base["layers"]["self_attn"]["o_proj"] |= adapters
    trainer, state = interop.import_run(tmp_path / "checkpoint-3", loss_fn, base, llama.MAPPING)
    state = advanced(trainer, state, BATCHES[6:12])
    interop.export_run(tmp_path / "checkpoint-6", trainer, state, tmp_path / "checkpoint-3")
    assert_at_step(tmp_path / "checkpoint-6", 6)
    resumed = example.train(adapted(), ROWS, tmp_path, tmp_path / "checkpoint-6", **RATE)
    assert_same_end(end, resumed, adapted().state_dict())


def test_adafactor_there_and_back(tmp_path):
    options = {"optim": "adafactor", "learning_rate": 1e-2}
    end = example.train(new_model(), ROWS, tmp_path / "unbroken", **options)
    original, back = tmp_path / "unbroken" / "checkpoint-3", tmp_path / "checkpoint-6"
    assert "optim.hf_adafactor(" in interop.trainer_source(original)
    example.through_jax(CONFIG, ROWS, original, back)
    assert_at_step(back, 6)
    resumed = example.train(new_model(), ROWS, tmp_path, back, **options)
    assert_same_end(end, resumed, new_model().state_dict())
