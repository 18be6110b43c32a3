"""The jaxpr of any function or module, taken without changing it."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from functrain._core.leaves import is_instance, path_name
from functrain._core.tensors import is_tensor
from functrain._core.types import PyTree

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Traced(NamedTuple):
    jaxpr: ClosedJaxpr
    inputs: list[jax.Array | np.ndarray[Any, Any]]
    input_names: list[str]
    output_names: list[str]


def trace(model: Callable[..., Any], arguments: Arguments) -> Traced:
    """Arrays among the arguments are inputs. Those that `model` holds are constants."""
    with_paths, structure = jax.tree.flatten_with_path(arguments, is_leaf=_is_stateful)
    leaves = [leaf for _, leaf in with_paths]
    if any(is_tensor(leaf) for leaf in leaves):
        raise TypeError("jax_inputs holds a torch tensor: pass tensor.numpy() in its place")
    traced_at = [index for index, leaf in enumerate(leaves) if _is_array(leaf)]
    output_names = []

    def call(*arrays: jax.Array) -> list[jax.Array]:
        copier = _Copier()
        own_leaves = [copier.copy(leaf) for leaf in leaves]
        for index, array in zip(traced_at, arrays, strict=True):
            own_leaves[index] = array
        args, kwargs = jax.tree.unflatten(structure, own_leaves)
        result = _callable(copier.copy(model))(*args, **kwargs)
        outputs = []
        for path, leaf in jax.tree.leaves_with_path(result):
            if _is_array(leaf):
                output_names.append(path_name(path))
                outputs.append(leaf)
        return outputs

    inputs = [leaves[index] for index in traced_at]
    # By default, accelerators multiply float32 matrices in a lower precision.
    with jax.default_matmul_precision("highest"):
        jaxpr = jax.make_jaxpr(call)(*inputs)
    if not output_names:
        raise ValueError("jax_model returns no array, nor a pytree that holds one")
    input_names = [path_name(with_paths[index][0][1:]) for index in traced_at]
    return Traced(jaxpr, inputs, input_names, output_names)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray)


def _is_stateful(node: Any) -> bool:
    is_nnx = is_instance(node, "flax.nnx", "Module") or is_instance(node, "flax.nnx", "Rngs")
    return is_nnx or is_instance(node, "equinox.nn", "State")


def _callable(model: Any) -> Any:
    if is_instance(model, "flax.linen", "Module") and model.scope is None:
        return model.apply
    return model


class _Copier:
    """Copies what a call would change: nnx modules, and equinox's state.

    It also reaches those that a method, a partial or a function such as `lambda x: model(x)` uses.
    """

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # a recursive function reaches itself
            self._copies[id(value)] = self._new(value)
        return self._copies[id(value)]

    def _new(self, value: Any) -> PyTree:
        if is_instance(value, "equinox.nn", "State"):
            return jax.tree.map(lambda leaf: leaf, value)
        if _is_stateful(value):
            return sys.modules["flax.nnx"].clone(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.copy(value.__self__))
        if type(value) is functools.partial:
            keywords = {name: self.copy(own) for name, own in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if isinstance(value, types.FunctionType):
            return self._function(value)
        return value

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        used_globals = {}
        for name in function.__code__.co_names:
            if _is_stateful(function.__globals__.get(name)):
                used_globals[name] = self.copy(function.__globals__[name])
        cells = tuple(self._cell(cell) for cell in function.__closure__ or ())
        has_new_cell = any(
            a is not b for a, b in zip(cells, function.__closure__ or (), strict=True)
        )
        if not used_globals and not has_new_cell:
            return function
        namespace = function.__globals__ | used_globals
        copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, cells)
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy

    def _cell(self, cell: types.CellType) -> types.CellType:
        is_empty = cell == types.CellType()
        if is_empty or not _is_stateful(cell.cell_contents):
            return cell
        return types.CellType(self.copy(cell.cell_contents))
