"""Optional packages, imported by the function that needs them."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which of functrain's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The package is there, and something that it needs is not.
        raise ModuleNotFoundError(
            f"this needs {module}, which is not installed: pip install 'functrain[{extra}]'",
            name=error.name,
        ) from error
