"""Each rule's counterpart in PyTorch, and what a comparison with it must allow for."""

import torch

from parity_tests.helpers.optimizer_runs import SHAPES
from parity_tests.reference.hf_adamw import HFAdamW


class DenseSparseAdam(torch.optim.SparseAdam):
    """torch's SparseAdam, given the rows of a dense gradient that are not all zero."""

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and not param.grad.is_sparse:
                    param.grad = param.grad.to_sparse(sparse_dim=1)
        super().step()


TORCH = {
    "adadelta": torch.optim.Adadelta,
    "adafactor": torch.optim.Adafactor,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamax": torch.optim.Adamax,
    "adamw": torch.optim.AdamW,
    "asgd": torch.optim.ASGD,
    "hf_adamw": HFAdamW,
    "muon": torch.optim.Muon,
    "nadam": torch.optim.NAdam,
    "radam": torch.optim.RAdam,
    "rmsprop": torch.optim.RMSprop,
    "rprop": torch.optim.Rprop,
    "sgd": torch.optim.SGD,
    "sparse_adam": DenseSparseAdam,
}
WITHOUT_DECAY = ("rprop", "sparse_adam")
FLOAT64_BOUNDS = {"asgd": "float64 ASGD", "nadam": "float64 NAdam", "radam": "float64"}


def shapes_for(name):
    if name == "muon":
        return {"weight": (16, 8), "bias": (6, 12), "conv": (8, 8)}
    return {key: shape for key, shape in SHAPES.items() if shape or name != "sparse_adam"}


def bound_for(name, dtype):
    if name == "muon":
        return "Muon"
    if dtype != "float64":
        return str(dtype)
    return FLOAT64_BOUNDS.get(name, "float64 rule")
