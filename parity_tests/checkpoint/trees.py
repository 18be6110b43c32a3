"""version_1.safetensors names this module and this class, so neither can move."""

from typing import Any, NamedTuple


class Pair(NamedTuple):
    first: Any
    second: Any
