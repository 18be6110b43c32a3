"""An exponential moving average of a `state_dict`."""

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn


class Average:
    """Starts from the tensors, blends the floating ones and copies the others.

    By default it blends as `AveragedModel` does. `two_products` is the detector's arithmetic,
    `decay * average + (1 - decay) * value`, whose two weights do not add up to 1 in float32.
    """

    def __init__(self, tensors, decay, two_products=False):
        self.tensors = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        self.decay, self.two_products = decay, two_products

    @torch.no_grad()
    def update(self, tensors):
        for name, average in self.tensors.items():
            if not average.is_floating_point():
                average.copy_(tensors[name])
            elif self.two_products:
                average.mul_(self.decay).add_(tensors[name], alpha=1 - self.decay)
            else:
                get_ema_multi_avg_fn(self.decay)([average], [tensors[name]], None)
