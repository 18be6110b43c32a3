"""A comparison of a converted model with its module that shares no code with `from_torch`'s."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from functrain import models
from functrain._core.tensors import on_host
from functrain.models import draws


class Function(nn.Module):
    """`function(self, *inputs)` as a module with these parameters, buffers and layers."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def host(value):
    array = on_host(value)
    return array.astype(np.float32) if array.dtype == jnp.bfloat16 else array


def shares(shape):
    return np.cos(np.arange(np.prod(shape, dtype=int), dtype=np.float32)).reshape(shape) + 1.5


def assert_close(actual, expected, what, tolerance=1e-4, only_finite=False):
    actual, expected = host(actual), host(expected)
    assert actual.shape == expected.shape, f"{what}: {actual.shape} for {expected.shape}"
    assert actual.dtype.kind == expected.dtype.kind, f"{what}: {actual.dtype} for {expected.dtype}"
    finite = np.isfinite(expected)
    if only_finite:
        actual, expected = actual[finite], expected[finite]
    scale = np.abs(expected[np.isfinite(expected)].astype(complex)).max(initial=0.5)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * scale, err_msg=what)


def in_torch_order(outputs, like):
    """The leaves of JAX's outputs, whose dicts `jit` has sorted."""
    if isinstance(like, dict):
        return [
            leaf
            for key in like
            if key in outputs
            for leaf in in_torch_order(outputs[key], like[key])
        ]
    if isinstance(like, tuple | list):
        return [leaf for pair in zip(outputs, like, strict=True) for leaf in in_torch_order(*pair)]
    return [] if like is None else [(outputs, like)]


class Comparison:
    """Outputs, buffers and gradients, for any inputs of a module in its present mode."""

    def __init__(self, module, model):
        self.module, self.model = module, model
        self.step = jax.jit(jax.grad(self._total, (0, 1), has_aux=True, allow_int=True))

    def _apply(self, params, inputs):
        buffers, train = self.model.buffers, self.module.training
        return self.model.apply(params, buffers, inputs, train, jax.random.key(1))

    def _total(self, params, inputs):
        outputs, buffers = self._apply(params, inputs)
        total = 0.0
        for output in map(jnp.asarray, jax.tree.leaves(outputs)):
            if jnp.issubdtype(output.dtype, jnp.floating):
                total += (output * shares(output.shape)).sum()
        return total, (outputs, buffers)

    def assert_agrees(self, inputs, tolerance=1e-4, gradients=None):
        """`gradients` says for each tensor among the inputs whether to compare its gradient."""
        module, params = self.module, self.model.params
        arrays = tree_map_only(torch.Tensor, lambda tensor: np.array(host(tensor)), inputs)
        (of_params, of_inputs), (outputs, buffers) = self.step(params, arrays)
        before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        wanted = iter(gradients or [x.is_floating_point() for x in tensors_of(inputs)])
        inputs = tree_map_only(
            torch.Tensor, lambda x: x.detach().clone().requires_grad_(next(wanted)), inputs
        )
        given = tree_map_only(torch.Tensor, torch.clone, inputs)
        module.zero_grad()
        with draws.Replay(draws.made_by(self._apply, params, arrays)) as replay:
            expected = module(**given) if isinstance(given, dict) else module(*given)
            terms = []
            for index, (actual, output) in enumerate(in_torch_order(outputs, expected)):
                assert_close(actual, output, f"output {index}", tolerance)
                if getattr(output, "requires_grad", False) and output.is_floating_point():
                    terms.append((output * torch.as_tensor(shares(output.shape))).sum())
            for name, buffer in module.named_buffers():
                assert_close(buffers[name], buffer, name, tolerance)
            if terms:
                sum(terms).backward()
        assert replay.problems() == []
        pairs = [(of_params[n], p, n) for n, p in module.named_parameters()]
        pairs += [(a, x, "an input") for a, x in in_torch_order(of_inputs, inputs)]
        for actual, tensor, name in pairs:
            if getattr(tensor, "requires_grad", False):
                gradient = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad.clone()
                assert_close(
                    actual, gradient, f"the gradient of {name}", tolerance, only_finite=True
                )
        module.load_state_dict(before)


def converted(module, inputs, *others, **options):
    """The model, once it has agreed with the module on `inputs` and on `others`."""
    model = models.from_torch(module, inputs, check=False, **options)
    comparison = Comparison(module, model)
    for given in (inputs, *others):
        comparison.assert_agrees(given)
    return model


def tensors_of(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]
