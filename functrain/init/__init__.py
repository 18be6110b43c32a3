"""Initial weights: PyTorch's initializers and defaults, pretrained layers, and seeding."""

from functrain.init._initializers import (
    calculate_gain,
    constant,
    default_bias,
    default_kernel,
    dirac,
    eye,
    kaiming_normal,
    kaiming_uniform,
    normal,
    ones,
    orthogonal,
    sparse,
    trunc_normal,
    uniform,
    xavier_normal,
    xavier_uniform,
    zeros,
)
from functrain.init._pretrained import copy_pretrained, tie_pretrained
from functrain.init._seed import seed_everything
from functrain.init._whole_model import init_weights, reset_parameters

__all__ = [
    "calculate_gain",
    "constant",
    "copy_pretrained",
    "default_bias",
    "default_kernel",
    "dirac",
    "eye",
    "init_weights",
    "kaiming_normal",
    "kaiming_uniform",
    "normal",
    "ones",
    "orthogonal",
    "reset_parameters",
    "seed_everything",
    "sparse",
    "tie_pretrained",
    "trunc_normal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]
