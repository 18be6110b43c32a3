"""torch's tensors as numpy views of their storages, and pickled numpy values.

Both are rebuilt from checked parts: numpy's own `__setstate__` trusts its input.
"""

import math
import re
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from functrain.interop.files.limits import BadFile, Budget
from functrain.interop.files.placeholder import Placeholder

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

# The older dtypes each have a storage class. The newer ones are stored as untyped bytes.
STORAGE_CLASSES = {
    "bool": "BoolStorage",
    "uint8": "ByteStorage",
    "int8": "CharStorage",
    "int16": "ShortStorage",
    "int32": "IntStorage",
    "int64": "LongStorage",
    "bfloat16": "BFloat16Storage",
    "float16": "HalfStorage",
    "float32": "FloatStorage",
    "float64": "DoubleStorage",
    "complex64": "ComplexFloatStorage",
    "complex128": "ComplexDoubleStorage",
}
_UNTYPED = (
    *("uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
DTYPES: dict[str, DType] = {
    name: np.dtype(getattr(jnp, name)) for name in (*STORAGE_CLASSES, *_UNTYPED)
}
STORAGE_DTYPES = {
    f"{module}.{storage}": DTYPES[name]
    for name, storage in STORAGE_CLASSES.items()
    for module in ("torch", "torch.cuda")
}

_MAX_AXES = 64  # numpy's own limit

_PLAIN_CODE = re.compile(r"[biufcSU][1-9]\d{0,7}|O[48]")


def is_size(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**63


def checked_sizes(values: Any, what: str) -> tuple[int, ...]:
    if not isinstance(values, tuple | list) or len(values) > _MAX_AXES:
        raise BadFile(f"an array's {what} is not a sequence of at most {_MAX_AXES} integers")
    if not all(map(is_size, values)):
        raise BadFile(f"an array's {what} holds something other than a size")
    return tuple(values)


@dataclass(frozen=True)
class StorageId:
    """How a pickle refers to bytes that lie elsewhere in the file."""

    key: str
    dtype: DType
    nbytes: int

    @classmethod
    def parse(cls, reference: Any) -> "StorageId":
        match reference:
            case (str("storage"), Placeholder(name), str(key), _, count, *view) if is_size(count):
                if any(part is not None for part in view):
                    raise BadFile("it holds a storage view, which torch last wrote before 0.4")
                if name.endswith(".UntypedStorage"):
                    return cls(key, np.dtype(np.uint8), count)
                if name not in STORAGE_DTYPES:
                    raise BadFile(f"it holds a {name}, which numpy cannot represent")
                return cls(key, STORAGE_DTYPES[name], count * STORAGE_DTYPES[name].itemsize)
        raise BadFile("it refers to data in a way that torch.save does not")


def strided(
    budget: Budget, storage: Any, dtype: Any, offset: Any, shape: Any, strides: Any, flags: Any
) -> Array:
    if isinstance(dtype, Placeholder):
        raise BadFile(f"it holds a tensor of {dtype.name}, which numpy cannot represent")
    if not (isinstance(storage, np.ndarray) and isinstance(dtype, np.dtype)):
        raise BadFile("a tensor has no storage or no dtype")
    if dtype.hasobject or storage.dtype.hasobject:  # bytes must never be taken for pointers
        raise BadFile("a tensor holds Python objects")
    if dtype.metadata:  # the mark that says it is torch's
        dtype = DTYPES[dtype.name]
    shape, strides = checked_sizes(shape, "shape"), checked_sizes(strides, "strides")
    if len(shape) != len(strides) or not is_size(offset):
        raise BadFile(f"a tensor of shape {shape} has a bad offset, or strides {strides}")
    if 0 in shape:
        return np.empty(shape, dtype)
    held = storage.nbytes // dtype.itemsize
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if last >= held:
        raise BadFile(
            f"a tensor of shape {shape}, strides {strides} and offset {offset} "
            f"leaves its storage of {held} elements"
        )
    # An expanded tensor is free here, but not for whoever copies it.
    if math.prod(shape) * dtype.itemsize > max(storage.nbytes, budget.cap):
        raise budget.exceeded(f"an expanded tensor of shape {shape}")
    steps = [stride * dtype.itemsize for stride in strides]
    array = np.ndarray(shape, dtype, storage.view(np.uint8), offset * dtype.itemsize, steps)
    for flag, apply in (("conj", np.conjugate), ("neg", np.negative)):  # torch defers these
        if flags and flags.get(flag):
            budget.charge(array.nbytes, "a conjugated or negated tensor")
            array = np.asarray(apply(array))
    return array


def densified(budget: Budget, layout: Any, parts: Any) -> Array:
    if not (isinstance(layout, str) and layout == "torch.sparse_coo"):
        raise BadFile("it holds a compressed sparse tensor. Save it with .to_dense()")
    indices, values, shape = parts[0], parts[1], checked_sizes(parts[2], "shape")
    if not (isinstance(indices, np.ndarray) and isinstance(values, np.ndarray)):
        raise BadFile("a sparse tensor has no indices or no values")
    if (
        indices.dtype != np.int64
        or values.dtype.hasobject
        or indices.ndim != 2
        or len(indices) > len(shape)
        or values.shape != (indices.shape[1], *shape[len(indices) :])
    ):
        raise BadFile(f"a sparse tensor's indices and values do not fit its shape {shape}")
    size = math.prod(shape) * values.itemsize + indices.nbytes + values.nbytes
    budget.charge(size, f"a sparse tensor of shape {shape}")
    if (indices < 0).any():
        raise BadFile("a sparse tensor has a negative index")
    dense = np.zeros(shape, values.dtype)
    np.add.at(dense, tuple(indices), values)
    return dense


def dtype_from(args: tuple[Any, ...], state: Any) -> DType | None:
    """`None` for records, dates and whatever else is left as a placeholder."""
    match args, state:
        case (str(code), *_), (_, str(order), None, None, None, *_):
            if _PLAIN_CODE.fullmatch(code) and order in ("<", ">", "|", "="):
                return np.dtype(order + code)
        case (Placeholder(name), *_), _ if name.startswith("ml_dtypes."):
            return DTYPES.get(name.removeprefix("ml_dtypes."))
    return None


def array_from(budget: Budget, data: Any, dtype: Any, shape: Any, fortran: bool) -> Array | None:
    if not isinstance(dtype, np.dtype):
        return None
    shape = checked_sizes(shape, "shape")
    count = math.prod(shape)
    if isinstance(data, str):  # Python 2 wrote bytes as text
        data = data.encode("latin1")
    if dtype.hasobject:
        fits = isinstance(data, list) and len(data) == count
    else:
        fits = isinstance(data, bytes | bytearray) and len(data) == count * dtype.itemsize
    if not fits:
        raise BadFile(f"a numpy array's data does not fit its shape {shape} and dtype {dtype}")
    budget.charge(count * dtype.itemsize, "its numpy arrays")
    if isinstance(data, list):
        return np.fromiter(data, object, count).reshape(shape)
    flat = np.frombuffer(data, dtype).astype(dtype if dtype.isnative else dtype.newbyteorder())
    if dtype.kind == "U" and flat.view(np.uint32).max(initial=0) > 0x10FFFF:
        raise BadFile("a numpy string is not Unicode")
    return flat.reshape(shape, order="F" if fortran else "C")
