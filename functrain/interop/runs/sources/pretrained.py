"""What transformers and PEFT know about the model of a `Trainer`'s folder: its names and order."""

import copy
import functools
import importlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from functrain._core.leaves import is_instance
from functrain._core.tensors import on_host
from functrain._io.files import AnyPath, local_copy
from functrain._io.streaming import Deferred
from functrain.interop._order import Candidate, UnknownOrder, only_reading
from functrain.interop._tensors import to_torch
from functrain.interop.files.folders import INDEX_SUFFIX
from functrain.interop.runs.sources.files import read_json
from functrain.interop.runs.torch_run import Entry, TorchRun

_PEFT_PREFIX = "base_model.model."
# What a live PEFT model has in its names, and its file has not.
_PEFT_INSERTS = re.compile(r"\.(modules_to_save\.default|default|base_layer)(?=\.|$)")
_PEFT_TASKS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def describe_model(run: TorchRun, folder: AnyPath, module: Any) -> None:
    has_adapters = any(name.startswith("adapter_model") for name in run.tree)
    if has_adapters:
        run.spellings = [_as_saved, lambda name: _as_saved(name).removeprefix(_PEFT_PREFIX)]
    is_theirs = is_instance(module, "peft", "PeftModel")
    is_theirs |= is_instance(module, "transformers.modeling_utils", "PreTrainedModel")
    with local_copy(folder, only=("config.json", "adapter_config.json")) as configs:
        try:
            model = module if is_theirs else _without_values(configs, has_adapters)
        except (ImportError, OSError, ValueError, AttributeError, TypeError, KeyError) as error:
            if run.parameters is not None:
                reason = str(error).strip().partition("\n")[0].rstrip(".")
                run.parameters = f"transformers cannot build its model here ({reason})"
            return
    if has_adapters:
        live = {_as_saved(name): name for name in model.state_dict()}
        run.spellings.append(lambda name: live.get(_as_saved(name), name))
    else:
        _give_the_module_s_names(run, model)

    # `Trainer` makes one group of the parameters that decay, and one of the others.
    trainer = importlib.import_module("transformers").Trainer
    decaying, grouped = set(trainer.get_decay_parameter_names(None, model)), []
    for name, param in model.named_parameters():
        # Adapters say what trains. Of a whole model, the script may have frozen any part.
        if param.requires_grad or not has_adapters:
            grouped.append(Candidate(name, tuple(param.shape), 0 if name in decaying else 1))
    run.parameters = [candidate._replace(group=None) for candidate in grouped]
    optimizer = run.all("optimizer")[0].value
    if len(optimizer["param_groups"]) == 2:
        try:
            order = only_reading([optimizer], grouped, "")
        except UnknownOrder:
            return  # the script made its own optimizer
        config = "adapter_config.json" if has_adapters else "config.json"
        run.prove(f"{config}, through transformers", order=order, frozen_tensors=())


def _as_saved(name: str) -> str:
    return _PEFT_INSERTS.sub("", name)


def _without_values(folder: Path, has_adapters: bool) -> Any:
    with importlib.import_module("torch").device("meta"):
        if not has_adapters:
            return _from_config(folder)
        peft, saved = importlib.import_module("peft"), read_json(folder / "adapter_config.json")
        if not saved.get("base_model_name_or_path"):
            raise ValueError("adapter_config.json names no base model")
        base = _from_config(saved["base_model_name_or_path"], _PEFT_TASKS.get(saved["task_type"]))
        config = peft.PeftConfig.from_pretrained(str(folder))
        config.inference_mode = False
        return peft.get_peft_model(base, config)


def _from_config(source: Path | str, auto_class: str | None = None) -> Any:
    """Nothing is downloaded, and none of the model's own code is run."""
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(
        source, local_files_only=True, trust_remote_code=False
    )
    if auto_class is not None:
        return getattr(transformers, auto_class).from_config(config, trust_remote_code=False)
    model_class = getattr(transformers, config.architectures[0])
    if not issubclass(model_class, transformers.PreTrainedModel):
        raise ValueError(f"{config.architectures[0]} is no model")
    return model_class(config)


def _give_the_module_s_names(run: TorchRun, model: Any) -> None:
    """transformers 5 saves some models under older names, and splits their fused experts.

    An export keeps the module's names. `from_pretrained` loads either kind, but a `Trainer` that
    resumes loads only these.
    """
    entries = [entry for entry in run.all("weights") if "_fsdp" not in entry.place]
    saved = {key: tensor for entry in entries for key, tensor in entry.value.items()}
    if saved.keys() <= model.state_dict().keys():
        return
    weights = _converted(saved, model)
    for entry in run.entries.copy():
        if entry in entries or entry.place.endswith(INDEX_SUFFIX):
            run.entries.remove(entry)
            del run.tree[entry.key]
    run.tree["model.safetensors"] = weights
    run.entries.append(Entry("weights", ("model.safetensors",), run.tree))


def _converted(saved: Mapping[str, Any], model: Any) -> dict[str, Any]:
    """By transformers' own transforms. A tensor that is joined or split is made when it is used."""
    torch, loading = map(importlib.import_module, ("torch", "transformers.core_model_loading"))
    conversions = importlib.import_module("transformers.conversion_mapping")
    transforms, own = conversions.get_model_conversion_mapping(model), model.state_dict()
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    converter_of = {pattern: one for one in converters for pattern in one.source_patterns}

    weights, sources = {}, dict[str, list[tuple[str, str]]]()
    for key in sorted(saved, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, own
        )
        if name not in own or pattern is None:
            weights[name if name in own else key] = saved[key]
        else:
            sources.setdefault(name, []).append((key, pattern))

    def convert(name: str, tensors: Sequence[Any]) -> dict[str, Any]:
        converter = copy.deepcopy(converter_of[sources[name][0][1]])
        for (key, pattern), tensor in zip(sources[name], tensors, strict=True):
            converter.add_tensor(name, key, pattern, tensor)
        results = converter.convert(name, model=model, config=model.config).items()
        return {target: one[0] if isinstance(one, list) else one for target, one in results}

    def values(name: str, target: str) -> Any:
        return on_host(convert(name, [to_torch(saved[key]) for key, _ in sources[name]])[target])

    for name, keys in sources.items():
        shapes = [torch.empty(saved[key].shape, device="meta") for key, _ in keys]
        for target, tensor in convert(name, shapes).items():
            make = functools.partial(values, name, target)
            weights[target] = Deferred(tensor.shape, saved[keys[0][0]].dtype, make)
    return weights
