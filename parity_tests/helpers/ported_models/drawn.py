"""Small drawn models, as they are before training, and faults to plant in their source."""

import ast
import copy
import random
import re

import jax
import numpy as np
import torch
from torch import nn

from functrain import models

BATCH, LENGTH, WIDTH, WORDS = 3, 5, 8, 11
ACTIVATIONS = [nn.GELU, nn.ReLU, nn.SiLU, nn.Tanh]


class Adapted(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


class Gated(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(draw.choice([0.0, 0.1, 0.25]))
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.act = draw.choice(ACTIVATIONS)()
        self.gate = nn.Parameter(torch.full(draw.choice([(), (WIDTH,)]), draw.choice([0.0, 1e-6])))
        nn.init.zeros_(self.first.bias)
        nn.init.zeros_(self.second.bias)

    def forward(self, x):
        return x + self.gate * self.second(self.drop(self.act(self.first(self.norm(x)))))


class Convolved(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.conv, self.norm = (
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1, bias=False),
            nn.BatchNorm1d(WIDTH),
        )
        self.act = draw.choice(ACTIVATIONS)()
        nn.init.constant_(self.norm.weight, draw.choice([0.0, 1.0]))

    def forward(self, x):
        return self.act(x + self.norm(self.conv(x.mT)).mT)


class Taught(nn.Module):
    def __init__(self, _):
        super().__init__()
        self.student = nn.Linear(WIDTH, WIDTH)
        nn.init.zeros_(self.student.bias)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, x):
        return x + self.student(x) * self.teacher(x.detach())


def encoder(draw):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, draw.choice([0.0, 0.1]), batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # its layers start equal


def drawn_model(draw):
    torch.manual_seed(draw.randrange(2**31))
    if draw.random() < 0.5:
        first, x = nn.Linear(WIDTH, WIDTH), torch.randn(BATCH, LENGTH, WIDTH)
    else:
        first, x = nn.Embedding(WORDS, WIDTH, padding_idx=0), torch.randint(WORDS, (BATCH, LENGTH))
        x[0, -1] = 0
    kinds = [Adapted, Gated, Convolved, Taught, encoder]
    kinds = draw.choices(kinds, [3, 5, 4, 2, 1], k=draw.randint(1, 2))
    head = nn.Linear(WIDTH, WIDTH)
    if draw.random() < 0.3:
        nn.init.zeros_(head.weight)
    module = nn.Sequential(first, *(kind(draw) for kind in kinds), head)
    return module.train(draw.random() < 0.6), x


WEIGHT = r"p(\[[^]]+\])*\['{}'\]"
ACTIVATION = r"(jax\.nn\.|jnp\.)?(gelu|relu|silu|tanh)\((?P<x>.*)\)"
DROPOUT = r"dropout\((?P<x>.*), (?P<rate>0\.\d+), (?P<rest>.*)\)"
# Each fault: an expression of the source, and what to put in its place.
FAULTS = {
    "no bias": (WEIGHT.format(r"\w*bias"), r"jnp.zeros(\g<0>.shape)"),
    "no scale in a norm": (WEIGHT.format(r"norm\d?'\]\['weight"), r"jnp.ones(\g<0>.shape)"),
    "no gate or adapter": (WEIGHT.format(r"(gate|up'\]\['weight)"), r"jnp.zeros(\g<0>.shape)"),
    "frozen weight": (WEIGHT.format(r"\w*(weight|bias|gate)"), r"jax.lax.stop_gradient(\g<0>)"),
    "transposed kernel": (WEIGHT.format(r"(first|second|linear\d)'\]\['weight"), r"\g<0>.T"),
    "student for teacher": (r"p\['teacher'\](.*)", r"jax.lax.stop_gradient(p['student']\1)"),
    "other activation": (ACTIVATION, r"jax.nn.elu(\g<x>)"),
    "no stop_gradient": (r"jax\.lax\.stop_gradient\((\w+)\)", r"\1"),
    "no dropout": (DROPOUT, r"\g<x>"),
    "dropout's rate": (DROPOUT, r"dropout(\g<x>, 2 * \g<rate>, \g<rest>)"),
    "extra dropout": (
        ACTIVATION,
        r"(\g<0> * jax.random.bernoulli(jax.random.key(1), 0.8, (3, 5, 8)))",
    ),
    "momentum": (r"(running_statistics\(.*), 0\.1\)", r"\1, 0.01)"),
    "no padding_idx": (r"(embedding\(.*), padding_idx=0\)", r"\1)"),
}


def faulty_sources(source, draw):
    """Each fault that can be planted in `source`, at one drawn place, in a drawn order."""
    for fault in draw.sample(list(FAULTS), len(FAULTS)):
        (pattern, replacement), tree, places = FAULTS[fault], ast.parse(source), []
        for node in ast.walk(tree):
            is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
            if isinstance(node, ast.Call | ast.Subscript) and is_read:
                places += [node] * bool(re.fullmatch(pattern, ast.unparse(node)))
        if places:
            node = draw.choice(places)
            text = re.fullmatch(pattern, ast.unparse(node)).expand(replacement)
            node.__class__, node.__dict__ = ast.Name, {"id": text}
            yield fault, ast.unparse(tree)


class DrawnModel:
    """One drawn model, and its converted source."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.module, self.x = drawn_model(self.random)
        self.train, self.has_names = self.module.training, self.random.random() < 0.5
        self.model = models.from_torch(self.module, (self.x,), check=False)

    def _function(self, source):
        namespace = {}
        exec(compile(source, "model.py", "exec"), namespace)
        inputs = (self.x.numpy(),)
        return lambda *state: namespace["apply"](*state, inputs, self.train, jax.random.key(0))

    def arguments(self, source):
        """For `compare_models`. Without names, the port closes over its weights."""
        port, state = self._function(source), (self.model.params, self.model.buffers)
        if self.has_names:
            return self.module, (self.x,), port, state
        return self.module, (self.x,), lambda: port(*state), ()

    def _behaviour(self, source):
        """Outputs, buffers and gradients at random weights, from JAX alone."""
        numbers, function = np.random.default_rng(0), self._function(source)
        params = {
            name: numbers.normal(0, 0.4, array.shape).astype("float32")
            for name, array in self.model.params.items()
        }
        output, pullback, buffers = jax.vjp(
            lambda p: function(p, self.model.buffers), params, has_aux=True
        )
        (grads,) = pullback(numbers.normal(size=output.shape).astype("float32"))
        trained = [grads[name] for name in params if name not in self.model.frozen]
        return np.concatenate([np.ravel(x) for x in (output, *buffers.values(), *trained)])

    def fault(self):
        """One that changes the model. Others lie in dead code, or on frozen weights."""
        right = self._behaviour(self.model.source)
        for fault, source in faulty_sources(self.model.source, self.random):
            if not np.allclose(self._behaviour(source), right, 1e-4, 1e-4):
                return fault, source
        raise AssertionError("no fault changes this model")
