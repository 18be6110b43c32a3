"""PyTorch's files, read and written without torch."""

from functrain.interop._files.loading import load
from functrain.interop._files.placeholder import Placeholder
from functrain.interop._files.saving import save

__all__ = ["Placeholder", "load", "save"]
