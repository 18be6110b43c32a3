"""One leaf: what a file records about it, and its way to the host and back."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core.primitives import convert_element_type_p
from jax.sharding import AbstractMesh, NamedSharding

from functrain._core.leaves import is_array, shown
from functrain._core.safetensors_file import CODES, Array, as_bytes
from functrain._core.tensors import is_tensor

# Each plain type as text and back. JSON's own numbers have no NaN, and other parsers round them.
_PLAIN: dict[type, tuple[Any, Any]] = {
    bool: (str, "True".__eq__),
    int: (str, int),
    float: (repr, float),
    complex: (repr, complex),
    str: (str, str),
    bytes: (bytes.hex, bytes.fromhex),
}
_PARSERS = {kind.__name__: parse for kind, (_, parse) in _PLAIN.items()}


class Leaf(NamedTuple):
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


def describe(name: str, value: Any) -> Leaf:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{shown(name)} is traced. Save and load outside jit.")
    if is_plain(value):
        return Leaf(type(value).__name__, text=_PLAIN[type(value)][0](value))
    if is_array(value):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            impl = str(jax.random.key_impl(value)) if isinstance(value, jax.Array) else ""
            return Leaf("key", str(value.dtype), value.shape, text=impl)
        if _dtype(value.dtype.name) is None:
            raise TypeError(f"{shown(name)} has the dtype {value.dtype}, which cannot be stored")
        if isinstance(value, np.ndarray | np.generic):
            kind = "numpy" if isinstance(value, np.ndarray) else "scalar"
            return Leaf(kind, value.dtype.name, value.shape)
        return Leaf("jax", value.dtype.name, value.shape, bool(value.weak_type))
    if callable(value) or isinstance(value, np.dtype):
        return Leaf("code")
    remedy = "Convert it with devices.put." if is_tensor(value) else "Use arrays or plain values."
    raise TypeError(f"{shown(name)} is a {type(value).__name__}, which cannot be stored. {remedy}")


def contents(name: str, value: Any, leaf: Leaf) -> Any:
    """The array that holds the leaf's bits, still where it lies."""
    if isinstance(value, jax.ShapeDtypeStruct):
        raise TypeError(f"{shown(name)} is a ShapeDtypeStruct, which has no values to save")
    if isinstance(value, jax.Array) and value.is_deleted():
        raise ValueError(f"{shown(name)} was donated. Save the state that the step returned.")
    return jax.random.key_data(value) if leaf.kind == "key" else value


def stored_as(array: Any) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """A dtype that safetensors lacks, such as int4, is stored as bytes along one more axis."""
    dtype = array.dtype.newbyteorder("=")
    if dtype in CODES:
        return dtype, array.shape
    return np.dtype(np.uint8), (*array.shape, dtype.itemsize)


def to_host(array: Any) -> Array:
    if isinstance(array, jax.Array):
        if array.size == 0:
            return np.empty(array.shape, array.dtype)
        if {device.platform for device in array.devices()} != {"cpu"} or len(array.devices()) > 1:
            # An array keeps its host copy for as long as it lives, so ask a short-lived twin.
            shards = [shard.data for shard in array.addressable_shards]
            array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)
    return np.asarray(array)


def sharding_of(template: Any) -> Any:
    """Where `template` is bound to lie, or `None` if JAX may move it."""
    if isinstance(template, jax.Array):
        return template.sharding if template.committed else None
    sharding = getattr(template, "sharding", None)
    if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, AbstractMesh):
        # `eval_shape` knows a mesh's axes but not its devices.
        mesh = jax.sharding.get_mesh()
        return None if mesh.empty else NamedSharding(mesh, sharding.spec)
    return sharding


def restore(array: Any, saved: Leaf, template: Any) -> Any:
    """The leaf for stored `array`: like `template` if that is an array, else as it was saved."""
    wanted = describe("", template) if is_array(template) else saved
    if isinstance(array, np.ndarray) and saved.kind != "key" and array.dtype.name != saved.dtype:
        array = as_bytes(array).view(_dtype(saved.dtype)).reshape(saved.shape)
    if wanted.kind == "scalar":
        return array[()]
    if wanted.kind == "numpy" or narrows(array.dtype):
        return array
    if isinstance(array, np.ndarray):
        array = _put(array, template)
    if saved.kind == "key":
        return jax.random.wrap_key_data(array, impl=saved.text)
    # The saved type is the one that the unbroken run would have passed to its next step.
    if (saved if saved.kind == "jax" else wanted).weak:
        return convert_element_type_p.bind(
            array, new_dtype=array.dtype, weak_type=True, sharding=None
        )
    return array


def narrows(dtype: Any) -> bool:
    """Whether JAX would drop bits of this dtype, as it does for float64 without x64."""
    return bool(jax.dtypes.canonicalize_dtype(dtype) != np.dtype(dtype))


def _put(array: Array, template: Any) -> Any:
    sharding = sharding_of(template)
    if sharding is not None and not sharding.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
    if sharding is None and isinstance(template, jax.Array):
        with jax.default_device(next(iter(template.sharding.device_set))):
            return jax.device_put(array, may_alias=False)
    return jax.device_put(array, sharding, may_alias=False)


def _dtype(name: str) -> Any:
    dtype = getattr(vars(jnp).get(name), "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else None
