"""What training needs beyond the forward values: gradients as autograd has them, and state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from functrain import models, precision
from functrain._core.jaxprs import all_equations
from parity_tests.models.comparing import Function, converted


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def with_layer(function, **members):
    return Function(function, layer=nn.Linear(4, 4), **members)


def rows(count=3):
    return (torch.randn(count, 4),)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.factor * gradient, None


class ScaledRound(torch.autograd.Function):
    """Several inputs and outputs, saved tensors, a size, and a gradient that is broadcast."""

    @staticmethod
    def forward(x, scale):
        return (x * scale).round(), x > 0, x.sum()

    @staticmethod
    def setup_context(ctx, inputs, outputs):
        ctx.save_for_backward(inputs[0], outputs[0])
        ctx.count = inputs[0].shape[0]

    @staticmethod
    def backward(ctx, gradient, _, of_sum):
        x, rounded = ctx.saved_tensors
        return gradient * (x.abs() < 1) + of_sum / ctx.count, gradient * rounded


reverse = Reverse.apply  # bound before any trace begins


def teacher(m, x):
    with torch.no_grad():
        target = m.layer(x).tanh()
        same = x.float()
    return (m.layer(x) - target) * same


def unseen_write(m, x):
    y = m.layer(x) + 0.1
    with torch.no_grad():
        y.clamp_(-0.2, 0.2)
    z = m.layer(x) + 0.1
    z.data.mul_(3)
    z.detach()[:, 0] = 1
    return y * z


def grad_inside_no_grad(m, x):
    with torch.no_grad():
        y = m.layer(x)
        with torch.enable_grad():
            z = m.layer(y)
    return z * y


def through_views(m, x):
    y = m.layer(x).clone()
    earlier, kept = y[1:, :2], y.clone()
    y[:, 1] = x[:, 0] * 2
    y.T[2:] *= 3
    y.view(-1)[::3] += 1
    y.unflatten(1, (2, 2)).permute(2, 0, 1)[1].neg_()
    z = kept * 1.0
    z.diagonal().zero_()
    z[z > 0.3] = 0.5
    z.unsqueeze_(0)
    return y, earlier * 1, kept, z


GRADIENTS = {
    "detach": lambda m, x: m.layer(x) * m.layer(x).detach() + m.layer.weight.data.sum(),
    "no_grad": teacher,
    "unseen_write": unseen_write,
    "enable_grad": grad_inside_no_grad,
    "views": through_views,
    "reversal": lambda m, x: reverse(m.layer(x), 0.5) + m.layer(x),
    "custom": lambda m, x: ScaledRound.apply(m.layer(x) * 3, m.layer.bias),
    "item": lambda m, x: m.layer(x) / x.abs().max().item() + x[x.shape[0] - 1],
    "sizes": lambda m, x: m.layer(x)[: x.shape[0] // 2 + 1].sum(0) * x.shape[0] ** -0.5,
    "constants": lambda m, x: (
        m.layer(x) * torch.tensor([1, 2.5, -1, 0]) * int(torch.arange(4).sum())
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradients_are_those_of_autograd(name):
    converted(with_layer(GRADIENTS[name]), rows(), rows(6))


def test_gradients_at_kinks():
    def kinks(m, x):
        pooled = F.max_pool1d(x[None], 3, 2, 1)
        clamped = [x.clamp(0, 1), F.hardtanh(x), F.relu6(6 * x), F.leaky_relu(x), x.abs()]
        return pooled, clamped, x.max(1).values, x.amax(1), x.norm(dim=1), x.std(1)

    converted(Function(kinks), (torch.tensor([[0.0, 1, 1, -1], [0, 0, 0, 0]]),))


def test_gradients_that_jax_s_own_functions_would_give_otherwise():
    def forward(m, zeros, x):
        statistics = torch.native_group_norm(x, None, None, 3, 4, 1, 2, 1e-5)[1:]
        corners = (zeros + torch.tensor([-1.0, 1.0])).view(1, 1, 1, 2)
        at_the_border = F.grid_sample(x[None, None], corners, "bilinear", "border", True)
        return torch.i0(zeros), *statistics, at_the_border, *torch.std_mean(zeros)

    converted(Function(forward), (torch.zeros(2), *rows()))


def test_a_small_variance_stays_positive_in_the_check():
    module = nn.BatchNorm1d(4)
    module.running_var.fill_(1e-4)
    model = models.from_torch(module, rows())
    np.testing.assert_allclose(model.buffers["running_var"], 1e-4)


def test_the_padding_row_gets_no_gradient():
    converted(nn.Embedding(5, 3, padding_idx=2), (torch.tensor([[0, 2, 2, 4]]),))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings(mode):
    ids, offsets = torch.tensor([1, 2, 4, 2, 0, 3]), torch.tensor([0, 2, 2, 5])
    converted(nn.EmbeddingBag(5, 3, mode=mode, padding_idx=4), (ids, offsets))
    converted(nn.EmbeddingBag(5, 3, mode=mode), (ids.view(2, 3),), (ids.view(3, 2),))


def test_an_id_out_of_range_gives_nan_and_not_another_row():
    model = models.from_torch(nn.Embedding(5, 3), torch.tensor([0, 1]), check=False)
    outputs, _ = model.apply(model.params, {}, jnp.array([4, 5, -1]))
    assert np.isnan(outputs).all(1).tolist() == [False, True, True]


def moving_average(m, x):
    before = m.average
    m.average = 0.9 * m.average + 0.1 * x.mean(0).detach()
    copy = m.count.clone()
    m.count += 1
    m.norm(x * 2)
    return m.norm(x) - before + m.average * copy


def test_buffers_that_are_assigned_changed_or_used_twice():
    buffers = {"average": nn.Buffer(torch.ones(4)), "count": nn.Buffer(torch.tensor(3))}
    converted(Function(moving_average, norm=nn.BatchNorm1d(4), **buffers), rows())


def test_the_statistics_of_an_instance_norm():
    converted(nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (torch.randn(3, 4, 5),))


def test_a_frozen_norm_stays_frozen_only_if_the_module_was_training():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.BatchNorm1d(4))

    def counts():
        model = models.from_torch(module, rows(), check=False)
        _, buffers = model.apply(model.params, model.buffers, rows(), train=True)
        return [int(buffers[f"{index}.num_batches_tracked"]) for index in range(2)]

    module[0].eval()
    assert counts() == [0, 1]
    module.eval()
    assert counts() == [1, 1]


def test_tied_and_frozen_weights():
    module = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    module[2].weight = module[0].weight
    module[1].bias.requires_grad_(False)
    model = converted(module, (torch.tensor([0, 3]),))
    assert list(model.params) == [name for name, _ in module.named_parameters()]
    assert (model.ties, model.frozen) == ({"2.weight": "0.weight"}, ("1.bias",))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.parametrizations.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.weight_norm,
    ],
)
def test_parametrizations(wrap):
    converted(wrap(nn.Linear(4, 3)), rows())


def test_forward_hooks_are_followed():
    module = nn.Linear(4, 3)
    module.register_forward_pre_hook(lambda _, inputs: (inputs[0].tanh(),))
    module.register_forward_hook(lambda _, inputs, output: output * 2)
    converted(module, rows())


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_is_one_in_jax_too(reentrant):
    def forward(m, x):
        x = checkpoint(m.block, x, use_reentrant=reentrant)
        return checkpoint(lambda y: m.block(y).sin() * x.shape[0], x, use_reentrant=reentrant)

    block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())
    model = converted(Function(forward, block=block), rows())
    apply = functools.partial(model.apply, train=True, key=jax.random.key(0))
    jaxpr = jax.make_jaxpr(apply)(model.params, {}, jnp.ones((3, 4)))
    assert (
        sum(
            "remat" in eqn.primitive.name or "checkpoint" in eqn.primitive.name
            for eqn in jaxpr.eqns
        )
        == 2
    )


def test_a_float32_region_stays_so_under_autocast():
    def forward(m, x):
        with torch.autocast("cpu", enabled=False):
            scores = m.router(x.float())
        return m.layer(x), scores

    model = converted(with_layer(forward, router=nn.Linear(4, 2)), rows())
    jaxpr = jax.make_jaxpr(precision.autocast(model.apply, jnp.bfloat16))(
        model.params, {}, jnp.ones((3, 4))
    )
    products = [
        e.outvars[0].aval for e in all_equations(jaxpr) if e.primitive.name == "dot_general"
    ]
    assert {product.shape[1]: product.dtype for product in products} == {
        2: jnp.float32,
        4: jnp.bfloat16,
    }


def test_every_kind_of_draw():
    def forward(m, x):
        noise = torch.randn_like(x) + torch.rand(x.shape[0], 1) + torch.empty(4).uniform_(-2, 3)
        noise = noise + torch.normal(x.detach(), 2.0) + torch.randint(2, 9, (4,))
        x = m.layer(x)[torch.randperm(x.shape[0])] * torch.bernoulli(x.sigmoid().detach())
        x, _ = torch.native_dropout(x, 0.3, True)
        return F.dropout1d(x + noise, 0.4), F.gumbel_softmax(x), F.alpha_dropout(x, 0.2, True)

    converted(with_layer(forward), rows(), rows(5))


def test_dropout_has_its_rate_and_independent_masks():
    module = Function(lambda m, x: (F.dropout(x, 0.25), F.dropout(x, 0.25)))
    model = models.from_torch(module, torch.ones(2, 2), check=False)
    masks = []
    for key in (jax.random.key(0), jax.random.key(1), jax.random.PRNGKey(2)):
        outputs, _ = model.apply({}, {}, jnp.ones((512, 512)), True, key)
        assert np.unique(outputs[0]).tolist() == [0, np.float32(1 / 0.75)]
        masks += [np.asarray(output > 0) for output in outputs]
    masks += [np.roll(masks[0], shift) for shift in (1, 2, 512, 2**16)]
    flat = np.reshape(masks, (len(masks), -1))
    sigma = 1 / 512
    assert np.abs(flat.mean(1) - 0.75).max() < 4 * sigma * 0.44
    assert np.abs(np.corrcoef(flat) - np.eye(len(masks))).max() < 4.5 * sigma
    with pytest.raises(ValueError, match="pass key="):
        model.apply({}, {}, jnp.ones((2, 2)), True)


def test_sharded_inputs_give_the_same_result():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    model = models.from_torch(module, rows(), check=False)
    x = np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32)
    mesh = jax.sharding.Mesh(jax.devices(), ("data",))
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    apply = jax.jit(lambda x: model.apply(model.params, model.buffers, x, True, jax.random.key(0)))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), apply(sharded), apply(x))
    assert not apply(sharded)[0].is_fully_replicated


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_dtypes_stay(dtype):
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()).to(dtype)
    with jax.enable_x64(dtype == torch.float64):
        model = models.from_torch(module, torch.randn(3, 4, dtype=dtype))
        outputs, _ = model.apply(model.params, {}, torch.randn(2, 4, dtype=dtype))
        assert f"torch.{outputs.dtype}" == str(dtype)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_attention_in_the_form_for_each_backend(backend, monkeypatch):
    def forward(m, x, mask):
        attend = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
        query, shared = m.conv(x), x[:, :2]
        return attend(query, shared, shared.sin(), mask), attend(
            query, shared, shared, is_causal=True
        )

    mask = torch.rand(2, 1, 3, 3) > 0.4
    mask[0, 0, 1] = False  # a query that sees no key
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    module = Function(forward, conv=nn.Conv2d(4, 12, (2, 3), padding="same", dilation=(1, 2)))
    converted(module, (torch.randn(2, 4, 3, 4), mask))


def test_checks_that_only_raise_are_left_out():
    def forward(m, x):
        assert x.isfinite().all()
        assert 0 <= x.argmax().item() < x.numel()
        if (x > 100).any() or x.sum().item() > 1000:
            raise ValueError("too large")
        normal = torch.distributions.Normal(m.layer(x), x.exp())
        return normal.log_prob(normal.rsample() + 1)

    converted(with_layer(forward), rows())


@pytest.mark.slow
def test_a_transformer_with_a_mask_that_is_not_declared_causal():
    module = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(4, 2, 8), 1, enable_nested_tensor=False
    )
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    converted(
        module, (torch.randn(5, 2, 4), causal.isinf()), (torch.randn(3, 1, 4), torch.eye(3) > 0)
    )


def test_torch_s_own_error_in_a_long_softmax_is_not_blamed_on_the_source():
    class Peaked(torch.nn.Module):
        def forward(self, x):
            rest = torch.full((len(x), 2**17), -17.0) + 1e-3 * x
            return torch.cat([0 * x, rest], 1).log_softmax(1)[:, 0]

    model = models.from_torch(Peaked(), (torch.ones(3, 1),))
    found = model.apply(model.params, model.buffers, (np.zeros((3, 1), np.float32),))[0]
    np.testing.assert_allclose(found, -np.log1p(2**17 * np.exp(-17)), rtol=1e-2)
