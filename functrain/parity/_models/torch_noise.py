"""How far rounding can move each of the torch model's values: measured, not assumed."""

from collections.abc import Mapping
from typing import Any

from functrain._base.extras import require
from functrain._frameworks.tensors import to_numpy
from functrain.parity._models.reference import Reference
from functrain.parity._models.torch_recording import Recording, Value
from functrain.parity._models.torch_runs import (
    Function,
    Place,
    Tensor,
    Watcher,
    memory_of,
    name_of,
    tensors_in,
)

_EXACT = {"arange", "clone", "contiguous", "empty", "empty_like", "full", "new_empty", "tensor"}


class Nudging(Watcher):
    """Multiplies each element that an operation computes by 1 + u, for a random |u| < |nudge|."""

    def __init__(self, nudge: float) -> None:
        self._torch = require("torch", "torch")
        self._nudge = nudge
        self._generator = self._torch.Generator().manual_seed(0)

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if not self._nudge or name_of(function) in _EXACT:
            return result
        for _, tensor in tensors_in(result):
            given = {memory_of(own) for _, own in tensors_in((args, kwargs))}
            if tensor.is_floating_point() and memory_of(tensor) not in {0, *given}:
                self._move(tensor.data)
        return result

    def _move(self, data: Tensor) -> None:
        if 0 in data.stride():
            return
        dtype = self._torch.promote_types(data.dtype, self._torch.float32)
        change = self._torch.rand(data.shape, generator=self._generator, dtype=dtype)
        change = change.to(data.device).sub_(0.5).mul_(2 * self._nudge).mul_(data)
        # Whole numbers are masks, positions and fills, which both models have exactly.
        data.add_(change.masked_fill_(data == data.round(), 0))


class _Changes(Nudging):
    def __init__(self, nudge: float, references: Mapping[Value, Reference], reseed: bool) -> None:
        super().__init__(nudge)
        self._references, self._reseed = references, reseed
        self._values = {value.place: value for value in references}
        self.changes: dict[Value, float] = {}

    def begin(self, weights: Mapping[str, Tensor]) -> None:
        if self._reseed:
            self._torch.manual_seed(int(self._torch.randint(2**31, ())))

    def passes(self, place: Place, tensor: Tensor) -> None:
        value = self._values.get(place)
        if value is not None and tensor.shape == value.array.shape:
            self.changes[value] = self._references[value].error(to_numpy(tensor))


def effect_of_nudges(
    recording: Recording, references: Mapping[Value, Reference], nudge: float
) -> dict[Value, float]:
    watcher = _Changes(nudge, references, reseed=False)
    recording.run_again(watcher)
    return watcher.changes


def effect_of_seed(
    recording: Recording, references: Mapping[Value, Reference]
) -> dict[Value, float]:
    """How far each value moves when the model draws other random numbers."""
    watcher = _Changes(0.0, references, reseed=True)
    recording.run_again(watcher)
    return watcher.changes
