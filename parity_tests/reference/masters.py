"""AniGen's mixed precision: one flat master, a log scale and an adaptive clipping threshold."""

import collections
import math

import numpy as np
import torch


def _vector(tensors):
    vector = torch.nn.utils.parameters_to_vector([t.detach().contiguous() for t in tensors])
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


class FlatMaster:
    """One vector in at least float32 that stands for all the tensors of `model`, a dict."""

    def __init__(self, model):
        self.model = model
        self.vector = torch.nn.Parameter(_vector(model.values()))

    def named(self, vector):
        """Views of `vector` with the model's names and shapes."""
        pieces = vector.detach().split([p.numel() for p in self.model.values()])
        pairs = zip(self.model.items(), pieces, strict=True)
        return {name: piece.view(param.shape) for (name, param), piece in pairs}

    def take_grads(self):
        """A missing gradient counts as zeros."""
        self.vector.grad = _vector(
            torch.zeros_like(p) if p.grad is None else p.grad for p in self.model.values()
        )

    @torch.no_grad()
    def write_back(self):
        for name, value in self.named(self.vector).items():
            self.model[name].copy_(value)


class LogScaler:
    """The exponent is a Python float, so it is summed in float64."""

    def __init__(self, init=20.0, growth=1e-3):
        self.exponent, self.growth = init, growth

    def scale(self, tensor):
        return tensor * 2**self.exponent

    def unscale(self, tensor):
        return tensor * (1 / 2**self.exponent)

    def update(self, finite):
        self.exponent += self.growth if finite else -1


class PercentileClipper:
    def __init__(self, max_norm=1.0, percentile=95.0, window=1000):
        self.max_norm, self.percentile = max_norm, percentile
        self.norms = collections.deque(maxlen=window)

    @property
    def threshold(self):
        if len(self.norms) < self.norms.maxlen:
            return self.max_norm
        return min(self.max_norm, float(np.percentile(self.norms, self.percentile)))

    def __call__(self, params):
        norm = torch.nn.utils.clip_grad_norm_(params, self.threshold)
        if math.isfinite(norm):
            self.norms.append(float(norm))
        return norm
