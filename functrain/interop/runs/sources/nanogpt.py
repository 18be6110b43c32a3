"""nanoGPT's `ckpt.pt`, whose loop sets the rate by hand from the saved `config`."""

from collections.abc import Callable

from functrain import schedules
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.report import Fact
from functrain.interop.runs.saved_run import Recipe, SavedRun


class NanoGptRun(SavedRun):
    description = "nanoGPT's checkpoint"
    step_is_exact = True

    @classmethod
    def is_one(cls, run: SavedRun) -> bool:
        needed = {"learning_rate", "warmup_iters", "lr_decay_iters", "min_lr"}
        return run.entry(["iter_num"]) is not None and needed <= run.settings().keys()

    def trainer_options(self) -> dict[str, Fact]:
        self.entry(["config"])
        config, options = self.settings(), {}
        if "grad_clip" in config:
            options["max_grad_norm"] = config["grad_clip"] or None
        if "gradient_accumulation_steps" in config:
            options["accumulate"] = config["gradient_accumulation_steps"]
        if "dtype" in config:
            uses_autocast = "cuda" in config.get("device", "") and config["dtype"] != "float32"
            options["dtype"] = config["dtype"] if uses_autocast else None
        return {name: Fact(value, "config") for name, value in options.items()}

    def rule_name(self) -> str:
        return "adamw"

    def recipe(
        self, group: StateDict, scheduler: StateDict | None, steps_per_epoch: Callable[[], int]
    ) -> Recipe | None:
        config = self.settings()
        if scheduler is not None or not config.get("decay_lr", True):
            return None
        peak, warmup = config["learning_rate"], config["warmup_iters"]
        length, floor = config["lr_decay_iters"] - warmup, config["min_lr"] / peak
        falling = Expression(schedules.warmup_cosine, peak, 0, length, min_ratio=floor)
        risings = [
            Expression(schedules.linear_warmup, peak, warmup + 1),
            Expression(schedules.linear_warmup_decay, peak, warmup, warmup),  # in older versions
        ]
        calls = [Expression(schedules.sequential_lr, [one, falling], [warmup]) for one in risings]
        return Recipe(calls, "config")
