"""torch's SparseAdam, for dense gradients."""

import torch


class DenseSparseAdam(torch.optim.SparseAdam):
    """It is given the rows of a dense gradient that are not all zero."""

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None and not param.grad.is_sparse:
                    param.grad = param.grad.to_sparse(sparse_dim=1)
        super().step()
