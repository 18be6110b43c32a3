"""The torch model run again: with its roundings changed, backwards, or with a mistake made."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from functrain._core.extras import require
from functrain._core.tensors import to_numpy
from functrain._core.types import HostArray, Shape
from functrain.parity._measure import as_numbers
from functrain.parity._models import torch_runs
from functrain.parity._models.alterations import UNALTERED, Alteration
from functrain.parity._models.jax_recording import Arguments
from functrain.parity._models.reference import FLOAT32, Reference, axis_of_positions
from functrain.parity._models.torch_recording import Recording, TorchValue
from functrain.parity._models.torch_runs import Border, Function, Module, Tensor, Watcher

_Observer = Callable[[Border, Tensor], None]
_EXACT = {"arange", "clone", "contiguous", "empty", "empty_like", "full", "new_empty", "tensor"}
# The error of a sum is relative to its terms, even where they cancel.
_SUMS = ("addmm", "batch_norm", "conv", "group_norm", "layer_norm", "linear")


class Nudging(Watcher):
    """Moves each element that an operation computes up or down by the share `nudge` of its size."""

    def __init__(self, recording: Recording, nudge: float, observe: _Observer) -> None:
        self._torch, self._nudge, self._observe = require("torch", "torch"), nudge, observe
        self._random = np.random.default_rng(0)  # torch's own draws are JAX's
        self._decisions = iter(recording.decisions)
        self._from_weights = require("torch.utils.weak", "torch").WeakIdKeyDictionary()

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        for tensor in weights.values():
            if isinstance(tensor, self._torch.nn.Parameter):
                self._from_weights[tensor] = True

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, name = function(*args, **kwargs), torch_runs.name_of(function)
        if not self._nudge:
            return result
        for _, tensor in torch_runs.tensors_in(result):
            given = [own for _, own in torch_runs.tensors_in((args, kwargs))]
            if any(own in self._from_weights for own in given):
                self._from_weights[tensor] = True
            is_new = torch_runs.memory_of(tensor) not in {0, *map(torch_runs.memory_of, given)}
            if torch_runs.is_decision(name, args, tensor):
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
        signs = torch.from_numpy(self._random.integers(2, size=data.shape, dtype=np.int8))
        change = size.mul_(signs.to(data.device).mul_(2).sub_(1)).mul_(nudge)
        # Whole numbers are masks, positions and fills, which both models have exactly.
        data.add_(change.masked_fill_(data == data.round(), 0))

    def passes(self, place: Border, tensor: Tensor) -> None:
        self._observe(place, tensor)


def effect_of_nudges(
    recording: Recording, references: Mapping[TorchValue, Reference], nudge: float
) -> dict[TorchValue, float]:
    """How far rounding can move each value: measured, not assumed."""
    values, effects = {value.place: value for value in references}, {}

    def observe(place: Border, tensor: Tensor) -> None:
        if place in values and tensor.shape == values[place].array.shape:
            reference, moved = references[values[place]], as_numbers(to_numpy(tensor))
            # A nudge may leave a function's domain, as that of arccos.
            moved = np.where(np.isnan(moved), reference.array, moved)
            effects[values[place]] = reference.error(moved)

    torch_runs.run_watched(recording.setup, Nudging(recording, nudge, observe))
    return effects


def shapes_if_shorter(recording: Recording, padded: HostArray) -> dict[Border | None, Shape]:
    """The values' shapes with one position less, if the model runs on that."""
    shorter, shapes = {}, dict[Border | None, Shape]()
    for value in recording.inputs.values():
        axis = axis_of_positions(padded, value.array.shape, (0,) * value.array.ndim)
        if axis is not None:
            shorter[value.origin] = np.delete(value.array, -1, axis)
    watcher = Nudging(recording, 0.0, lambda place, tensor: shapes.update({place: tensor.shape}))
    try:
        torch_runs.run_watched(replace(recording.setup, draws=[], replaced=shorter), watcher)
    except Exception:  # any check of the model's may refuse the length
        return {}
    return shapes if shorter else {}


def torch_gradients(
    recording: Recording,
    seeds: Mapping[str, HostArray],
    wanted: Collection[TorchValue],
    nudge: float = 0.0,
    alteration: Alteration = UNALTERED,
) -> dict[TorchValue, HostArray]:
    """Zeros for what the gradient does not reach, and nothing for what cannot have one."""
    torch = require("torch", "torch")
    values, edges, views = {value.place: value for value in wanted}, {}, []
    gradients: dict[TorchValue, HostArray] = {}

    def watch(value: TorchValue | None, tensor: Tensor) -> None:
        """The edge stands for the tensor as it is now, whatever is written into it later."""
        if value is not None and tensor.requires_grad and tensor.shape == value.array.shape:
            edges[value] = torch.autograd.graph.get_gradient_edge(tensor)
            if tensor._base is not None:
                views.append((value, tensor, tensor._version))

    class Differentiating(Nudging):
        def begin(self, weights: Mapping[str, Tensor]) -> None:
            super().begin(weights)
            for name, value in recording.weights.items():
                if value in wanted:
                    watch(value, weights[name].requires_grad_())

        def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if torch_runs.name_of(function) in alteration.rewrites:
                return alteration.rewrites[torch_runs.name_of(function)](function, *args, **kwargs)
            return super().apply(function, args, kwargs)

        def end(self, result: Any) -> None:
            outputs = {
                key: x
                for key, x in torch_runs.tensors_in(result)
                if key in seeds and x.requires_grad
            }
            if outputs and edges:
                cotangents = [x.new_tensor(seeds[key]) for key, x in outputs.items()]
                arguments = list(outputs.values()), list(edges.values()), cotangents
                taken = torch.autograd.grad(*arguments, allow_unused=True)
                for value, gradient in zip(edges, taken, strict=True):
                    if gradient is not None:
                        gradients[value] = as_numbers(to_numpy(gradient))

    watcher = Differentiating(recording, nudge, lambda place, x: watch(values.get(place), x))
    torch_runs.run_watched(recording.setup, watcher, grad=True)
    # Writing into a view takes it out of the graph.
    lost = {value for value, tensor, version in views if tensor._version != version}
    zeros = {own: np.broadcast_to(np.float32(0), own.array.shape) for own in edges}
    return {own: gradients.get(own, zeros[own]) for own in edges if own not in lost}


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
        draws_inside = recording.setup.draws and not call.is_leaf and given is None
        if not call.takes_one_tensor or not call.inputs or draws_inside:
            torch_runs.run_watched(recording.setup, _Altering(call.index, place, alteration))
            return None
        torch, own = require("torch", "torch"), call.inputs[0].array
        tensor = torch.tensor(as_numbers(own if given is None else given).copy())
        tensor = tensor.to(call.device, getattr(torch, own.dtype.name))
        if alteration.replacement is not None:
            return to_numpy(alteration.replacement(tensor))
        watcher = _Altering(0, place._replace(call=place.call - call.index), alteration)
        alone = replace(recording.setup, model=call.module, arguments=((tensor,), {}), draws=[])
        torch_runs.run_watched(alone, watcher)
    except _Reached as reached:
        array: HostArray = reached.args[0]
        return array
    except (RuntimeError, TypeError, ValueError, IndexError):
        pass  # The mistake does not fit this call, as a transposed kernel that is not square.
    return None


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
        rewrite = self._alteration.rewrites.get(torch_runs.name_of(function))
        if rewrite is not None and self._open[-1:] == [self._call]:
            return rewrite(function, *args, **kwargs)
        return function(*args, **kwargs)
