"""Learning-rate schedules with PyTorch's values.

Each is an `optax.Schedule`: a function from the number of an update, counted from 0, to its rate.
Any step can be asked for directly, also an array of steps. Lengths may be fractional.
"""

from functrain.schedules._warmup import linear_warmup, linear_warmup_decay, switch, warmup_cosine

__all__ = ["linear_warmup", "linear_warmup_decay", "switch", "warmup_cosine"]
