"""A run of Hugging Face's Trainer, with a JAX model whose layers are stacked and packed."""

import copy
import dataclasses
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
from functrain import cli, interop, optim
from functrain.interop.runs.sources import training_arguments
from functrain.interop.runs.sources.transformers import STATE
from parity_tests.helpers import llama_run
from parity_tests.helpers.tiny_run import PLAIN, advanced, asked, assert_at_step, assert_same_end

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
ROWS = torch.randint(32, (36, llama_run.LENGTH), generator=torch.Generator().manual_seed(0))
BATCHES = ROWS.numpy().reshape(-1, llama_run.BATCH, llama_run.LENGTH)
LOSS = functools.partial(llama.loss, CONFIG)
RATE = {"learning_rate": 1e-2, "adam_epsilon": 1e-5}


def new_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(CONFIG)


def imported(folder, **keywords):
    return interop.import_run(
        folder, LOSS, llama.template(CONFIG), llama.MAPPING, **llama_run.WINDOWS, **keywords
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    return folder / "checkpoint-3", llama_run.train(new_model(), ROWS, folder, **RATE)


def test_there_and_back(unbroken, tmp_path, capsys):
    original, end = unbroken
    llama_run.through_jax(CONFIG, ROWS, original, tmp_path / "checkpoint-6")
    assert_at_step(tmp_path / "checkpoint-6", 6)
    resumed = llama_run.train(new_model(), ROWS, tmp_path, tmp_path / "checkpoint-6", **RATE)
    assert_same_end(end, resumed, new_model().state_dict())
    folders = original, tmp_path / "checkpoint-6"
    names = [sorted(file.name for file in one.glob("[!.]*")) for one in folders]
    assert names[0] == names[1]
    printed = capsys.readouterr().out
    for fact in (
        "config.json, through transformers",
        "from_transformers('cosine'",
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
    monkeypatch.setitem(sys.modules, "transformers.modeling_utils", None)
    with pytest.raises(
        ValueError, match=r"(?s)cannot\s+build\s+its\s+model.*print\(\[name for group"
    ):
        imported(unbroken[0])
    trainer, state = imported(unbroken[0], order=model)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert (
        cli.main(["port", str(unbroken[0]), "--reduce", "mean", "--batches-per-epoch", "18"]) == 0
    )
    monkeypatch.undo()
    source = capsys.readouterr().out
    exec(source, namespace := {"loss_fn": LOSS})
    assert all(text in source for text in ("max_grad_norm=1.0", "accumulate=2", "model.norm.*"))
    assert namespace["optimizer"].next_lr(state.opt_state) == trainer.optimizer.next_lr(
        state.opt_state
    )


def test_keywords_win_over_the_file(unbroken):
    with pytest.warns(UserWarning, match="weight_decay is 0.1 there and 0.01 here"):
        trainer, state = imported(
            unbroken[0], optimizer=optim.adamw(1e-3), microbatches=2, max_grad_norm=None
        )
    assert (trainer.settings.microbatches, trainer.settings.accumulate) == (2, 2)
    assert int(advanced(trainer, state, BATCHES[:2]).step) == 4


def test_half_precision_and_a_share_of_warm_up(tmp_path):
    llama_run.train(new_model(), ROWS, tmp_path, bf16=True, warmup_steps=0.5, max_steps=8, **RATE)
    source = interop.trainer_source(tmp_path / "checkpoint-3", **llama_run.WINDOWS)
    assert all(text in source for text in ("dtype=jnp.bfloat16", "autocast=True", "0.01, 4, 8)"))
    trainer, state = imported(tmp_path / "checkpoint-3")
    assert "bf16" in str(jax.make_jaxpr(trainer.step)(state, BATCHES[0]))


def test_an_export_leaves_the_output_folder_and_an_open_window_alone(unbroken, tmp_path):
    trainer, state = imported(unbroken[0])
    output = shutil.copytree(unbroken[0], tmp_path / "out")  # as after save_model and save_state
    before = {file: file.read_bytes() for file in output.iterdir()}
    with pytest.raises(FileExistsError, match="is in use, and no export wrote it"):
        interop.export_run(output, trainer, state, unbroken[0])
    assert {file: file.read_bytes() for file in output.iterdir()} == before
    with pytest.raises(ValueError, match="window of accumulate is open"):
        interop.export_run(
            tmp_path / "a", trainer, advanced(trainer, state, BATCHES[:1]), unbroken[0]
        )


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

    end = llama_run.train(adapted(), ROWS, tmp_path, **RATE)
    base = interop.import_weights(
        interop.load(tmp_path / "base"), llama.template(CONFIG), llama.MAPPING
    )
    adapters = {
        "lora_A": {"kernel": np.zeros((2, 16, 2))},
        "lora_B": {"kernel": np.zeros((2, 2, 16))},
    }
    base["layers"]["self_attn"]["o_proj"] |= adapters
    trainer, state = interop.import_run(
        tmp_path / "checkpoint-3", loss_fn, base, llama.MAPPING, **llama_run.WINDOWS
    )
    state = advanced(trainer, state, BATCHES[6:12])
    interop.export_run(tmp_path / "checkpoint-6", trainer, state, tmp_path / "checkpoint-3")
    assert_at_step(tmp_path / "checkpoint-6", 6)
    resumed = llama_run.train(adapted(), ROWS, tmp_path, tmp_path / "checkpoint-6", **RATE)
    assert_same_end(end, resumed, adapted().state_dict())


def test_adafactor_there_and_back(tmp_path):
    options = {"optim": "adafactor", "learning_rate": 1e-2}
    end = llama_run.train(new_model(), ROWS, tmp_path / "unbroken", **options)
    original, back = tmp_path / "unbroken" / "checkpoint-3", tmp_path / "checkpoint-6"
    assert "optim.hf_adafactor(" in interop.trainer_source(original, **llama_run.WINDOWS)
    llama_run.through_jax(CONFIG, ROWS, original, back)
    assert_at_step(back, 6)
    resumed = llama_run.train(new_model(), ROWS, tmp_path, back, **options)
    assert_same_end(end, resumed, new_model().state_dict())


def test_every_argument_is_used_harmless_or_asked_about():
    fields = {field.name for field in dataclasses.fields(transformers.Seq2SeqTrainingArguments)}
    kinds = [*training_arguments.USED, *training_arguments.HARMLESS, *training_arguments.ASKED]
    assert len(set(kinds)) == len(kinds)
    assert fields - set(kinds) == set()


def test_what_the_trainer_cannot_take_over_is_confirmed(unbroken, tmp_path):
    folder = shutil.copytree(unbroken[0], tmp_path / "run")
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    changes = {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5, "from_the_future": False}
    vars(arguments).update(changes)
    torch.save(arguments, folder / "training_args.bin")
    with pytest.raises(interop.MissingFacts) as error:
        imported(folder)
    assert sorted(eval(error.value.questions["ignore"].likely)) == sorted(changes)
    assert int(imported(folder, ignore=list(changes))[1].step) == 3


def one_step_folder(model, row, folder, **arguments):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, save_steps=1, use_cpu=True, disable_tqdm=True, **arguments
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[row] * 8)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def test_weights_in_bfloat16_are_asked_about(tmp_path):
    row = {"input_ids": ROWS[0], "labels": ROWS[0]}
    one_step_folder(new_model().bfloat16(), row, tmp_path).train()
    arguments = tmp_path / "checkpoint-1", LOSS, llama.template(CONFIG), llama.MAPPING
    assert asked(interop.import_run, *arguments) == {"dtype"}
    settings = interop.import_run(*arguments, dtype="bfloat16")[0].settings
    assert (settings.dtype, settings.autocast) == ("bfloat16", False)


SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 32, "num_key_value_heads": 2}
VISION = SIZES | {"image_size": 4, "patch_size": 2}
PIXELS, TOKENS = {"pixel_values": torch.ones(3, 4, 4)}, {"input_ids": ROWS[0], "labels": ROWS[0]}
SAVED_UNDER_OTHER_NAMES = {
    "ViTForImageClassification": (VISION, PIXELS | {"labels": 1}),
    "GPTNeoXForCausalLM": (SIZES | {"vocab_size": 32}, TOKENS),
    "MixtralForCausalLM": (TEXT | {"num_local_experts": 3}, TOKENS),
    "LlavaForConditionalGeneration": ({"text_config": TEXT, "vision_config": VISION}, TOKENS),
}


@pytest.mark.parametrize("name", SAVED_UNDER_OTHER_NAMES)
def test_a_model_that_is_saved_under_other_names(tmp_path, name):
    kind, (sizes, row) = getattr(transformers, name), SAVED_UNDER_OTHER_NAMES[name]
    model = kind(kind.config_class(**copy.deepcopy(sizes)))
    original = one_step_folder(model, row, tmp_path)
    original.train()
    folder, back = tmp_path / "checkpoint-2", tmp_path / "back"
    params = {key: param.detach().numpy() for key, param in model.named_parameters()}
    assert interop.load(folder).keys() != model.state_dict().keys()

    trainer, state = interop.import_run(folder, None, jax.eval_shape(lambda: params))
    moments = optim.read_state(trainer.optimizer, state.opt_state, state.params)
    for key, param in model.named_parameters():
        np.testing.assert_array_equal(state.params[key], params[key])
        if theirs := original.optimizer.state.get(param):
            np.testing.assert_array_equal(moments[key]["exp_avg"], theirs["exp_avg"])

    moved = jax.tree.map(lambda leaf: leaf + 1, state.params)
    interop.export_run(back, trainer, state._replace(params=moved), folder)
    resumed = one_step_folder(kind(model.config), row, tmp_path / "resumed")
    resumed.train(str(back))  # the run is at its end, so this only loads
    for loaded in (resumed.model, kind.from_pretrained(back)):
        for key, param in loaded.named_parameters():
            np.testing.assert_array_equal(param.detach(), moved[key])


@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize("of_trainer", [True, False])
def test_a_folder_that_accelerate_wrote_for_fsdp(tmp_path, kind, of_trainer):
    fsdp = pytest.importorskip("accelerate.utils")
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT))
    original = one_step_folder(model, TOKENS, tmp_path)
    original.train()
    folder, back = tmp_path / "checkpoint-2", tmp_path / "back"
    for name in ["optimizer.pt"] + ["trainer_state.json", "model.safetensors"] * (not of_trainer):
        (folder / name).unlink()
    plugin = fsdp.FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
    plugin_and_model = plugin, original.accelerator, model
    fsdp.save_fsdp_model(*plugin_and_model, folder)
    fsdp.save_fsdp_optimizer(*plugin_and_model[:2], original.optimizer, model, folder)

    params = {key: param.detach().numpy().copy() for key, param in model.named_parameters()}
    facts = {} if of_trainer else PLAIN | {"schedule": 0.0}
    trainer, state = interop.import_run(folder, None, params, **facts)
    assert int(state.step) == 2
    moved = jax.tree.map(lambda leaf: leaf + 1, state.params)
    interop.export_run(back, trainer, state._replace(params=moved), folder)
    fsdp.load_fsdp_model(*plugin_and_model, back)
    fsdp.load_fsdp_optimizer(*plugin_and_model[:2], original.optimizer, model, back)
    for key, param in model.named_parameters():
        np.testing.assert_array_equal(param.detach(), params[key] + 1)
    if of_trainer:
        np.testing.assert_array_equal(interop.load(back)["lm_head.weight"], moved["lm_head.weight"])


def test_an_export_moves_the_epoch_s_fraction(tmp_path):
    arguments = {"gradient_accumulation_steps": 4, "per_device_train_batch_size": 1}
    original = one_step_folder(new_model(), TOKENS, tmp_path, **arguments)
    original.train_dataset, original.args.max_steps = [TOKENS] * 10, 7
    original.train()
    folder = tmp_path / "checkpoint-2"
    trainer, state = interop.import_run(
        folder, LOSS, llama.template(CONFIG), llama.MAPPING, reduce="mean"
    )
    assert trainer.settings.batches_per_epoch == 10
    interop.export_run(tmp_path / "back", trainer, state._replace(step=state.step + 5), folder)
    theirs, ours = (
        json.loads((tmp_path / name / STATE).read_text()) for name in ("checkpoint-7", "back")
    )
    assert ours["epoch"] == pytest.approx(theirs["epoch"])
