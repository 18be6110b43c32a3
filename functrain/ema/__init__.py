"""Moving averages of weights and buffers."""

from functrain.ema._average import init, update
from functrain.ema._batch_norm import update_bn
from functrain.ema._decay import decay_schedule, equal_weights

__all__ = ["decay_schedule", "equal_weights", "init", "update", "update_bn"]
