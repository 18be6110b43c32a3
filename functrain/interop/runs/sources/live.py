"""A live torch module with its optimizers and schedulers. Their classes prove much."""

import functools
from typing import Any

import jax.numpy as jnp

from functrain._core.tensors import on_host, plain
from functrain._io.streaming import Deferred
from functrain.interop.classes.live import group_names, named_parameters, unwrapped
from functrain.interop.classes.optimizers import rule_of_class
from functrain.interop.classes.timm_schedulers import is_timm_s
from functrain.interop.runs.torch_run import Entry, TorchRun


def read_live(model: Any, optimizer: Any, scheduler: Any = None, scaler: Any = None) -> TorchRun:
    """`optimizer` may be a list, with a scheduler or `None` for each in `scheduler`."""
    given = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers, parameters = [unwrapped(one) for one in given], named_parameters(model)
    schedulers = list(scheduler) if isinstance(scheduler, list | tuple) else [scheduler]
    if scheduler is None:
        schedulers *= len(optimizers)
    if len(schedulers) != len(optimizers):
        raise ValueError(f"got {len(optimizers)} optimizers but {len(schedulers)} schedulers")

    tree: dict[str, Any] = {"model": {name: _deferred(one) for name, one in parameters.items()}}
    run = TorchRun("the live program", "live objects", tree, [Entry("weights", ("model",), tree)])
    order = []
    for number, (one, its_scheduler) in enumerate(zip(optimizers, schedulers, strict=True)):
        suffix = f" {number}" if len(optimizers) > 1 else ""
        entry = _add(run, "optimizer", suffix, one.state_dict())
        entry.rule, entry.is_live = _rule_of(one), True
        if its_scheduler is not None:
            entry.scheduler = _add(run, "scheduler", suffix, _attributes(its_scheduler, one))
        order += [name for names in group_names(one, parameters) for name in names]
        for group in entry.value["param_groups"]:  # these are copies
            group.pop("param_names", None)  # they may be those of a layer, and not the model's
    if scaler is not None and scaler.is_enabled():
        _add(run, "scaler", "", scaler.state_dict())
    frozen = [name for name, param in parameters.items() if not param.requires_grad]
    run.prove("the live objects", order=order, frozen_tensors=frozen, together=True)
    unscheduled = [one for one, its in zip(optimizers, schedulers, strict=True) if its is None]
    if not any(map(_has_moved, unscheduled)):
        run.prove("the optimizer, which has no scheduler", constant_rate=True)
    return run


def with_live_facts(saved: TorchRun, live: TorchRun) -> TorchRun:
    """A checkpoint, with what the program that would resume from it knows besides.

    As when torch loads them, the saved states win, and the classes and functions are the live ones.
    """
    optimizers = saved.all("optimizer")
    if [_sizes(one) for one in optimizers] != [_sizes(one) for one in live.all("optimizer")]:
        raise ValueError(
            f"{saved.title} is not of this program: its optimizers have groups of "
            f"{[_sizes(one) for one in optimizers]} parameters, and the program's of "
            f"{[_sizes(one) for one in live.all('optimizer')]}"
        )
    schedulers = saved.all("scheduler")
    for entry, own in zip(optimizers, live.all("optimizer"), strict=True):
        entry.rule, entry.is_live = own.rule, True
        if own.scheduler is not None and schedulers:
            entry.scheduler = schedulers.pop(0)
            entry.scheduler.replace_with(_loaded(own.scheduler.value, entry.scheduler.value))
        elif own.scheduler is not None and is_timm_s(own.scheduler.value):
            entry.scheduler = own.scheduler  # it has no state to save
    # The live callbacks are judged themselves.
    saved.mark("harmless", "callbacks")
    saved.facts |= live.facts
    saved.to_confirm, saved.doubts, saved.recipe = live.to_confirm, {}, None
    return saved


def _sizes(optimizer: Entry) -> list[int]:
    return [len(group["params"]) for group in optimizer.value["param_groups"]]


def _loaded(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    functions = {key: live[key] for key in ("lr_lambdas", "_scale_fn_custom") if key in live}
    state = live | saved | functions
    if "_schedulers" in live:
        state["_schedulers"] = list(map(_loaded, live["_schedulers"], saved["_schedulers"]))
    return state


def _add(run: TorchRun, kind: Any, suffix: str, value: Any) -> Entry:
    run.tree[kind + suffix] = value
    run.entries.append(Entry(kind, (kind + suffix,), run.tree))
    return run.entries[-1]


def _deferred(tensor: Any) -> Deferred:
    dtype = jnp.dtype(str(tensor.dtype).removeprefix("torch."))
    return Deferred(tensor.shape, dtype, functools.partial(on_host, tensor))


def _rule_of(optimizer: Any) -> str:
    """For a class that is not in the table, its name, which is that of no rule."""
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ValueError("cannot port the optimizer's step hooks")
    kind = type(optimizer)
    return rule_of_class(kind) or f"{kind.__module__}.{kind.__qualname__}"


def _has_moved(optimizer: Any) -> bool:
    """A group may have been given a rate of its own, so only a change in all of them tells."""
    rates = [plain(group["lr"]) for group in optimizer.param_groups]
    return plain(optimizer.defaults["lr"]) not in rates and (
        bool(optimizer.state) or len(rates) == 1
    )


def _attributes(scheduler: Any, optimizer: Any) -> dict[str, Any]:
    """As the table of schedulers reads them. A subclass may do anything, so it is in no row."""
    while not hasattr(scheduler, "last_epoch") and hasattr(scheduler, "scheduler"):
        scheduler = scheduler.scheduler  # out of accelerate's wrapper
    kind = type(scheduler)
    if unwrapped(scheduler.optimizer) is not optimizer:
        raise ValueError(f"the {kind.__name__} belongs to another optimizer")
    state = dict(vars(scheduler))
    if kind.__module__.startswith("timm.scheduler"):
        return state
    state.pop("base_values", None)
    is_torch_s = kind.__module__.startswith("torch.optim")
    state["class"] = kind.__name__ if is_torch_s else f"{kind.__module__}.{kind.__qualname__}"
    if "_schedulers" in state:
        state["_schedulers"] = [_attributes(inner, optimizer) for inner in state["_schedulers"]]
    return state
