"""Layers whose source has a form of its own for some backends: each form, against torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn

from functrain import models, precision
from functrain._core.jaxprs import all_equations
from parity_tests.models.comparing import Function, assert_close, converted

CONVOLUTIONS = {
    "small images": (lambda: nn.Conv2d(4, 40, 3, padding=1), (2, 4, 3, 4)),
    "shifted columns": (lambda: nn.Conv2d(4, 3, (2, 3), 1, "same", (1, 2)), (2, 4, 6, 7)),
    "strided": (lambda: nn.Conv2d(4, 3, (3, 4), (1, 2), (2, 0), (2, 1)), (2, 4, 6, 9)),
    "few channels": (lambda: nn.Conv1d(1, 3, 5, dilation=2), (2, 1, 20)),
    "three axes": (lambda: nn.Conv3d(2, 3, (2, 3, 2), (2, 1, 1), 1), (2, 2, 4, 5, 3)),
    "groups": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), 1, (1, 2), groups=2), (2, 4, 6, 5)),
    "depthwise": (lambda: nn.Conv1d(4, 8, 4, padding=3, groups=4), (2, 4, 7)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, (4, 3), 2, 1, (1, 0)), (2, 4, 3, 5)),
    "transposed groups": (lambda: nn.ConvTranspose1d(4, 6, 3, 1, 3, 2, 2, dilation=3), (2, 4, 5)),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def backend(request, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: request.param)
    jax.clear_caches()  # a checkpointed helper remembers its trace
    yield
    jax.clear_caches()


def convolution(name, batch=2):
    build, shape = CONVOLUTIONS[name]
    return build(), (torch.randn(batch, *shape[1:]),)


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name, backend):
    converted(*convolution(name))


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_is_only_half_precision_products_under_autocast(name):
    module, (x,) = convolution(name)
    model = models.from_torch(module, x, check=False)
    apply = precision.autocast(lambda p: model.apply(p, {}, x.numpy())[0], jnp.bfloat16)
    gradient = jax.make_jaxpr(jax.grad(lambda p: apply(p).sum()))(model.params)
    names = ("dot_general", "conv_general_dilated")
    products = [e for e in all_equations(gradient) if e.primitive.name in names]
    assert {(e.primitive.name, e.outvars[0].aval.dtype.name) for e in products} == {
        ("dot_general", "bfloat16")
    }
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(apply(model.params), module(x), "the outputs", 2**-7)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["shifted columns", "groups", "transposed"])
def test_a_sharded_batch_gives_the_same_gradients(name, axis_type):
    layer, (x,) = convolution(name, batch=8)
    model = models.from_torch(
        nn.Sequential(layer, nn.Linear(layer(x).shape[-1], 2)), x, check=False
    )
    gradient = jax.jit(jax.grad(lambda p, x: jnp.sin(model.apply(p, {}, x)[0]).sum()))
    expected = gradient(model.params, x.numpy())
    with jax.set_mesh(jax.make_mesh((8,), ("data",), (jax.sharding.AxisType[axis_type],))):
        found = gradient(model.params, jax.device_put(x.numpy(), jax.P("data")))
    for key in expected:
        assert_close(found[key], expected[key], key)


def test_a_linear_layer_takes_a_sharded_length():
    module, x = nn.Linear(4, 2), torch.randn(2, 8, 4)
    model = models.from_torch(module, x, check=False)
    with jax.set_mesh(jax.make_mesh((2, 4), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)):
        found, _ = model.apply(model.params, {}, jax.device_put(x.numpy(), jax.P("a", "b")))
    assert_close(found, module(x), "the outputs")


def test_an_infinity_stays_in_its_group():
    module, (x,) = convolution("groups")
    x[0, 0, 2, 2] = np.inf
    model = models.from_torch(module, x, check=False)
    found = model.apply(model.params, {}, x)[0]
    np.testing.assert_array_equal(np.isfinite(found), module(x).isfinite())


@pytest.mark.parametrize("backend", ["cpu", "tpu"], indirect=True)
def test_experts_with_any_share_of_the_rows(backend):
    def forward(m, x, ends):
        return torch._grouped_mm(x, m.weights, ends)

    def rows(*sizes):
        return torch.randn(sum(sizes), 4), torch.tensor(sizes).cumsum(0).int()

    module = Function(forward, weights=nn.Parameter(torch.randn(4, 4, 8)))
    shares = [(3, 3, 3, 3), (0, 12, 0, 0), (4, 4, 4, 0), (1, 1, 1, 9), (0, 0, 0, 12), (0, 1, 0, 1)]
    converted(module, *(rows(*sizes) for sizes in shares))


def solvers(m, x):
    square = x @ x.mT + torch.eye(3)
    lower = torch.linalg.cholesky(square)
    return (
        torch.linalg.solve_triangular(lower, x[0], upper=False),
        torch.linalg.solve(square, x),
        torch.linalg.inv(square),
        torch.linalg.slogdet(square)[1],
        torch.linalg.svdvals(x),
    )


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_solvers(backend):
    converted(Function(solvers), (torch.randn(2, 4, 3, 5),))


def test_no_solver_gets_a_batch_on_a_cpu_where_two_such_can_deadlock():
    x = torch.randn(2, 4, 3, 5)
    model = models.from_torch(Function(solvers), x, check=False)
    gradient = jax.grad(lambda x: sum(y.sum() for y in model.apply({}, {}, x)[0]))
    equations = all_equations(jax.make_jaxpr(gradient)(x.numpy()))
    names = ("triangular_solve", "cholesky", "lu", "svd")
    assert {e.invars[0].aval.ndim for e in equations if e.primitive.name in names} == {2}
