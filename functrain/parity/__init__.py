"""Find where a JAX run parts from its PyTorch original, and port an optimizer in one call."""

from functrain.parity._compare import compare
from functrain.parity._port import Port, port
from functrain.parity._record_jax import JaxRecorder, record_jax
from functrain.parity._record_torch import TorchRecorder, record_torch
from functrain.parity._replay import replay
from functrain.parity._report import Report

__all__ = [
    "JaxRecorder",
    "Port",
    "Report",
    "TorchRecorder",
    "compare",
    "port",
    "record_jax",
    "record_torch",
    "replay",
]
