"""A module's tensors by name, and leaving the module as it was."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import jax
import numpy as np
import torch

from functrain.models._errors import ConversionError
from functrain.models._graph import Path
from functrain.models._nests import map_leaves, path_text
from functrain.models._torch.tape import Tensor

Module: TypeAlias = Any
CONSTANTS = "_constants"
"""Where the buffers have large tensors that belong to no module."""


@dataclass
class Tensors:
    """Each tensor once, under its first name."""

    params: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, Tensor] = field(default_factory=dict)
    """Tensors that a module holds without registering them."""
    ties: dict[str, str] = field(default_factory=dict)
    places: dict[str, tuple[dict[str, Any], str]] = field(default_factory=dict)
    """For every name, the dict that has the tensor and its key there."""

    @property
    def all(self) -> dict[str, Tensor]:
        return self.params | self.buffers | self.attributes

    def current(self, name: str) -> Any:
        holder, key = self.places[name]
        return holder.get(key)

    def put(self, tensors: Mapping[str, Tensor]) -> None:
        for name, (holder, key) in self.places.items():
            holder[key] = tensors[self.ties.get(name, name)]


def tensors_of(module: Module) -> Tensors:
    tensors = Tensors()
    first_names: dict[int, str] = {}
    kinds = {"_parameters": tensors.params, "_buffers": tensors.buffers}
    for kind, by_name in (kinds | {"__dict__": tensors.attributes}).items():
        for path, part in module.named_modules(remove_duplicate=False):
            holder = getattr(part, kind)
            for key, tensor in holder.items():
                if not isinstance(tensor, torch.Tensor):
                    continue
                name = f"{path}.{key}" if path else key
                _require_plain(name, tensor)
                tensors.places[name] = (holder, key)
                if first_names.setdefault(id(tensor), name) == name:
                    by_name[name] = tensor
                else:
                    tensors.ties[name] = first_names[id(tensor)]
    return tensors


def _require_plain(name: str, tensor: Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise ConversionError(f"{name} has no shape yet: call the module once before converting it")
    is_subclass = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_subclass or tensor.is_quantized or tensor.layout != torch.strided:
        raise ConversionError(
            f"{name} is not a plain dense tensor ({type(tensor).__name__}, {tensor.dtype}, "
            f"{tensor.layout}): convert the module before it is sharded or quantized"
        )


@contextlib.contextmanager
def borrowed(module: Module) -> Iterator[None]:
    """Afterwards the module's attributes, and their lists and dicts, are as they were."""
    saved: list[tuple[Any, Any]] = []
    for part in module.modules():
        for container in (vars(part), *vars(part).values()):
            if isinstance(container, dict):
                saved.append((container, dict(container)))
            elif type(container) in (list, set):
                saved.append((container, list(container)))
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it is for inference, and has no gradient
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for container, contents in saved:
            _restore(container, contents)


def _restore(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
        return
    is_same = isinstance(container, dict) and list(container) == list(contents)
    if is_same and all(container[key] is item for key, item in contents.items()):
        return  # some dicts are frozen
    container.clear()
    container.update(contents)


def as_tensor(array: Any) -> Tensor:
    values = np.array(array)
    if values.dtype.name == "bfloat16":  # torch cannot take it from numpy
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def as_torch_inputs(inputs: Any) -> Any:
    def converted(path: Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach()
        if isinstance(leaf, np.ndarray | jax.Array):
            tensor = as_tensor(leaf)  # JAX's int32 stands for int64, which torch's losses need
            return tensor.long() if tensor.dtype == torch.int32 else tensor
        if isinstance(leaf, np.generic):
            return leaf.item()
        if leaf is None or type(leaf) in (bool, int, float, str):
            return leaf
        raise TypeError(
            f"{path_text('inputs', path)} is a {type(leaf).__name__}. Inputs are tensors, numbers, "
            "strings and None, in dicts, tuples and lists. Build anything else in the module."
        )

    return map_leaves(converted, inputs)


def write_into(module: Module, arrays: Mapping[str, Any]) -> None:
    """Nothing is written unless everything fits."""
    tensors = tensors_of(module).all
    arrays = {name: a for name, a in arrays.items() if not name.startswith(f"{CONSTANTS}.")}
    for name, array in arrays.items():
        if name not in tensors or tensors[name].shape != array.shape:
            raise ValueError(f"the module has no tensor {name} of the shape {array.shape}")
        if tensors[name].is_meta:
            raise ValueError(f"{name} is on the meta device: call module.to_empty(device='cpu')")
        if not isinstance(array, np.ndarray | np.generic | jax.Array):
            raise TypeError(f"{name} must be an array, got {type(array).__name__}")
    with torch.no_grad():
        for name, array in arrays.items():
            tensors[name].copy_(as_tensor(array))


def set_mode(module: Module, train: bool) -> None:
    """Only once the weights are stand-ins, since some modules merge weights in `eval()`."""
    if not train or not module.training:
        module.train(train)


def call(module: Module, inputs: Any) -> Any:
    return _run_forward(module, inputs)


def _run_forward(module: Module, inputs: Any) -> Any:
    """`frames` knows by this function's name where the user's code begins."""
    return module(**inputs) if isinstance(inputs, Mapping) else module(*inputs)
