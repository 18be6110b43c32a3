"""The schedulers that neither torch nor transformers ships, each as a `LambdaLR`."""

import math

import torch
from torch.optim.lr_scheduler import LambdaLR


def linear_warmup(optimizer, warmup_steps):
    """AniGen's: from `1 / warmup_steps` up to 1, where it stays."""
    return LambdaLR(optimizer, lambda step: (step + 1) / warmup_steps if step < warmup_steps else 1)


def warmup_cosine(optimizer, warmup_steps, total_steps, min_ratio=0.0):
    """The detector's: the same warm-up, then half a cosine down to `min_ratio`."""
    span = max(1, total_steps - warmup_steps)

    def factor(step):
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        angle = math.pi * min(1, (step - warmup_steps) / span)
        return min_ratio + (1 - min_ratio) * (1 + math.cos(angle)) / 2

    return LambdaLR(optimizer, factor)


def switched_linear(optimizer, warmup_steps, total_steps, mult, switch_step):
    """TransformerCVAE's: transformers' linear schedule, times `mult` before `switch_step`."""
    from transformers import get_linear_schedule_with_warmup

    # A scheduler changes its optimizer when built, so the factor comes from a spare one.
    spare = torch.optim.SGD([torch.zeros(1)])
    (linear,) = get_linear_schedule_with_warmup(spare, warmup_steps, total_steps).lr_lambdas
    return LambdaLR(optimizer, lambda step: linear(step) * (mult if step < switch_step else 1))
