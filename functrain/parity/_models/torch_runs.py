"""Running a torch model under watch, and leaving it exactly as it was."""

import contextlib
import copy
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from functrain._core.extras import require
from functrain._core.tensors import is_tensor
from functrain._core.types import HostArray
from functrain.models.draws import Draw, Replay
from functrain.parity._measure import as_numbers
from functrain.parity._models.jax_recording import Arguments
from functrain.parity._recording.torch_model import stored_buffers

Tensor: TypeAlias = Any
Module: TypeAlias = Any
Function: TypeAlias = Callable[..., Any]


class Border(NamedTuple):
    """Where a tensor passes a module's border. Calls are numbered in the order that they begin."""

    call: int
    role: str
    key: str


@dataclasses.dataclass(frozen=True, eq=False)
class RunSetup:
    """One call of a model.

    Attributes:
        draws: JAX's random draws, which torch takes in place of its own.
        replaced: Other values for some of the weights and the inputs.
    """

    model: Module
    arguments: Arguments
    float64: bool
    draws: list[Draw]
    replaced: dict[Tensor, HostArray]

    def stand_in(self, tensor: Tensor) -> Tensor:
        """What a run has in place of `tensor`. They may share their memory."""
        stand_in = tensor.detach()
        if tensor in self.replaced:
            stand_in = stand_in.new_tensor(as_numbers(np.asarray(self.replaced[tensor])))
        if self.float64 and tensor.is_complex():
            return stand_in.cdouble()
        return stand_in.double() if self.float64 and tensor.is_floating_point() else stand_in


class Watcher:
    """What a run tells about itself. Subclasses override the parts that they need."""

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        """The parameters and buffers that stand in for the model's own in this run."""

    def enter(self, module: Module, arguments: Arguments) -> None:
        """A call begins. Its inputs follow."""

    def passes(self, place: Border, tensor: Tensor) -> None:
        """A tensor enters or leaves a module."""

    def leave(self) -> None:
        """A call has ended, and its outputs have passed."""

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Compute one of torch's functions or tensor methods."""
        return function(*args, **kwargs)

    def end(self, result: Any) -> None:
        """The forward pass is over."""


def run_watched(setup: RunSetup, watcher: Watcher, grad: bool = False) -> list[str]:
    """Call the model on copies of its arguments, and return how its draws differ from JAX's."""
    torch, model = require("torch", "torch"), setup.model
    devices = {own.device.index for own in model.parameters() if own.is_cuda}
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.random.fork_rng(sorted(devices)))
        stack.enter_context(_restoring_attributes(model))
        if setup.float64:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float64)
        _replace_weights(setup, grad)
        args, kwargs = _copied_arguments(setup, grad)
        watcher.begin(weights_of(model))
        relay = _Relay(model, watcher, setup.float64)
        stack.callback(relay.undo_writes)
        replay = stack.enter_context(Replay(setup.draws))
        with relay.attached():
            result = model(*args, **kwargs)
        for name, buffer in stored_buffers(model).items():
            watcher.passes(Border(0, "buffer", name), buffer)
        watcher.end(result)
    # torch's line would be that of the watcher.
    return [re.sub(r"^(torch.*?) at .*?(?=, \w+ JAX |$)", r"\1", own) for own in replay.problems()]


def weights_of(model: Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def tensors_in(value: Any, key: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples, lists, dicts and dataclasses, with keys such as `a.0`."""
    if is_tensor(value):
        yield key, value
        return
    children: list[tuple[Any, Any]] = []
    if isinstance(value, Mapping):
        children = list(value.items())
    elif isinstance(value, tuple | list):
        children = list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(own.name, getattr(value, own.name)) for own in dataclasses.fields(value)]
    for name, child in children:
        yield from tensors_in(child, f"{key}.{name}" if key else str(name))


def name_of(function: Function) -> str:
    name: str = getattr(function, "__name__", "")
    if name == "__get__":  # a property, such as `data` or `T`
        return name_of(getattr(function, "__self__"))  # noqa: B009
    return name


def is_decision(name: str, args: tuple[Any, ...], result: Tensor) -> bool:
    """Whether a function has turned floats into whole numbers, as `floor` and `argmax` do."""
    if not (args and is_tensor(args[0]) and args[0].is_floating_point()) or name.endswith("_like"):
        return False
    is_integer = str(result.dtype).startswith(("torch.int", "torch.uint"))
    return name in ("ceil", "floor", "round", "trunc") or (is_integer and "pool" not in name)


def writes_in_place(name: str) -> bool:
    operators = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__")
    return name in operators or (name.endswith("_") and not name.endswith("__"))


def memory_of(tensor: Tensor) -> int:
    """The same number for tensors that share their memory. 0 for those without plain memory."""
    if tensor.is_sparse or tensor.is_nested or tensor.is_sparse_csr:
        return 0
    return int(tensor.untyped_storage().data_ptr())


@contextlib.contextmanager
def _restoring_attributes(model: Module) -> Iterator[None]:
    """Whatever the run sets on a module, such as a cache, a counter or a hook, is taken back."""
    saved = [(module, dict(vars(module))) for module in model.modules()]
    try:
        for module, attributes in saved:
            for name, value in attributes.items():
                if isinstance(value, dict | list | set):
                    vars(module)[name] = copy.copy(value)
        yield
    finally:
        for module, attributes in saved:
            vars(module).clear()
            vars(module).update(attributes)


def _replace_weights(setup: RunSetup, grad: bool) -> None:
    """New parameters over the same memory collect the gradients. Buffers are copied."""
    torch = require("torch", "torch")
    new: dict[Tensor, Tensor] = {}
    for module in setup.model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old not in new:
                new[old] = torch.nn.Parameter(setup.stand_in(old), grad and old.requires_grad)
            setattr(module, name, new[old])
        for name, old in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if old not in new:
                new[old] = setup.stand_in(old).clone()
            setattr(module, name, new[old])


def _copied_arguments(setup: RunSetup, grad: bool) -> Arguments:
    """The model may write into its inputs, or into a cache that it is given."""
    tensors = {}
    for _, given in tensors_in(setup.arguments):
        tensor = setup.stand_in(given).clone()
        if grad and tensor.is_floating_point():
            tensor = tensor.requires_grad_().clone()  # a leaf could not be written to
        tensors[id(given)] = tensor
    return copy.deepcopy(setup.arguments, memo=tensors)


class _Relay:
    """Turns torch's hooks and its function mode into calls of a `Watcher`."""

    def __init__(self, model: Module, watcher: Watcher, float64: bool) -> None:
        self._torch = require("torch", "torch")
        self._model, self._watcher, self._float64 = model, watcher, float64
        self._calls = 0
        self._open: list[int] = []
        self._in_hook = False
        self._parameters = {memory_of(own): own.detach() for own in model.parameters()}
        self._backups: list[tuple[Tensor, Tensor]] = []

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        torch, apply = self._torch, self._apply

        class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined,misc]
            def __torch_function__(
                self, function: Function, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                return apply(function, args, kwargs or {})

        with contextlib.ExitStack() as stack:
            for module in self._model.modules():
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            with Mode():
                yield

    def undo_writes(self) -> None:
        for parameter, backup in self._backups:
            parameter.data.copy_(backup)

    def _enter(self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._in_hook = True
        self._open.append(self._calls)
        self._calls += 1
        self._watcher.enter(module, (args, kwargs))
        self._show("input", args)
        self._show("input", kwargs)
        self._in_hook = False

    def _leave(self, module: Module, args: tuple[Any, ...], result: Any) -> None:
        self._in_hook = True
        self._show("output", result)
        self._watcher.leave()
        self._open.pop()
        self._in_hook = False

    def _show(self, role: str, value: Any) -> None:
        for key, tensor in tensors_in(value):
            if memory_of(tensor) and tensor.numel() and not tensor.is_complex():
                self._watcher.passes(Border(self._open[-1], role, key), tensor)

    def _apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._in_hook:
            return function(*args, **kwargs)
        name = name_of(function)
        if writes_in_place(name) and args:
            self._back_up(args[0])
        elif name.startswith("embedding") and kwargs.get("max_norm") is not None:
            self._back_up(args[1])
        if self._float64:
            if name in ("float", "half", "bfloat16"):
                function = self._torch.Tensor.double
            args = tuple(self._wide_dtype(own) for own in args)
            kwargs = {key: self._wide_dtype(own) for key, own in kwargs.items()}
        return self._watcher.apply(function, args, kwargs)

    def _wide_dtype(self, value: Any) -> Any:
        if isinstance(value, self._torch.dtype) and value.is_floating_point:
            return self._torch.float64
        if isinstance(value, self._torch.dtype) and value.is_complex:
            return self._torch.complex128
        return value

    def _back_up(self, tensor: Any) -> None:
        if is_tensor(tensor) and memory_of(tensor) in self._parameters:
            parameter = self._parameters.pop(memory_of(tensor))
            self._backups.append((parameter, parameter.clone()))
