"""The buffers through which arrays pass from a file to their devices."""

from collections import deque

import jax
import jax.numpy as jnp

from functrain._core.transfer import LARGE_BYTES, lies_in, staging_buffer
from functrain._io.safetensors_file import Array

AHEAD_BYTES = 16 << 20
"""How much may be on its way, both from the file and to the devices, beside one array."""


class Staging:
    """Fresh memory costs more than reading into it, so a buffer is used again once it is free."""

    def __init__(self) -> None:
        self._lent: dict[str, Array] = {}
        self._copying: deque[tuple[Array, jax.Array]] = deque()
        self._free: list[Array] = []

    def buffer_for(self, name: str, size: int) -> Array:
        if size < LARGE_BYTES:
            return staging_buffer(size)
        while sum(buffer.size for buffer, _ in self._copying) > AHEAD_BYTES:
            buffer, copy = self._copying.popleft()
            copy.block_until_ready()
            if not lies_in(copy, buffer):
                self._free.append(buffer)
        self._free = [buffer for buffer in self._free if size <= buffer.size <= 2 * size]
        self._lent[name] = self._free.pop() if self._free else staging_buffer(size)
        return self._lent[name][:size]

    def became(self, name: str, leaf: object) -> None:
        """Say what was made of the buffer. One that stays a numpy array is never used again."""
        buffer = self._lent.pop(name, None)
        if buffer is None or not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
            return
        if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            self._copying.append((buffer, leaf))
