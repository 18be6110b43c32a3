"""Find where a JAX run parts from its PyTorch original, and port an optimizer in one call."""

from functrain.parity._batch_norm import with_unbiased_variance
from functrain.parity._judging.compare import compare
from functrain.parity._judging.replay import replay
from functrain.parity._models.compare import compare_models
from functrain.parity._models.report import ModelReport
from functrain.parity._port import Port, port
from functrain.parity._recording.jax_loop import JaxRecorder, record_jax
from functrain.parity._recording.torch_loop import TorchRecorder, record_torch
from functrain.parity._report import Report

__all__ = [
    "JaxRecorder",
    "ModelReport",
    "Port",
    "Report",
    "TorchRecorder",
    "compare",
    "compare_models",
    "port",
    "record_jax",
    "record_torch",
    "replay",
    "with_unbiased_variance",
]
