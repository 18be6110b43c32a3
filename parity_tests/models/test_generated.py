"""Drawn programs of nested and repeated modules, which try the writer: names, loops and sizes."""

import random

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from functrain import models
from parity_tests.models.comparing import Comparison


class Leaf(nn.Module):
    """Two arrays of (batch, length, 4) to two more."""

    def __init__(self, kind, number):
        super().__init__()
        self.kind, self.number = kind, number
        self.layer = nn.Linear(4, 4)
        self.total = nn.Buffer(torch.zeros(4))

    def forward(self, x, y, length):
        residual = x
        match self.kind:
            case "swap":
                return y, self.layer(x).tanh()
            case "grow":
                x, y = F.pad(x, (0, 0, 1, 0)), F.pad(y, (0, 0, 0, 1), value=self.number)
                return x * x.shape[1] ** -0.5, y / length
            case "dropout":
                x = F.dropout(self.layer(x), self.number / 10, self.training)
                return residual + x, F.dropout(y, 0.5, self.training and self.number > 1)
            case "buffer":
                before = self.total.clone()
                if self.training:
                    self.total.mul_(0.5).add_(x.detach().mean((0, 1)))
                return x + before, y - self.total
            case "in place":
                x = self.layer(x).clone()
                first = x[:, 0]
                x[..., : self.number] = y[..., : self.number].sin()
                return x, y + first[:, None]
            case "no_grad":
                with torch.no_grad():
                    y = self.layer(y).cos()
                return x * y, y
            case "checkpoint":
                return checkpoint(self.layer, x, use_reentrant=False).sin(), x
        return x, x  # it leaves its weights and `y` unused


class Group(nn.Module):
    def __init__(self, layers, order, keeps):
        super().__init__()
        self.layers, self.order, self.keeps = nn.ModuleList(layers), order, keeps

    def forward(self, x, y, length):
        kept = []
        for index in self.order:
            x, y = self.layers[index](x, y, length if index % 2 else x.shape[1])
            kept.append(y)
        return (x + sum(each.mean() for each in kept) if self.keeps else x), y


class Program(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x, y):
        return self.body(x, y + x, x.shape[1])


KINDS = ["swap", "grow", "dropout", "buffer", "in place", "no_grad", "checkpoint", "idle"]


def drawn(seed, depth, number=1):
    """The same seed gives the same structure, and `number` changes only its numbers."""
    generator = random.Random(seed)
    if depth == 0 or (depth == 1 and generator.random() < 0.3):
        return Leaf(generator.choice(KINDS), number)
    count = generator.randint(2, 3)
    seeds = [generator.random() for _ in range(count)]
    if generator.random() < 0.6:
        seeds = seeds[:1] * count
    varies = generator.random() < 0.5
    layers = [drawn(s, depth - 1, i + 1 if varies else number) for i, s in enumerate(seeds)]
    order = list(range(count)) + [0] * (generator.random() < 0.2)
    return Group(layers, order, generator.random() < 0.3)


@pytest.mark.slow_unless("seed", range(3))
@pytest.mark.parametrize("seed", range(24))
def test_a_drawn_program_agrees_at_another_size(seed):
    torch.manual_seed(seed)
    module = Program(drawn(seed, 2))
    example, other = ((torch.randn(size), torch.randn(size)) for size in ((3, 5, 4), (2, 7, 4)))
    model = models.from_torch(module, example, check=False)
    for training in (True, False):
        Comparison(module.train(training), model).assert_agrees(other)
    if seed % 2:
        try:
            models.from_torch(module, example, scan=True)
        except models.ConversionError as error:
            assert "scan=True" in str(error)  # noqa: PT017
