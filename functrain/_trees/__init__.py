"""Pytrees as leaves by name, and the classes that our own state is made of."""
