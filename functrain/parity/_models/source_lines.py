"""The line of the user's code that wrote a jaxpr's equation."""

import functools
import linecache
import os
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

from jax.extend.core import JaxprEqn

_LIBRARIES = ("jax", "jaxlib", "jaxtyping", "flax", "equinox", "optax", "functrain")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"

    @property
    def short(self) -> str:
        return f"{Path(self.file).name}:{self.number}"

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def user_line(equation: JaxprEqn) -> Line | None:
    """The innermost line outside the libraries, within the trace that made `equation`."""
    traceback = equation.source_info.traceback
    if traceback is None:
        return None
    for frame in traceback.frames:
        if not _is_library(frame.file_name):
            return Line(frame.file_name, frame.line_num)
        # JAX caches traces, so the frames further out may be those of some earlier caller.
        if frame.function_name.startswith("trace_to_jaxpr"):
            break
    return None


@functools.lru_cache(maxsize=1024)
def _is_library(file: str) -> bool:
    for name in _LIBRARIES:
        folders = getattr(sys.modules.get(name), "__path__", ())
        if any(file.startswith(folder + os.sep) for folder in folders):
            return True
    is_installed = "site-packages" in file or "dist-packages" in file
    in_python = file.startswith((sysconfig.get_path("stdlib") + os.sep, "<frozen", "<string>"))
    return in_python and not is_installed
