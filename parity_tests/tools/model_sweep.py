"""Convert tiny versions of transformers' models and of timm's families, and count the outcomes.

    python -m parity_tests.tools.model_sweep out/sweep.jsonl [--minutes 30] [names...]

Models come in a seeded order, so a run that is cut short is a random sample. A second run goes on
where the first stopped. Each model is built from its configuration alone, in a process of its own.
"""

import argparse
import collections
import contextlib
import gc
import json
import logging
import multiprocessing
import os
import random
import re
import resource
import sys
import time
import traceback
import types
import warnings
from fnmatch import fnmatch
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
# Tiny programs compile in under half the time. XLA's passes are the same.
os.environ["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false --xla_backend_optimization_level=0"
# torchvision's usual build fails in this module beside a torch without CUDA.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("_meta_registrations")

import timm
import torch
import transformers
from tqdm import tqdm
from transformers.models.auto import modeling_auto

from functrain import models
from functrain.models._errors import MismatchError
from functrain.models._torch import tracing

CPU_SECONDS = 150
MOST_PARAMETERS = 30_000_000
TASKS = {
    "ImageClassification": modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "Seq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "MaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
TINY = {
    r"(n|num)_(\w+_)?layers?|(en|de)coder_layers": 2,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embedding_size|word_embed_proj_dim|d_embed": 32,
    r"\w*intermediate_size\w*|\w*ffn_dim|d_ff|n_inner|d_inner|dff": 48,
    r"hidden_dim|\w*ffn_hidden_size": 48,
    r"\w*(attention|key_value|kv)_heads|(n|num)_heads?": 2,
    r"head_dim|d_kv|d_head|v_head_dim|kv_channels|qk_head_dim|\w+_lora_rank": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim": 8,
    r"(n|num|moe_num)_(local_|routed_)?experts": 4,
    r"num_experts_per_tok\w*|moe_topk|moe_k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace": 1,
    r"\w*vocab_size\w*": 99,
    r"\w+_token_(id|index)|(bos|eos|pad|unk|mask)_index": 1,
    r"image_size": 64,
    r"window_size": 2,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads|(mamba_)?chunk_size": 4,
    r"mamba_d_head|mamba_head_?dim|(mamba_d_|ssm_)?state(_size)?": 16,
    r"attn_layer_period|expert_layer_period": 2,
    r"attn_layer_offset|n_groups|mamba_n_groups": 1,
}
NEVER_UNSET = r"head_dim|num_key_value_heads|vocab_size|num_experts_per_tok|n_\w+_experts"
DERIVED = ("stage_names", "out_features", "out_indices", "attention_hidden_size", "qk_head_dim")
# What the rules above cannot find.
SPECIAL = {
    "mamba2": {"num_heads": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "xmod": {"default_language": "en_XX"},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.2, "hidden_dim": 128},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 32},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3},
    "hrm_text": {"use_cache": False},
    "esm": {"pad_token_id": 1},
}
SMALL_NAMES = "test_ atto femto pico nano xxs xxt 050 18 _xs tiny _t b0 n0 small _s 26 50 base"


def every_name():
    """One task for each of transformers' types, and each of timm's files."""
    tasks = {}
    for task, kinds in TASKS.items():
        for kind in kinds:
            tasks.setdefault(kind, task)
    names = [f"{task}/{kind}" for kind, task in tasks.items()]
    names += [f"timm/{family}" for family in timm.list_modules()]
    return random.Random(0).sample(sorted(names), len(names))


def shrunk(options):
    tiny, depth = {}, options.get("num_hidden_layers")
    for name, value in options.items():
        limits = [size for pattern, size in TINY.items() if re.fullmatch(pattern, name)]
        if name == "per_layer_config":
            value = {layer: own for layer, own in (value or {}).items() if int(layer) < 2}
        elif isinstance(value, dict) and "model_type" in value:
            value = shrunk(value)
        elif type(value) is int:
            value = min([value, *limits])
        elif value is None and re.fullmatch(NEVER_UNSET, name):
            value = min(limits, default=1)
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list):
            value = (list(dict.fromkeys(value)) * 2)[:2]
        elif name == "depths" and isinstance(value, list | tuple):
            value = [min(count, 2) if type(count) is int else count for count in value]
        elif isinstance(value, list | tuple) and (len(value) == depth or name == "image_size"):
            value = [min([each, *limits]) for each in value[:2]]
        if name not in DERIVED:
            tiny[name] = value
    if tiny.get("qk_rope_head_dim") and "head_dim" in tiny:
        tiny["head_dim"] = tiny["qk_rope_head_dim"]
    if tiny.get("is_encoder_decoder"):
        tiny["decoder_start_token_id"] = 1
    return tiny | SPECIAL.get(tiny.get("model_type"), {})


def of_transformers(task, kind):
    usual = transformers.AutoConfig.for_model(kind)
    config = type(usual).from_dict(shrunk(usual.to_dict()))
    config.architectures = config.architectures or []
    auto = getattr(transformers, f"AutoModelFor{task}")
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is still large")
    if task == "ImageClassification":
        size = getattr(getattr(config, "vision_config", config), "image_size", 64)
        size = size or 64
        images = torch.randn(3, 3, *(size if isinstance(size, list | tuple) else (size, size)))
        return auto.from_config(config), {"pixel_values": images, "labels": torch.tensor([0, 1, 1])}
    ids = torch.randint(3, 20, (3, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6], [8]])).long()
    return auto.from_config(config), {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.clone(),
    }


def of_timm(family):
    def rank(name):
        hints = [index for index, hint in enumerate(SMALL_NAMES.split()) if hint in name]
        return min(hints, default=99), len(name)

    name = min(timm.list_models(module=family), key=rank)
    usual = timm.get_pretrained_cfg(name).input_size[-1]
    for size, options in ((64, {"img_size": 64}), (64, {}), (usual, {})):
        with contextlib.suppress(Exception):
            return runnable(shallow(timm.create_model(name, num_classes=5, **options)), size)
    with contextlib.suppress(Exception):  # its blocks are not alike after all
        return runnable(timm.create_model(name, num_classes=5), 64)
    return runnable(timm.create_model(name, num_classes=5), usual)


def shallow(module):
    for part in list(module.modules()):  # two of each run of like blocks are enough
        if isinstance(part, torch.nn.Sequential | torch.nn.ModuleList):
            while len(part) > 2 and len(set(map(shapes, list(part)[-2:]))) == 1:
                delattr(part, list(part._modules)[-1])
    return module


def runnable(module, size):
    inputs = {"x": torch.randn(3, 3, size, size)}
    module(**inputs)
    return module, inputs


def shapes(module):
    return type(module), *(parameter.shape for parameter in module.parameters())


def outcome_of(name):
    source, kind = name.split("/")
    torch.manual_seed(0)
    try:
        module, inputs = of_timm(kind) if source == "timm" else of_transformers(source, kind)
        module.train()(**inputs)
    except Exception as error:
        return "does not run in torch", repr(error)
    try:
        models.from_torch(module, inputs)
    except MismatchError as error:
        return "stopped by the check", str(error)
    except models.ConversionError as error:
        return "refused" if exports(module, inputs) else "refused, as by torch.export", str(error)
    except Exception as error:
        return "crashed", "".join(traceback.format_exception(error, limit=-4))
    return "converts", ""


def exports(module, inputs):
    if hasattr(module, "config"):
        module.config.use_cache = False  # torch.export cannot return a cache
    try:
        torch.export.export(module, (), inputs)
    except Exception:
        return False
    return True


def work(name, connection):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    connection.send((*outcome_of(name), time.process_time()))


def run(name):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(name, sender))
    process.start()
    sender.close()
    outcome, detail, seconds = "out of time", "", CPU_SECONDS
    with contextlib.suppress(EOFError):
        if receiver.poll(5 * CPU_SECONDS):  # a process that hangs uses no processor time
            outcome, detail, seconds = receiver.recv()
    process.kill()
    process.join()
    return {"name": name, "outcome": outcome, "seconds": round(seconds), "detail": detail[-1500:]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("names", nargs="*", help="patterns, such as '*LM/*' or timm/resnet")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="when to stop")
    arguments = parser.parse_intermixed_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    # Imports are made once for all. This starts no JAX backend, which would not survive a fork.
    models.from_torch(torch.nn.ReLU(), torch.ones(2), check=False)
    module, inputs = of_transformers("CausalLM", "llama")
    tracing.trace(module, inputs, True, {}, [])
    gc.freeze()

    arguments.results.touch()
    rows = list(map(json.loads, arguments.results.read_text().splitlines()))
    patterns, done = arguments.names or ["*"], {row["name"] for row in rows}
    names = [name for name in every_name() if any(fnmatch(name, each) for each in patterns)]
    deadline = time.monotonic() + 60 * arguments.minutes
    for name in tqdm([name for name in names if name not in done], disable=None):
        if time.monotonic() > deadline:
            break
        rows.append(run(name))
        with arguments.results.open("a") as file:
            print(json.dumps(rows[-1]), file=file)
    for group in ("*LM/*", "Image*", "timm/*"):
        outcomes = [row["outcome"] for row in rows if fnmatch(row["name"], group)]
        total = sum(fnmatch(name, group) for name in every_name())
        print(f"{group}: {len(outcomes)} of {total}", dict(collections.Counter(outcomes)))


if __name__ == "__main__":
    main()
