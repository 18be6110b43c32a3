"""The torch model run again: with its roundings changed, backwards, or with a mistake made."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from functrain._core.extras import require
from functrain._core.tensors import to_numpy
from functrain._core.types import HostArray
from functrain.parity._models.alterations import Alteration
from functrain.parity._models.jax_recording import Arguments
from functrain.parity._models.reference import FLOAT32, Reference, as_numbers
from functrain.parity._models.torch_recording import ModuleCall, Recording, TorchValue
from functrain.parity._models.torch_runs import (
    Border,
    Function,
    Module,
    Tensor,
    Watcher,
    is_decision,
    memory_of,
    name_of,
    run_watched,
    tensors_in,
)

_EXACT = {"arange", "clone", "contiguous", "empty", "empty_like", "full", "new_empty", "tensor"}
# The error of a sum is relative to its terms, even where they cancel.
_SUMS = ("addmm", "batch_norm", "conv", "group_norm", "layer_norm", "linear")
UNALTERED = Alteration("")


class Nudging(Watcher):
    """Moves each element that an operation computes up or down by the share `nudge` of its size."""

    def __init__(self, recording: Recording, nudge: float) -> None:
        self._torch = require("torch", "torch")
        self._nudge = nudge
        self._generator = self._torch.Generator().manual_seed(0)
        self._decisions = iter(recording.decisions)
        self._from_weights = require("torch.utils.weak", "torch").WeakIdKeyDictionary()

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        for tensor in weights.values():
            if isinstance(tensor, self._torch.nn.Parameter):
                self._from_weights[tensor] = True

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = function(*args, **kwargs), name_of(function)
        if not self._nudge:
            return result
        for _, tensor in tensors_in(result):
            given = [own for _, own in tensors_in((args, kwargs))]
            if any(own in self._from_weights for own in given):
                self._from_weights[tensor] = True
            is_new = memory_of(tensor) not in {0, *map(memory_of, given)}
            if is_decision(name, args, tensor):
                self._decide_as_before(tensor)
            elif tensor.is_floating_point() and is_new and name not in _EXACT:
                self._move(tensor.data, self._nudge_of(tensor), name.startswith(_SUMS))
        return result

    def _decide_as_before(self, tensor: Tensor) -> None:
        """Another bucket or expert would widen the tolerance until it hid every fault."""
        before = next(self._decisions, None)
        if before is not None and (before.shape, before.dtype) == (tensor.shape, tensor.dtype):
            tensor.data.copy_(before)

    def _nudge_of(self, tensor: Tensor) -> float:
        """A model in half precision still computes its tables of positions in float32."""
        if tensor in self._from_weights or tensor.dtype.itemsize <= 2:
            return self._nudge
        return math.copysign(min(abs(self._nudge), FLOAT32.nudge), self._nudge)

    def _move(self, data: Tensor, nudge: float, is_sum: bool) -> None:
        if 0 in data.stride():
            return
        torch = self._torch
        size = data.abs().to(torch.promote_types(data.dtype, torch.float32))
        if is_sum and data.dim():
            size.clamp_(min=size.mean(-1, keepdim=True))
        signs = torch.randint(2, data.shape, generator=self._generator, dtype=torch.int8)
        change = size.mul_(signs.to(data.device).mul_(2).sub_(1)).mul_(nudge)
        # Whole numbers are masks, positions and fills, which both models have exactly.
        data.add_(change.masked_fill_(data == data.round(), 0))


class _Changes(Nudging):
    def __init__(
        self,
        recording: Recording,
        nudge: float,
        references: Mapping[TorchValue, Reference],
        reseed: bool,
    ) -> None:
        super().__init__(recording, nudge)
        self._references, self._reseed = references, reseed
        self._values = {value.place: value for value in references}
        self.changes: dict[TorchValue, float] = {}

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        super().begin(weights)
        if self._reseed:
            self._torch.manual_seed(int(self._torch.randint(2**31, ())))

    def passes(self, place: Border, tensor: Tensor) -> None:
        value = self._values.get(place)
        if value is not None and tensor.shape == value.array.shape:
            reference, moved = self._references[value], as_numbers(to_numpy(tensor))
            # A nudge may leave a function's domain, as that of arccos.
            moved = np.where(np.isnan(moved), reference.array, moved)
            self.changes[value] = reference.error(moved)


def effect_of_nudges(
    recording: Recording, references: Mapping[TorchValue, Reference], nudge: float
) -> dict[TorchValue, float]:
    watcher = _Changes(recording, nudge, references, reseed=False)
    recording.run_again(watcher)
    return watcher.changes


def effect_of_seed(
    recording: Recording, references: Mapping[TorchValue, Reference]
) -> dict[TorchValue, float]:
    """How far each value moves when the model draws other random numbers."""
    watcher = _Changes(recording, 0.0, references, reseed=True)
    recording.run_again(watcher)
    return watcher.changes


def torch_gradients(
    recording: Recording,
    seeds: Mapping[str, HostArray],
    wanted: Collection[TorchValue],
    nudge: float = 0.0,
) -> dict[TorchValue, HostArray]:
    """Zeros for what the gradient does not reach, and nothing for what cannot have one."""
    watcher = _GradientWatcher(recording, seeds, wanted, nudge)
    recording.run_again(watcher, grad=True)
    return watcher.gradients


class _GradientWatcher(Nudging):
    def __init__(
        self,
        recording: Recording,
        seeds: Mapping[str, HostArray],
        wanted: Collection[TorchValue],
        nudge: float,
    ) -> None:
        super().__init__(recording, nudge)
        self._seeds = seeds
        self._weights = {name: own for name, own in recording.weights.items() if own in wanted}
        self._values = {value.place: value for value in wanted}
        self._views: list[tuple[TorchValue, Tensor, int]] = []
        self._edges: dict[TorchValue, Any] = {}
        self.gradients: dict[TorchValue, HostArray] = {}

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        super().begin(weights)
        for name, value in self._weights.items():
            self._watch(value, weights[name])

    def passes(self, place: Border, tensor: Tensor) -> None:
        value = self._values.get(place)
        if value is not None and tensor.shape == value.array.shape:
            self._watch(value, tensor)
            if tensor._base is not None:
                self._views.append((value, tensor, tensor._version))

    def end(self, result: Any) -> None:
        outputs, seeds = [], []
        for key, tensor in tensors_in(result):
            if key in self._seeds and tensor.requires_grad:
                outputs.append(tensor)
                seeds.append(self._torch.from_numpy(self._seeds[key]).to(tensor))
        found = [None] * len(self._edges)
        if outputs and self._edges:
            edges = list(self._edges.values())
            found = self._torch.autograd.grad(outputs, edges, seeds, allow_unused=True)
        for value, gradient in zip(self._edges, found, strict=True):
            if gradient is None:
                self.gradients[value] = np.broadcast_to(np.float32(0), value.array.shape)
            else:
                self.gradients[value] = as_numbers(to_numpy(gradient))
        # Writing into a view takes it out of the graph.
        for value, tensor, version in self._views:
            if tensor._version != version:
                self.gradients.pop(value, None)

    def _watch(self, value: TorchValue, tensor: Tensor) -> None:
        """The edge stands for the tensor as it is now, whatever is written into it later."""
        if tensor.requires_grad:
            self._edges[value] = self._torch.autograd.graph.get_gradient_edge(tensor)


class _Reached(Exception):
    """Ends a run early, and carries the value that it was for."""


def recomputed(
    recording: Recording, value: TorchValue, alteration: Alteration, given: HostArray | None = None
) -> HostArray | None:
    """`value` under `alteration` of the call that makes it, or None if that cannot be computed.

    A call that takes one tensor runs by itself, on `given` if that is passed.
    """
    call, place = value.maker, value.place
    assert call is not None
    assert place is not None
    try:
        if not call.takes_one_tensor or not call.inputs:
            recording.run_again(_Altering(call.index, place, alteration))
            return None
        tensor = _as_input(call, call.inputs[0].array if given is None else given)
        if alteration.replacement is not None:
            return to_numpy(alteration.replacement(tensor))
        watcher = _Altering(0, place._replace(call=place.call - call.index), alteration)
        run_watched(call.module, ((tensor,), {}), watcher, recording.float64)
    except _Reached as reached:
        array: HostArray = reached.args[0]
        return array
    except (RuntimeError, TypeError, ValueError, IndexError):
        pass  # The mistake does not fit this call, as a transposed kernel that is not square.
    return None


def _as_input(call: ModuleCall, array: HostArray) -> Tensor:
    torch = require("torch", "torch")
    dtype = getattr(torch, call.inputs[0].array.dtype.name)
    return torch.from_numpy(as_numbers(array).copy()).to(call.device, dtype)


class _Altering(Watcher):
    def __init__(self, call: int, place: Border, alteration: Alteration) -> None:
        self._call, self._place, self._alteration = call, place, alteration
        self._calls = 0
        self._open: list[int] = []

    def enter(self, module: Module, arguments: Arguments) -> None:
        if self._calls == self._call:
            for name, value in self._alteration.attributes.items():
                setattr(module, name, value)
        self._open.append(self._calls)
        self._calls += 1

    def leave(self) -> None:
        self._open.pop()

    def passes(self, place: Border, tensor: Tensor) -> None:
        if place == self._place:
            raise _Reached(to_numpy(tensor))

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rewrite = self._alteration.rewrites.get(name_of(function))
        if rewrite is not None and self._open[-1:] == [self._call]:
            return rewrite(function, *args, **kwargs)
        return function(*args, **kwargs)
