"""PyTorch models as pure JAX functions, converted and not ported by hand."""

from functrain.models._converting import from_torch
from functrain.models._errors import ConversionError
from functrain.models._model import Model

__all__ = ["ConversionError", "Model", "from_torch"]
