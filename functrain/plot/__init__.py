"""Pictures of schedules, runs, gradients and averages. They need the `plot` extra.

Each function draws on the matplotlib axes that it is given, or on a new figure, and returns them.
The explorer is a panel for notebooks, and needs the `explorer` extra.
"""

from functrain.plot._explorer.panel import explorer
from functrain.plot._precision import ema_memory, gradient_range
from functrain.plot._run import run
from functrain.plot._schedules import gallery, schedules

__all__ = ["ema_memory", "explorer", "gallery", "gradient_range", "run", "schedules"]
