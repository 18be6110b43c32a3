"""Moving data to devices."""

from functrain.devices._put import put

__all__ = ["put"]
