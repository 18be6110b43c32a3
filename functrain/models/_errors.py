"""Why a module cannot be converted."""


class ConversionError(Exception):
    """The module does something that JAX cannot follow, or the result differs from the module."""


class MismatchError(ConversionError):
    """The converted model and the module gave different numbers."""
