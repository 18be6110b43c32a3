"""Measurements: one harness, and one module for each question."""
