"""Pickled numpy values, rebuilt from checked parts: numpy's own `__setstate__` trusts its input."""

import math
import re
from typing import Any

import numpy as np

from functrain.interop.files.dtypes import DTYPES, Array, DType
from functrain.interop.files.limits import BadFile, Budget
from functrain.interop.files.placeholder import Placeholder
from functrain.interop.files.tensors import checked_sizes

_PLAIN_CODE = re.compile(r"[biufcSU][1-9]\d{0,7}|O[48]")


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
