"""The optimizer bundles of ELIAS, as compositions of `optim` and `schedules`."""

from functrain.bundles._elias import base, elias

__all__ = ["base", "elias"]
