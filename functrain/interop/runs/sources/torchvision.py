"""What torchvision's reference scripts write after an epoch."""

from collections.abc import Callable

from functrain import ema
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.parts import Found
from functrain.interop.runs.report import Fact
from functrain.interop.runs.saved_run import SavedRun


class TorchvisionRun(SavedRun):
    description = "a torchvision reference script's checkpoint"

    @classmethod
    def is_one(cls, run: SavedRun) -> bool:
        keys = ("model", "optimizer", "lr_scheduler", "epoch", "args")
        has_its_args = not {"lr_warmup_epochs", "model_ema_steps"}.isdisjoint(run.settings())
        return has_its_args and all(run.entry([key]) for key in keys)

    def epochs_done(self) -> tuple[int, ...]:
        return super().epochs_done()[:1]

    def trainer_options(self) -> dict[str, Fact]:
        self.entry(["args"])
        args, options = self.settings(), {"accumulate": Fact(1, "the script")}
        if "clip_grad_norm" in args:
            options["max_grad_norm"] = Fact(args["clip_grad_norm"], "args")
        if "amp" in args:
            options["dtype"] = Fact("float16" if args["amp"] else None, "args")
        return options

    def rule_name(self) -> str | None:
        return "adamw" if self.settings().get("opt") == "adamw" else None

    def average_decay(self, average: Found, steps_per_epoch: Callable[[], int]) -> Fact | None:
        """The script scales its decay to the run, and starts the average anew during warm-up."""
        args = self.settings()
        if not {"model_ema_decay", "model_ema_steps", "batch_size", "epochs"} <= args.keys():
            return None
        every = args["model_ema_steps"]
        if steps_per_epoch() % every:
            return None  # it counts these steps from each epoch's start, and we from the run's
        scale = args.get("world_size", 1) * args["batch_size"] * every / args["epochs"]
        decay = 1 - min(1.0, (1 - args["model_ema_decay"]) * scale)
        start = args.get("lr_warmup_epochs", 0) * steps_per_epoch()
        return Fact(Expression(ema.decay_schedule, decay, start=start, every=every), "args")
