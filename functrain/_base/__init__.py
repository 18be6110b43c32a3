"""Argument checks, type aliases, text tables and optional packages."""
