"""torch's dtypes and storage classes, as numpy dtypes."""

from typing import Any

import jax.numpy as jnp
import numpy as np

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
