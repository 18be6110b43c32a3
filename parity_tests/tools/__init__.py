"""Programs for maintainers, each run with `python -m`."""
