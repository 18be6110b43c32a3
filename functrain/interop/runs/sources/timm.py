"""What timm's `CheckpointSaver` writes after an epoch. Its `args` hold the schedule."""

from collections.abc import Callable
from typing import Any

from functrain import ema, schedules
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.parts import Found
from functrain.interop.runs.rates import UnknownSchedule
from functrain.interop.runs.report import Fact
from functrain.interop.runs.saved_run import Recipe, SavedRun


class TimmRun(SavedRun):
    description = "timm's checkpoint"

    @classmethod
    def is_one(cls, run: SavedRun) -> bool:
        return all(run.entry([key]) for key in ("arch", "version", "epoch", "state_dict"))

    def epochs_done(self) -> tuple[int, ...]:
        return super().epochs_done()[:1]

    def trainer_options(self) -> dict[str, Fact]:
        self.entry(["args"])
        args, options = self.settings(), {}
        if "clip_grad" in args and (
            args.get("clip_mode", "norm") == "norm" or not args["clip_grad"]
        ):
            options["max_grad_norm"] = args["clip_grad"]
        if "grad_accum_steps" in args:
            options["accumulate"] = args["grad_accum_steps"]
        if "amp" in args:
            options["dtype"] = args.get("amp_dtype", "float16") if args["amp"] else None
        return {name: Fact(value, "args") for name, value in options.items()}

    def rule_name(self) -> str | None:
        name = self.settings().get("opt")
        return name if name in ("adam", "adamw") else None

    def recipe(
        self, group: StateDict, scheduler: StateDict | None, steps_per_epoch: Callable[[], int]
    ) -> Recipe | None:
        """As `timm.scheduler.create_scheduler` makes it, with that function's defaults."""
        args = self.settings()
        name = args.get("sched")
        if scheduler is not None or name not in ("cosine", "step", "multistep", "poly", "tanh"):
            return None
        if args.get("lr_noise") is not None:
            raise UnknownSchedule(group, "lr_noise draws from torch's random generator")
        counts_epochs = not args.get("sched_on_updates", False)
        unit = 1 if counts_epochs else steps_per_epoch()
        options: dict[str, Any] = {
            "warmup_t": args.get("warmup_epochs", 5) * unit,
            "warmup_lr_init": args.get("warmup_lr", 1e-5),
            "warmup_prefix": args.get("warmup_prefix", False),
        }
        decay_rate = args.get("decay_rate", 0.1)
        if name == "step":
            length = args.get("decay_epochs", 30)
            options |= {"decay_t": (90 if length is None else length) * unit}
            options |= {"decay_rate": decay_rate}
        elif name == "multistep":
            milestones = [epoch * unit for epoch in args.get("decay_milestones", [30, 60])]
            options |= {"decay_t": milestones, "decay_rate": decay_rate}
        else:
            options |= {
                "t_initial": args.get("epochs", 100) * unit,
                "lr_min": args.get("min_lr", 0.0),
                "cycle_mul": args.get("lr_cycle_mul", 1.0),
                "cycle_decay": args.get("lr_cycle_decay", 0.1),
                "cycle_limit": args.get("lr_cycle_limit", 1),
            }
        if name in ("cosine", "poly"):
            options["k_decay"] = args.get("lr_k_decay", 1.0)
        if name == "poly":
            options["power"] = decay_rate
        call = Expression(schedules.from_timm, name, group["initial_lr"], **options)
        return Recipe([call], "args", counts_epochs)

    def average_decay(self, average: Found, steps_per_epoch: Callable[[], int]) -> Fact | None:
        args = self.settings()
        if "model_ema_decay" not in args:
            return None
        warmup = {"warmup": "power"} if args.get("model_ema_warmup") else {}
        return Fact(Expression(ema.decay_schedule, args["model_ema_decay"], **warmup), "args")
