"""The result of an operation on tensors without data: its shape, dtype and strides."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import DynamicOutputShapeException
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map_only

from functrain.models._torch.tape import SYMBOLIC, Tensor

Operation: TypeAlias = Any
_RENAMED = {"self": "x", "input": "x", "from": "start"}
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_MAY_SHARE = ("clone", "positive", "conj_physical")  # their input's layout or memory
_KEEP_THE_SHAPE = ("batch_norm", "group_norm", "layer_norm")


def name_of(operation: Operation) -> str:
    name: str = operation._schema.name
    return name.removeprefix("aten::")


def by_name(operation: Operation, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of a call, under the name that the table uses."""
    arguments = {}
    for index, spec in enumerate(operation._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(spec.name, spec.default_value)
        arguments[_RENAMED.get(spec.name, spec.name)] = value
    return arguments


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


class Kernels:
    """torch's rules for shapes, which are slow with symbols, and shortcuts around them."""

    def __init__(self) -> None:
        self.running: str | None = None
        self._results: dict[object, Any] = {}
        self._contiguous: dict[object, object] = {}

    @contextlib.contextmanager
    def unrecorded(self, name: str = "empty") -> Iterator[None]:
        before, self.running = self.running, name
        try:
            with enable_python_dispatcher():
                yield
        finally:
            self.running = before

    def result(self, operation: Operation, args: Any, kwargs: Any) -> Any:
        """`None` if its shape depends on data."""
        name, arguments = name_of(operation), by_name(operation, args, kwargs)
        if name == "squeeze":
            return self._squeezed(arguments["x"], arguments.get("dim"))
        with self.unrecorded(name):
            if name in _RECURRENT and "x" in arguments:
                return _recurrent_result(arguments)
            if name == "ctc_loss":  # torch's own rule reads the lengths
                return args[0].new_empty(() if arguments["reduction"] else args[0].shape[1:-1])
            if name == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
                # torch's own rule takes only bfloat16, unlike its kernel.
                return args[0].new_empty((args[0].shape[0], args[1].shape[2]))
            if name == "dropout" and not (arguments["train"] and arguments["p"]):
                return args[0]
            key = (operation, _key(list(arguments.values())))
            if key in self._results:
                return tree_map_only(torch.Tensor, _another, self._results[key])
            try:
                if name in ("conv1d", "conv2d", "conv3d"):
                    result = self._convolved(arguments)
                else:
                    result = self._in_the_same_shape(operation, args, kwargs)
                result = operation(*args, **kwargs) if result is None else result
            except DynamicOutputShapeException:
                return None
            results, inputs = tensors_in(result), tensors_in((args, kwargs))
            if free_unbacked_symbols([tensor.shape for tensor in results]):
                return None
            if not any(torch._C._is_alias_of(new, old) for new in results for old in inputs):
                self._results[key] = tree_map_only(torch.Tensor, _another, result)
            return result

    def _squeezed(self, x: Tensor, dim: Any) -> Tensor:
        """Whether a size is 1 decides the rank, so here it must become a condition."""
        dims = range(x.ndim) if dim is None else tree_leaves(dim)
        asked = [axis % max(x.ndim, 1) for axis in dims]
        kept = [axis for axis in range(x.ndim) if axis not in asked or x.shape[axis] != 1]
        with self.unrecorded():
            return x.as_strided([x.shape[axis] for axis in kept], [x.stride(axis) for axis in kept])

    def _in_the_same_shape(self, operation: Operation, args: Any, kwargs: Any) -> Tensor | None:
        tensors, name = tensors_in((args, kwargs)), name_of(operation)
        if name in _KEEP_THE_SHAPE:
            tensors = tensors[:1]
        elif torch.Tag.pointwise not in operation.tags or name in _MAY_SHARE:
            return None
        if not tensors or len(set(map(_key, tensors))) != 1 or not self._is_contiguous(tensors[0]):
            return None
        x = tensors[0]
        if name in _KEEP_THE_SHAPE or x.ndim == 0:
            return x.new_empty(x.shape) if x.ndim else None
        small, options = tree_map_only(torch.Tensor, lambda _: x.new_empty(1), (args, kwargs))
        return x.new_empty(x.shape, dtype=operation(*small, **options).dtype)

    def _convolved(self, arguments: dict[str, Any]) -> Tensor | None:
        x, weight = arguments["x"], arguments["weight"]
        is_usual = x.ndim == weight.ndim and not isinstance(arguments["padding"], str)
        if not is_usual or x.dtype != weight.dtype or not self._is_contiguous(x):
            return None
        if x.shape[1] != weight.shape[1] * arguments["groups"]:
            return None  # torch's rule has the error for it
        sizes = [x.shape[0], weight.shape[0]]
        for axis in range(2, x.ndim):
            options = [arguments[name] for name in ("stride", "padding", "dilation")]
            stride, padding, dilation = (each[(axis - 2) % len(each)] for each in options)
            span = dilation * (weight.shape[axis] - 1) + 1
            sizes.append((x.shape[axis] + 2 * padding - span) // stride + 1)
        return x.new_empty(sizes)

    def _is_contiguous(self, x: Tensor) -> bool:
        shape = _key(x.shape)
        if shape not in self._contiguous:
            self._contiguous[shape] = _key(x.new_empty(x.shape).stride())
        return self._contiguous[shape] == _key(x.stride())


def _key(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        return value.dtype, _key(value.shape), _key(value.stride())
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value.node.expr if isinstance(value, SYMBOLIC) else value


def _another(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


def _recurrent_result(arguments: dict[str, Any]) -> tuple[Tensor, ...]:
    """torch's own rule unrolls the steps, which would fix the length."""
    x, state = arguments["x"], tensors_in(arguments["hx"])
    width = state[0].shape[-1] * (1 + arguments["bidirectional"])
    return x.new_empty((*x.shape[:2], width)), *(part.new_empty(part.shape) for part in state)
