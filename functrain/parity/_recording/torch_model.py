"""Reading a PyTorch run's tensors, whole or as samples, and watching its forward passes."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from functrain._core.extras import require
from functrain.interop.classes.live import named_parameters
from functrain.parity._recording.writer import host_copy
from functrain.parity._sampling import buffers_to_keep
from functrain.parity._trace import Array, Step

Tensor = Any  # torch is not imported for its types
Module = Any


def take_on_device(tensor: Tensor, indices: Array) -> Tensor:
    return (
        tensor.detach().to_dense().take(sys.modules["torch"].tensor(indices, device=tensor.device))
    )


def tensor_norm(tensor: Tensor) -> Tensor:
    """Row by row, since one float32 sum over millions of squares loses three digits on a CPU."""
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.ndim > 1:
        tensor = torch.linalg.vector_norm(tensor, dim=tuple(range(1, tensor.ndim)), dtype=dtype)
    return tensor.to(dtype).square().sum().sqrt()


def averaged_tensors(ema: object, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The average of each parameter, wherever the library of `ema` keeps it."""
    if ema is None:
        return {}
    if hasattr(ema, "shadow_params"):  # diffusers keeps a list without names
        return _by_position(ema.shadow_params, parameters)
    # timm's averages and ema-pytorch's hold a copy of the model.
    for holder in (ema, getattr(ema, "module", None), getattr(ema, "ema_model", None)):
        averaged = {} if holder is None else named_parameters(holder)
        if not averaged.keys().isdisjoint(parameters):
            return averaged
    first = next(iter(named_parameters(ema)), None)
    raise ValueError(f"ema has none of the model's names; its first is {first!r}")


def _by_position(averages: list[Tensor], parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    trained = {name: param for name, param in parameters.items() if param.requires_grad}
    for candidates in (parameters, trained):
        if [param.shape for param in candidates.values()] == [one.shape for one in averages]:
            return dict(zip(candidates, averages, strict=True))
    raise ValueError(
        f"ema holds {len(averages)} tensors, which are neither the model's parameters nor those "
        "that require a gradient, in their order. Give ema= a dict from names to its tensors."
    )


class ForwardWatcher:
    def __init__(self, model: Module, parameters: Mapping[str, Tensor], sample: int | None) -> None:
        self._torch = require("torch", "torch")
        self._root: Module = _inner_model(model, parameters)
        self._first_parameter: Tensor = next(iter(parameters.values()), None)
        self._names: dict[int, str] = {}
        self.buffer_shapes = {}
        if self._root is not None:
            self._names = {id(module): name for name, module in self._root.named_modules()}
            for name, buffer in stored_buffers(self._root).items():
                self.buffer_shapes[name] = tuple(buffer.shape)
        self._kept = buffers_to_keep(self.buffer_shapes, sample)
        self.precision: str | None = None
        self._is_on = self._has_run = False
        self._buffers_before: dict[str, Array] = {}
        self._batch_norms: dict[str, dict[str, float]] = {}
        self._random: str | None = None
        self._generator_states: dict[int, Tensor] = {}

    @property
    def bytes_per_step(self) -> int:
        return sum(self._root.get_buffer(name).nbytes for name in self._kept)

    def hook(self, stack: contextlib.ExitStack) -> None:
        if self._root is None:
            return
        # Global, since a hook on the model would be copied and pickled along with it.
        registry = self._torch.nn.modules.module
        stack.callback(registry.register_module_forward_pre_hook(self._before).remove)
        stack.callback(registry.register_module_forward_hook(self._after).remove)

    def begin(self, is_wanted: bool) -> None:
        """The forward passes from here on belong to the next step."""
        self._is_on, self._has_run = is_wanted, False
        # For a compiled model, whose passes no hook sees.
        self._buffers_before = self._buffers() if is_wanted else {}
        self._batch_norms, self._random = {}, None

    def add_to(self, step: Step) -> None:
        if self._is_on:
            step.buffers_before, step.buffers = self._buffers_before, self._buffers()
            step.batch_norms, step.random = self._batch_norms, self._random

    def _buffers(self) -> dict[str, Array]:
        return {name: host_copy(self._root.get_buffer(name)) for name in self._kept}

    def _before(self, module: Module, args: tuple[object, ...]) -> None:
        if self._torch.compiler.is_compiling() or not self._is_on or id(module) not in self._names:
            return
        if not self._has_run:  # the loop may have loaded a checkpoint since `begin`
            self._buffers_before, self._has_run = self._buffers(), True
        is_batch_norm = isinstance(module, self._torch.nn.modules.batchnorm._BatchNorm)
        if is_batch_norm and module.training and module.track_running_stats and args:
            self._note_batch_norm(module, args[0])
        if not self._torch.is_grad_enabled():  # an evaluation between two steps
            return
        device = self._first_parameter.device.type
        if self.precision is None and self._torch.is_autocast_enabled(device):
            self.precision = dtype_name(self._torch.get_autocast_dtype(device))
        if self._random is None:
            self._generator_states[id(module)] = self._generator_state()

    def _after(self, module: Module, args: object, output: object) -> None:
        """The first module to return with the generator moved is the innermost that drew."""
        if self._torch.compiler.is_compiling():
            return
        before = self._generator_states.pop(id(module), None)
        if before is None or self._random is not None or before.equal(self._generator_state()):
            return
        name, kind = self._names[id(module)], type(module).__name__
        self._random = f"{name!r} ({kind})" if name else f"the model ({kind})"

    def _generator_state(self) -> Tensor:
        device = self._first_parameter.device
        if device.type == "cpu":
            return self._torch.get_rng_state()
        return self._torch.get_device_module(device).get_rng_state(device)

    def _note_batch_norm(self, module: Module, batch: Tensor) -> None:
        momentum = module.momentum
        if momentum is None:  # the plain mean of all batches
            momentum = 1 / (int(module.num_batches_tracked) + 1)
        layer = self._batch_norms.setdefault(self._names[id(module)], {"share": 0.0, "passes": 0})
        layer["share"] += momentum * (1 - layer["share"])
        layer["passes"] += 1
        layer["count"] = batch.numel() // module.num_features


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _inner_model(model: Module, parameters: Mapping[str, Tensor]) -> Module | None:
    """The module that gives the parameters their names, inside wrappers such as DDP."""
    if isinstance(model, Mapping) or not parameters:
        return None
    outer_name, _ = next(model.named_parameters())
    wrappers = outer_name.removesuffix(next(iter(parameters)))
    return model.get_submodule(wrappers.removesuffix("."))


def stored_buffers(model: Module) -> dict[str, Tensor]:
    """The floating buffers that a `state_dict` holds. The others are caches."""
    buffers = {}
    for layer, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_floating_point() and name not in module._non_persistent_buffers_set:
                buffers[f"{layer}.{name}" if layer else name] = buffer
    return buffers
