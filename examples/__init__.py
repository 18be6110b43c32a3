"""Short programs to copy. Run one with `python -m examples.NAME`."""
