"""Weights for the ported models."""

import torch


def randomized(model):
    """With no weight left at all zeros or all ones, as after training."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.min() == tensor.max():
                tensor.add_(0.2 * torch.randn_like(tensor))
            if name.endswith("running_var"):
                tensor.abs_()
    return model.eval()


def arrays(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}
