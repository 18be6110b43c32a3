"""Checkpoints that are whole or absent, and that notice damage."""

from functrain.checkpoint._latest import latest
from functrain.checkpoint._load import load, load_partial, verify
from functrain.checkpoint._manager import Manager
from functrain.checkpoint._match import LeftOut
from functrain.checkpoint._save import save, write_json

__all__ = ["LeftOut", "Manager", "latest", "load", "load_partial", "save", "verify", "write_json"]
