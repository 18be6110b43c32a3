"""Bringing a PyTorch run's tensors to the host: whole, or as samples taken on the device."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from functrain._core.tensors import is_tensor, to_numpy
from functrain._core.types import Shape
from functrain.interop.classes.live import named_parameters
from functrain.parity._sampling import is_worth_keeping
from functrain.parity._trace import Array, State

Tensor = Any  # torch is not imported for its types


class TensorReader:
    def __init__(self, shapes: Mapping[str, Shape], elements: Mapping[str, Array]) -> None:
        self._shapes, self._elements = shapes, elements

    def bytes_of(self, name: str, tensor: Tensor) -> int:
        count = self._elements[name].size if name in self._elements else tensor.numel()
        return int(count * tensor.element_size())

    def copy(self, name: str, tensor: Tensor) -> Array:
        if name not in self._elements:
            return whole_copy(tensor)
        indices = sys.modules["torch"].tensor(self._elements[name], device=tensor.device)
        return to_numpy(tensor.detach().to_dense().take(indices))

    def copies(self, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        return {name: self.copy(name, tensor) for name, tensor in tensors.items()}

    def state(self, name: str, state: Mapping[str, Tensor | float]) -> State:
        copied = {}
        for field, slot in state.items():
            if isinstance(slot, int | float):
                copied[field] = np.array(slot)
            elif is_tensor(slot):
                shape = tuple(slot.shape)
                if shape == self._shapes[name]:
                    copied[field] = self.copy(name, slot)
                elif name not in self._elements or is_worth_keeping(shape, self._shapes[name]):
                    copied[field] = whole_copy(slot)
        return copied


def whole_copy(tensor: Tensor) -> Array:
    return np.array(to_numpy(tensor))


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
