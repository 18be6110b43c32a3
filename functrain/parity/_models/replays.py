"""One of torch's values, computed again with a mistake made or with another input."""

from typing import Any

from functrain._core.extras import require
from functrain._core.tensors import to_numpy
from functrain._core.types import HostArray
from functrain.parity._models import torch_runs
from functrain.parity._models.alterations import Alteration
from functrain.parity._models.jax_tracing import Arguments
from functrain.parity._models.reference import as_numbers
from functrain.parity._models.torch_recording import Call, Recording, Value
from functrain.parity._models.torch_runs import Function, Module, Place, Tensor, Watcher

UNALTERED = Alteration("")


class _Reached(Exception):
    """Ends a run early, and carries the value that it was for."""


def replay(
    recording: Recording, value: Value, alteration: Alteration, given: HostArray | None = None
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
        torch_runs.run(call.module, ((tensor,), {}), watcher, recording.float64)
    except _Reached as reached:
        array: HostArray = reached.args[0]
        return array
    except (RuntimeError, TypeError, ValueError, IndexError):
        pass  # The mistake does not fit this call, as a transposed kernel that is not square.
    return None


def _as_input(call: Call, array: HostArray) -> Tensor:
    torch = require("torch", "torch")
    dtype = getattr(torch, call.inputs[0].array.dtype.name)
    return torch.from_numpy(as_numbers(array).copy()).to(call.device, dtype)


class _Altering(Watcher):
    def __init__(self, call: int, place: Place, alteration: Alteration) -> None:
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

    def passes(self, place: Place, tensor: Tensor) -> None:
        if place == self._place:
            raise _Reached(to_numpy(tensor))

    def apply(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rewrite = self._alteration.rewrites.get(torch_runs.name_of(function))
        if rewrite is not None and self._open[-1:] == [self._call]:
            return rewrite(function, *args, **kwargs)
        return function(*args, **kwargs)
