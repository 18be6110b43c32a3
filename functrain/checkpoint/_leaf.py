"""One leaf: what a file records about it, and its way to the host and back."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p

from functrain._core.leaves import is_array, quoted
from functrain._core.tensors import is_tensor
from functrain._core.transfer import sharding_of, start_put
from functrain._io.safetensors_file import CODES, Array, as_bytes
from functrain._io.streaming import Deferred
from functrain.checkpoint._tree_checks import holds_arrays

# Each plain type as text and back. JSON's own numbers have no NaN, and other parsers round them.
_PLAIN: dict[type, tuple[Callable[[Any], str], Callable[[str], Any]]] = {
    bool: (str, lambda text: text == "True"),
    int: (str, int),
    float: (repr, float),
    complex: (repr, complex),
    str: (str, str),
    bytes: (bytes.hex, bytes.fromhex),
}
_PARSERS = {kind.__name__: parse for kind, (_, parse) in _PLAIN.items()}


class StoredLeaf(NamedTuple):
    """`kind` is jax, key, numpy, scalar (numpy's), code (not stored) or a plain type's name."""

    kind: str
    dtype: str = ""
    shape: tuple[int, ...] = ()
    weak: bool = False
    text: str = ""  # A plain value, or a key's implementation.

    @property
    def is_array(self) -> bool:
        return self.kind in ("jax", "key", "numpy", "scalar")

    def value(self) -> Any:
        return None if self.kind == "code" else _PARSERS[self.kind](self.text)

    def __str__(self) -> str:
        if self.is_array:
            return f"{self.dtype}{list(self.shape)}"
        return "a function" if self.kind == "code" else f"a Python {self.kind}"


def is_plain(value: Any) -> bool:
    return type(value) in _PLAIN


def describe(name: str, value: object) -> StoredLeaf:
    """What a file records about `value`. Raises a `TypeError` for a kind that it cannot hold."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{quoted(name)} is traced. Save and load outside jit.")
    if is_plain(value):
        to_text, _ = _PLAIN[type(value)]
        return StoredLeaf(type(value).__name__, text=to_text(value))
    if is_array(value) or isinstance(value, Deferred):
        return _describe_array(name, value)
    is_function = callable(value) and not isinstance(value, tuple(_PLAIN))
    if is_function or isinstance(value, np.dtype):
        return StoredLeaf("code")
    remedy = "Convert it with devices.put." if is_tensor(value) else "Use arrays or plain values."
    raise TypeError(f"{quoted(name)} is a {type(value).__name__}, which cannot be stored. {remedy}")


def _describe_array(name: str, array: Any) -> StoredLeaf:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        impl = str(jax.random.key_impl(array)) if isinstance(array, jax.Array) else ""
        return StoredLeaf("key", str(array.dtype), array.shape, text=impl)
    dtype = array.dtype.name
    if _dtype(dtype) is None:
        raise TypeError(f"{quoted(name)} has the dtype {array.dtype}, which cannot be stored")
    if isinstance(array, np.generic):
        return StoredLeaf("scalar", dtype, array.shape)
    if isinstance(array, np.ndarray | Deferred):
        return StoredLeaf("numpy", dtype, array.shape)
    return StoredLeaf("jax", dtype, array.shape, bool(array.weak_type))


def hides_arrays(value: object, leaf: StoredLeaf) -> bool:
    """Whether `value` passes for a function, which is not stored, but has arrays inside."""
    return leaf.kind == "code" and holds_arrays(value)


def check_nothing_is_lost(name: str, value: object, leaf: StoredLeaf) -> None:
    kind = type(value).__name__
    if hides_arrays(value, leaf):
        raise TypeError(
            f"{quoted(name)} is a {kind} that holds arrays, which cannot be stored. Save the "
            "arrays as leaves: register the class as a pytree, use jax.tree_util.Partial, or "
            "take a torch module's state_dict."
        )
    # The attributes of these two say nothing about their values.
    is_bare = isinstance(value, np.memmap | np.matrix) or not getattr(value, "__dict__", None)
    if isinstance(value, np.ndarray) and not is_bare:
        raise TypeError(
            f"{quoted(name)} is a {kind}, of which only the values could be stored. "
            "Save its parts, such as the data and the mask, as plain arrays."
        )


def contents(name: str, value: Any, leaf: StoredLeaf) -> Any:
    """The array that holds the leaf's bits, still where it lies."""
    if isinstance(value, jax.ShapeDtypeStruct):
        raise TypeError(f"{quoted(name)} is a ShapeDtypeStruct, which has no values to save")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{quoted(name)} was donated. Save the state that the step returned.")
    return jax.random.key_data(value) if leaf.kind == "key" else value


def stored_as(array: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """A dtype that safetensors lacks, such as int4, is stored as bytes along one more axis."""
    dtype = array.dtype.newbyteorder("=")
    if dtype in CODES:
        return dtype, array.shape
    return np.dtype(np.uint8), (*array.shape, dtype.itemsize)


def in_saved_dtype(array: Any, saved: StoredLeaf) -> Any:
    """The inverse of `stored_as`."""
    if isinstance(array, np.ndarray) and saved.kind != "key" and array.dtype != _dtype(saved.dtype):
        return as_bytes(array).view(_dtype(saved.dtype)).reshape(saved.shape)
    return array


def _stays_on_host(saved: StoredLeaf, template: Any) -> bool:
    """Whether `restore` gives the array that it was given, and not a copy on a device."""
    if saved.kind == "key":
        return False
    if is_array(template):
        is_numpy = isinstance(template, np.ndarray | np.generic)
    else:
        is_numpy = saved.kind in ("scalar", "numpy")
    return is_numpy or narrows(_dtype(saved.dtype))


def restore(array: Any, saved: StoredLeaf, template: Any) -> Any:
    """The leaf for stored `array`: like `template` if that is an array, else as it was saved."""
    array = in_saved_dtype(array, saved)
    if _stays_on_host(saved, template):
        wanted = describe("", template) if is_array(template) else saved
        return array[()] if wanted.kind == "scalar" else array
    if isinstance(array, np.ndarray):
        array = _put(array, template)
    if saved.kind == "key":
        return jax.random.wrap_key_data(array, impl=saved.text)
    # The saved type is the one that the unbroken run would have passed to its next step.
    is_weak = saved.weak if saved.kind == "jax" else getattr(template, "weak_type", False)
    if is_weak:
        return convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array


def narrows(dtype: Any) -> bool:
    """Whether JAX would drop bits of this dtype, as it does for float64 without x64."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype))


def _put(array: Array, template: Any) -> jax.Array:
    sharding = sharding_of(template)
    if sharding is None and isinstance(template, jax.Array):
        with jax.default_device(next(iter(template.sharding.device_set))):
            return start_put(array, None)
    return start_put(array, sharding)


@functools.lru_cache(maxsize=64)
def _dtype(name: str) -> Any:
    dtype = getattr(vars(jnp).get(name), "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else None
