"""One tiny model and its data in both frameworks, for runs that cross to JAX and back.

Its two hidden layers have one shape and are not in alphabetical order, so a wrong order shows.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from functrain import interop

BATCHES = np.random.default_rng(0).normal(size=(64, 8, 4)).astype(np.float32)
# What the file of a plain loop cannot tell.
PLAIN = {"max_grad_norm": None, "accumulate": None, "dtype": None, "schedule": None}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.head = torch.nn.Linear(4, 1)

    def forward(self, x):
        """The loss."""
        x = torch.as_tensor(x)
        return (self.head(self.k(self.q(x).tanh()).tanh()) - 3 * x[:, :1]).square().mean()


def like():
    def linear(outputs):
        shapes = {"kernel": (4, outputs), "bias": (outputs,)}
        return {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}

    return {"q": linear(4), "k": linear(4), "head": linear(1)}


def loss_fn(params, x):
    def linear(name, x):
        return x @ params[name]["kernel"] + params[name]["bias"]

    hidden = jnp.tanh(linear("k", jnp.tanh(linear("q", x))))
    return jnp.mean((linear("head", hidden) - 3 * x[:, :1]) ** 2)


def decay_groups(model):
    matrices = [param for param in model.parameters() if param.ndim > 1]
    others = [param for param in model.parameters() if param.ndim <= 1]
    return [{"params": matrices}, {"params": others, "weight_decay": 0.0}]


def advanced(trainer, state, batches):
    step = jax.jit(trainer.step)
    for batch in batches:
        state, _ = step(state, batch)
    return state


def assert_at_step(path, step, **facts):
    """A script that resumes from an unchanged checkpoint would come to the same end too."""
    assert interop.read_schedules(path, **facts)[0].step == step


def asked(function, *arguments, **keywords):
    """The keywords that a call asks for."""
    with pytest.raises(interop.MissingFacts) as error:
        function(*arguments, **keywords)
    return set(error.value.questions)


def assert_same_end(unbroken, resumed, start=None):
    """Each tensor is within 1e-4 of the distance that it travelled in the unbroken run."""
    start = Net().state_dict() if start is None else start
    assert unbroken.keys() == resumed.keys()
    travelled = {name: float((unbroken[name] - start[name]).abs().max()) for name in unbroken}
    assert any(travelled.values())
    for name, distance in travelled.items():
        error = float((resumed[name] - unbroken[name]).abs().max())
        assert error <= 1e-4 * distance, f"{name} is {error:g} off, and has travelled {distance:g}"
