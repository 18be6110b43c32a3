"""A converted model."""

import functools
import hashlib
import linecache
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from functrain._core.extras import require
from functrain._core.tensors import is_tensor, to_numpy
from functrain._core.types import PyTree
from functrain.models._nests import map_leaves
from functrain.models._stacking import grouped

Weights = dict[str, jax.Array]


class Model:
    """A PyTorch module as a pure JAX function and its weights. `from_torch` makes it.

    Attributes:
        params: The parameters, with the names, order and layouts of `named_parameters()`. For a
            module on the meta device, each is a `jax.ShapeDtypeStruct`.
        buffers: The buffers by name, and any other tensor that the forward pass reads.
        source: The Python text that runs. It defines `apply`, and imports only jax and numpy.
        frozen: The names of the parameters that have `requires_grad=False`.
        ties: `{alias: source}` for each parameter that has more than one name.
        mapping: With `scan=True`, how `interop` finds torch's layers in the stacked weights.
    """

    def __init__(
        self,
        source: str,
        params: Mapping[str, Any],
        buffers: Mapping[str, Any],
        ties: Mapping[str, str],
        stacks: Collection[str],
    ) -> None:
        self.source = source
        self._param_names, self._buffer_names = grouped(params, stacks), grouped(buffers, stacks)
        self.params, self.buffers = self._arrays({**params, **buffers})
        self.ties = dict(ties)
        frozen = [name for name, tensor in params.items() if not tensor.requires_grad]
        self.frozen = tuple(grouped(frozen, stacks))
        self.mapping = {f"{container}.#".lstrip("."): container for container in stacks}

    def __repr__(self) -> str:
        count = sum(int(np.prod(array.shape)) for array in self.params.values())
        return (
            f"Model({count:,} parameters in {len(self.params)} arrays, {len(self.buffers)} buffers)"
        )

    def apply(
        self,
        params: Mapping[str, jax.Array],
        buffers: Mapping[str, jax.Array],
        inputs: PyTree,
        train: bool = False,
        key: jax.Array | None = None,
    ) -> tuple[PyTree, Weights]:
        """Run the model, and return its outputs and its buffers after the call.

        Args:
            params: Like `model.params`.
            buffers: Like `model.buffers`.
            inputs: Like those given to `from_torch`, in any size that the model allows.
            train: `False` is `module.eval()`. `True` is the module as it was given if it was
                training, and otherwise `module.train()`. Under `jit` it is static.
            key: For dropout and other draws. Use a new one at each step.
        """
        if isinstance(train, jax.core.Tracer):
            raise TypeError("train must be a Python bool: use jit(..., static_argnames='train')")
        _require_names("params", params, self.params)
        _require_names("buffers", buffers, self.buffers)
        inputs = map_leaves(
            lambda _, leaf: to_numpy(leaf) if is_tensor(leaf) else leaf, as_call(inputs)
        )
        result: tuple[PyTree, Weights] = compiled(self.source)(params, buffers, inputs, train, key)
        return result

    def to_torch(
        self, module: Any, params: Mapping[str, jax.Array], buffers: Mapping[str, jax.Array]
    ) -> None:
        """Write the weights into `module`, in place and in its dtypes.

        Args:
            module: The module that was converted, or another with the same weights.
            params: Like `model.params`.
            buffers: Like `model.buffers`.
        """
        require("torch", "torch")
        from functrain.models._torch.state import write_into

        _require_names("params", params, self.params)
        _require_names("buffers", buffers, self.buffers)
        write_into(module, self._by_torch_name({**params, **buffers}))

    def _arrays(self, tensors: Mapping[str, Any]) -> tuple[Weights, Weights]:
        """The parameters and the buffers, from tensors under torch's names."""
        return _as_arrays(tensors, self._param_names), _as_arrays(tensors, self._buffer_names)

    def _by_torch_name(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        arrays = {}
        for name, array in weights.items():
            names = self._param_names.get(name) or self._buffer_names[name]
            if isinstance(names, str):
                arrays[names] = array
            else:
                arrays.update(zip(names, np.asarray(array), strict=True))
        return arrays


def as_call(inputs: Any) -> Any:
    """One array stands for a tuple of one argument."""
    return inputs if isinstance(inputs, Mapping | tuple | list) else (inputs,)


@functools.lru_cache(maxsize=64)
def compiled(source: str) -> Callable[..., Any]:
    """The source's `apply`. Tracebacks show its lines."""
    filename = f"<converted model {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": "converted_model"}
    exec(compile(source, filename, "exec"), namespace)
    apply: Callable[..., Any] = namespace["apply"]
    return apply


def _require_names(what: str, given: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"{what} must be a dict like model.{what}, got {type(given).__name__}")
    if given.keys() != expected.keys():
        missing = [name for name in expected if name not in given]
        unknown = [name for name in given if name not in expected]
        raise ValueError(f"{what} lacks {missing[:5]}, and has the unknown names {unknown[:5]}")
    for name, array in given.items():
        shape = expected[name].shape
        if np.shape(array) != shape:
            raise ValueError(f"{what}[{name!r}] must have the shape {shape}, got {np.shape(array)}")


def _as_arrays(tensors: Mapping[str, Any], groups: Mapping[str, str | list[str]]) -> Weights:
    arrays: dict[str, Any] = {}
    for name, names in groups.items():
        first = tensors[names if isinstance(names, str) else names[0]]
        if first.is_meta:
            dtype = jax.dtypes.canonicalize_dtype(getattr(jnp, str(first.dtype).split(".")[1]))
            layers = () if isinstance(names, str) else (len(names),)
            arrays[name] = jax.ShapeDtypeStruct((*layers, *first.shape), dtype)
        elif isinstance(names, str):
            arrays[name] = _copied(name, to_numpy(first))
        else:
            arrays[name] = _copied(name, np.stack([to_numpy(tensors[layer]) for layer in names]))
    return arrays


def _copied(name: str, values: Any) -> jax.Array:
    """A copy, so that training one side leaves the other alone."""
    array: jax.Array = jax.device_put(np.array(values))  # `jnp.array` compiles for each shape
    if values.dtype == np.int64 and not np.array_equal(array, values):
        raise ValueError(f"{name} does not fit in {array.dtype}: set jax_enable_x64")
    return array
