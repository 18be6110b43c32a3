"""The `functrain` command."""

from functrain.cli._main import main

__all__ = ["main"]
