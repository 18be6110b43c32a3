"""Arithmetic that stays right in float32, and new state that lies where its weights lie."""
