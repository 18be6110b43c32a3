"""A checkpoint folder of Hugging Face's `Trainer`, of a whole model or of PEFT adapters."""

import importlib
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from functrain import schedules
from functrain.interop._optimizer_parts import StateDict
from functrain.interop._order import Candidate, UnknownOrder, only_reading
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.folders import FolderRun, read_json, weight_files
from functrain.interop.runs.parts import Found, settings_in
from functrain.interop.runs.report import Fact
from functrain.interop.runs.saved_run import Progress, Recipe

_STATE, _ARGUMENTS = "trainer_state.json", "training_args.bin"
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


class TrainerRun(FolderRun):
    description = "a Hugging Face Trainer's checkpoint"
    step_is_exact = True

    def __init__(self, path: Path) -> None:
        names = (_STATE, _ARGUMENTS, "optimizer.pt", "scheduler.pt", "scaler.pt")
        files = [path / name for name in names if (path / name).exists()]
        super().__init__(path, files + weight_files(path))
        self.holds_adapters = any(name.startswith("adapter_model") for name in self.tree)
        self._dropped_prefix = ""
        for key in ("global_step", "max_steps"):
            if not isinstance(self.tree[_STATE].get(key), int):
                raise ValueError(f"{path / _STATE} must give {key} as a whole number")

    @classmethod
    def is_one(cls, folder: Path) -> bool:
        return (folder / _STATE).exists()

    def find_models(self) -> list[tuple[str, Found]]:
        return [("", found) for found in self.parts if found.kind == "weights"]  # shards of one

    def spell_like(self, is_known: Callable[[str], bool]) -> None:
        if self.holds_adapters and not any(map(is_known, self.weights())):
            self._dropped_prefix = _PEFT_PREFIX

    def name_of(self, name: str) -> str:
        if not self.holds_adapters:
            return name
        return _PEFT_INSERTS.sub("", name).removeprefix(self._dropped_prefix)

    def step(self) -> Fact:
        self.entry([_STATE])
        return Fact(self.tree[_STATE]["global_step"], _STATE)

    def total_steps(self, steps_per_epoch: int | None) -> int:
        return int(self.tree[_STATE]["max_steps"])

    def settings(self) -> Mapping[str, Any]:
        found = self.entry([_ARGUMENTS])
        return {} if found is None else settings_in(found.value)

    def trainer_options(self) -> dict[str, Fact]:
        arguments = self.settings()
        if not arguments:
            return {}
        dtype = "bfloat16" if arguments["bf16"] else "float16" if arguments["fp16"] else None
        options = {
            "max_grad_norm": max(arguments["max_grad_norm"] or 0, 0) or None,
            "accumulate": arguments["gradient_accumulation_steps"],
            "dtype": dtype,
            "advance_on_skip": not self.scalers,  # its scheduler waits where a scaler skips
        }
        return {name: Fact(value, _ARGUMENTS) for name, value in options.items()}

    def rule_name(self) -> str | None:
        return "adamw" if str(self.settings().get("optim")).startswith("adamw") else None

    def recipe(
        self, group: StateDict, scheduler: StateDict | None, steps_per_epoch: Callable[[], int]
    ) -> Recipe | None:
        arguments, total = self.settings(), self.tree[_STATE]["max_steps"]
        if not arguments or scheduler is None or "lr_lambdas" not in scheduler:
            return None
        # Before version 5 a share had an argument of its own.
        warmup = arguments["warmup_steps"] or arguments.get("warmup_ratio") or 0
        is_share = warmup < 1 or not arguments["warmup_steps"]
        warmup = math.ceil(total * warmup) if is_share else int(warmup)
        name, keywords = arguments["lr_scheduler_type"], arguments.get("lr_scheduler_kwargs") or {}
        if isinstance(keywords, str):
            keywords = json.loads(keywords)
        if name.startswith("constant"):
            keywords = {}
        rate = group["initial_lr"]
        call = Expression(schedules.from_transformers, name, rate, warmup, total, **keywords)
        return Recipe([call], f"{_ARGUMENTS} and {_STATE}")

    def candidates(self, is_buffer: Callable[[str], bool]) -> list[Candidate]:
        if self.has_model_order:
            return super().candidates(is_buffer)
        if isinstance(self._model, str):
            raise UnknownOrder(self._model)
        return [candidate._replace(group=None) for candidate in self._grouped(self._model)]

    def known_order(self) -> Fact | None:
        """`Trainer` makes one group of the parameters that decay, and one of the others."""
        if isinstance(self._model, str) or len(self.optimizers[0].value["param_groups"]) != 2:
            return None
        try:
            names = only_reading([self.optimizers[0].value], self._grouped(self._model), "")
        except UnknownOrder:
            return None  # the script made its own optimizer
        config = "adapter_config.json" if self.holds_adapters else "config.json"
        return Fact(names, f"{config}, through transformers")

    def advance(self, progress: Progress) -> None:
        state = self.tree[_STATE]
        if state["global_step"] and state.get("epoch"):
            state["epoch"] *= progress.now / state["global_step"]
        state["global_step"] = progress.now

    def _grouped(self, model: Any) -> list[Candidate]:
        trainer = importlib.import_module("transformers").Trainer
        decaying = set(trainer.get_decay_parameter_names(None, model))
        # Adapters say what trains. Of a whole model, the script may have frozen any part.
        return [
            Candidate(self.name_of(name), tuple(param.shape), 0 if name in decaying else 1)
            for name, param in model.named_parameters()
            if param.requires_grad or not self.holds_adapters
        ]

    @cached_property
    def _model(self) -> Any:
        """The run's model without its values, or the reason why it cannot be built."""
        try:
            with importlib.import_module("torch").device("meta"):
                return self._with_adapters() if self.holds_adapters else _empty_model(self.path)
        except (ImportError, OSError, ValueError, AttributeError, TypeError, KeyError) as error:
            reason = str(error).strip().partition("\n")[0].rstrip(".")
            return f"transformers cannot build its model here ({reason})"

    def _with_adapters(self) -> Any:
        peft = importlib.import_module("peft")
        saved = read_json(self.path / "adapter_config.json")
        if not saved.get("base_model_name_or_path"):
            raise ValueError("adapter_config.json names no base model")
        base = _empty_model(saved["base_model_name_or_path"], _PEFT_TASKS.get(saved["task_type"]))
        config = peft.PeftConfig.from_pretrained(str(self.path))
        config.inference_mode = False
        return peft.get_peft_model(base, config)


def _empty_model(source: Path | str, auto_class: str | None = None) -> Any:
    """From its configuration alone. Nothing is downloaded, and none of its own code is run."""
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
