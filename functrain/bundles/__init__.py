"""The ready-made optimizers of the ELIAS project. See "Five ported projects" in the manual."""

from functrain.bundles._elias import base, elias

__all__ = ["base", "elias"]
