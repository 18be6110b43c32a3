"""A whole PyTorch program in JAX: its model, loss, update and data, with a proof."""

from functrain._take_over.run import Run, take_over

__all__ = ["Run", "take_over"]
