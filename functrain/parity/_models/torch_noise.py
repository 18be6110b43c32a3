"""How far rounding can move each of the torch model's values: measured, not assumed."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from functrain._core.extras import require
from functrain._core.tensors import to_numpy
from functrain.parity._models.reference import Reference, as_numbers
from functrain.parity._models.rounding import FLOAT32
from functrain.parity._models.torch_recording import Recording, Value
from functrain.parity._models.torch_runs import (
    Function,
    Place,
    Tensor,
    Watcher,
    is_decision,
    memory_of,
    name_of,
    tensors_in,
)

_EXACT = {"arange", "clone", "contiguous", "empty", "empty_like", "full", "new_empty", "tensor"}
# The error of a sum is relative to its terms, even where they cancel.
_SUMS = ("addmm", "batch_norm", "conv", "group_norm", "layer_norm", "linear")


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
        references: Mapping[Value, Reference],
        reseed: bool,
    ) -> None:
        super().__init__(recording, nudge)
        self._references, self._reseed = references, reseed
        self._values = {value.place: value for value in references}
        self.changes: dict[Value, float] = {}

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        super().begin(weights)
        if self._reseed:
            self._torch.manual_seed(int(self._torch.randint(2**31, ())))

    def passes(self, place: Place, tensor: Tensor) -> None:
        value = self._values.get(place)
        if value is not None and tensor.shape == value.array.shape:
            reference, moved = self._references[value], as_numbers(to_numpy(tensor))
            # A nudge may leave a function's domain, as that of arccos.
            moved = np.where(np.isnan(moved), reference.array, moved)
            self.changes[value] = reference.error(moved)


def effect_of_nudges(
    recording: Recording, references: Mapping[Value, Reference], nudge: float
) -> dict[Value, float]:
    watcher = _Changes(recording, nudge, references, reseed=False)
    recording.run_again(watcher)
    return watcher.changes


def effect_of_seed(
    recording: Recording, references: Mapping[Value, Reference]
) -> dict[Value, float]:
    """How far each value moves when the model draws other random numbers."""
    watcher = _Changes(recording, 0.0, references, reseed=True)
    recording.run_again(watcher)
    return watcher.changes
