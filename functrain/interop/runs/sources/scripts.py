"""Known training scripts, whose saved arguments tell what their loops do."""

import functools
from collections.abc import Mapping
from typing import Any

from functrain import ema, schedules
from functrain.interop._optimizer_parts import StateDict
from functrain.interop.classes.expression import Expression
from functrain.interop.runs.questions import Question
from functrain.interop.runs.torch_run import (
    Entry,
    EpochLength,
    Fact,
    Recipe,
    TorchRun,
    UnknownSchedule,
)

Arguments = Mapping[str, Any]


def recognize(run: TorchRun) -> None:
    keys, args = {entry.place for entry in run.entries}, run.settings()
    if "iter_num" in keys and {"learning_rate", "warmup_iters", "lr_decay_iters"} <= args.keys():
        _nanogpt(run, args)
    elif {"arch", "version", "epoch", "state_dict"} <= keys:
        _timm(run, args)
    elif {"model", "lr_scheduler", "epoch"} <= keys and args.keys() & _OF_TORCHVISION:
        _torchvision(run, args)


_OF_TORCHVISION = {"lr_warmup_epochs", "model_ema_steps"}


def _name_rule(run: TorchRun, name: object) -> None:
    """Before torch 2.6, the states of Adam and AdamW looked the same."""
    for optimizer in run.all("optimizer"):
        if name in ("adam", "adamw"):
            optimizer.rule = str(name)


def _nanogpt(run: TorchRun, config: Arguments) -> None:
    run.description = "nanoGPT's checkpoint"
    run.prove("iter_num", step=int(run.tree["iter_num"]))
    if "grad_clip" in config:
        run.prove("config", max_grad_norm=config["grad_clip"] or None)
    if "gradient_accumulation_steps" in config:
        run.prove("config", accumulate=config["gradient_accumulation_steps"])
    if "dtype" in config:
        uses_autocast = "cuda" in config.get("device", "") and config["dtype"] != "float32"
        run.prove("config", dtype=config["dtype"] if uses_autocast else None, autocast=True)
    if config.get("decay_lr", True):
        run.recipe = functools.partial(_nanogpt_schedule, config)
    else:
        run.prove("config", constant_rate=True)
    _name_rule(run, "adamw")


def _nanogpt_schedule(
    config: Arguments, group: StateDict, scheduler: StateDict | None, steps_per_epoch: EpochLength
) -> Recipe | None:
    if scheduler is not None or "min_lr" not in config:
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


def _timm(run: TorchRun, args: Arguments) -> None:
    run.description = "timm's checkpoint"
    run.mark("harmless", "saver")
    if "metric" in run.tree:  # a recovery file, from mid-epoch, has none
        run.prove("epoch", epochs_done=int(run.tree["epoch"]) + 1)
    else:
        run.doubts["step"] = Question(
            "with the number of updates so far, since the file may be from mid-epoch."
        )
    mode = args.get("clip_mode", "norm")
    if "clip_grad" in args and (mode == "norm" or not args["clip_grad"]):
        run.prove("args", max_grad_norm=args["clip_grad"])
    elif "clip_grad" in args:
        run.doubts["max_grad_norm"] = Question(
            f"as None, to confirm that you deal with the run's clip_mode={mode!r} yourself: the "
            "trainer clips only by the norm. You can clip in an optimizer= of your own."
        )
    if "grad_accum_steps" in args:
        run.prove("args", accumulate=args["grad_accum_steps"], reduce="mean")
    if "amp" in args:
        dtype = args.get("amp_dtype", "float16") if args["amp"] else None
        run.prove("args", dtype=dtype, autocast=True)
    if args.get("sched") == "none":
        run.prove("args", constant_rate=True)
    run.prove("timm's script", advance_on_skip=True)
    run.doubts["batches_per_epoch"] = Question(
        "with the loader's length, since each epoch closes its last window."
    )
    run.recipe = functools.partial(_timm_schedule, args)
    run.average_decay = functools.partial(_timm_decay, args)
    _name_rule(run, args.get("opt"))


def _timm_schedule(
    args: Arguments, group: StateDict, scheduler: StateDict | None, steps_per_epoch: EpochLength
) -> Recipe | None:
    """As `timm.scheduler.create_scheduler` makes it, with that function's defaults."""
    name = args.get("sched")
    if scheduler is not None or name not in ("cosine", "step", "multistep", "poly", "tanh"):
        return None
    if args.get("lr_noise") is not None:
        raise UnknownSchedule("lr_noise draws from torch's random generator")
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
        options |= {"decay_t": (90 if length is None else length) * unit, "decay_rate": decay_rate}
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


def _timm_decay(args: Arguments, average: Entry, steps_per_epoch: EpochLength) -> Fact | None:
    if "model_ema_decay" not in args:
        return None
    warmup = {"warmup": "power"} if args.get("model_ema_warmup") else {}
    return Fact(Expression(ema.decay_schedule, args["model_ema_decay"], **warmup), "args")


def _torchvision(run: TorchRun, args: Arguments) -> None:
    run.description = "a torchvision reference script's checkpoint"
    run.prove("epoch", epochs_done=int(run.tree["epoch"]) + 1)
    run.prove("the script", accumulate=1, advance_on_skip=True)
    if "clip_grad_norm" in args:
        run.prove("args", max_grad_norm=args["clip_grad_norm"])
    if "amp" in args:
        run.prove("args", dtype="float16" if args["amp"] else None, autocast=True)
    run.average_decay = functools.partial(_torchvision_decay, args)
    _name_rule(run, args.get("opt"))


def _torchvision_decay(
    args: Arguments, average: Entry, steps_per_epoch: EpochLength
) -> Fact | None:
    """The script scales its decay to the run, and starts the average anew during warm-up."""
    if not {"model_ema_decay", "model_ema_steps", "batch_size", "epochs"} <= args.keys():
        return None
    every = args["model_ema_steps"]
    if steps_per_epoch() % every:
        return None  # it counts these steps from each epoch's start, and we from the run's
    scale = args.get("world_size", 1) * args["batch_size"] * every / args["epochs"]
    decay = 1 - min(1.0, (1 - args["model_ema_decay"]) * scale)
    start = args.get("lr_warmup_epochs", 0) * steps_per_epoch()
    return Fact(Expression(ema.decay_schedule, decay, start=start, every=every), "args")
