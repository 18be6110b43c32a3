"""Deciding whether two runs agree, and where they first part."""
