"""What a live torch optimizer holds, in plain values."""

from collections.abc import Mapping
from typing import Any

from functrain._core.tensors import is_tensor, plain


def is_torch_module(value: object) -> bool:
    """It imports no torch, which the user of a file may lack."""
    return hasattr(value, "named_parameters")


def unwrapped(optimizer: Any) -> Any:
    """torch's own optimizer, out of a wrapper such as accelerate's or Lightning's."""
    while hasattr(getattr(optimizer, "optimizer", None), "param_groups"):
        optimizer = optimizer.optimizer
    if not hasattr(optimizer, "register_step_pre_hook"):
        raise TypeError(f"optimizer must be a torch optimizer, got {optimizer!r}")
    return optimizer


def named_parameters(model: Any) -> dict[str, Any]:
    if isinstance(model, Mapping) and all(map(is_tensor, model.values())):
        return dict(model)
    if not is_torch_module(model):
        raise TypeError(f"model must be a torch module or a dict of tensors, got {model!r}")
    while hasattr(model, "_orig_mod") or type(model).__name__.endswith(
        ("DataParallel", "AveragedModel")
    ):
        model = model._orig_mod if hasattr(model, "_orig_mod") else model.module
    return dict(model.named_parameters())


def group_names(optimizer: Any, parameters: Mapping[str, Any]) -> list[list[str]]:
    names = {id(param): name for name, param in parameters.items()}
    for index, group in enumerate(optimizer.param_groups):
        if strangers := [param for param in group["params"] if id(param) not in names]:
            raise ValueError(
                f"param_group {index} has a tensor of shape {tuple(strangers[0].shape)} that is "
                "not in model. For master weights, give a dict of the optimizer's tensors."
            )
    return [[names[id(param)] for param in group["params"]] for group in optimizer.param_groups]


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    def is_plain(value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, bool | int | float | str)

    options = {key: plain(v) for key, v in group.items() if key not in ("params", "param_names")}
    return {key: value for key, value in options.items() if is_plain(value)}
