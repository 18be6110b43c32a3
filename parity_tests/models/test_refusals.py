"""What cannot be converted is named, with its line. Nothing is baked in."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.utils.checkpoint import checkpoint

from functrain import models
from functrain.models._ops.table import TABLE
from parity_tests.models.comparing import Function, converted

GENERATOR = np.random.default_rng(0)
OUTSIDE = nn.Linear(4, 4)


def rows(count=3):
    return (torch.randn(count, 4),)


def refusal(function, **options):
    module = Function(function, layer=nn.Linear(4, 4), norm=nn.BatchNorm1d(4), steps=0)
    with pytest.raises(models.ConversionError) as caught:
        models.from_torch(module, rows(), **options)
    return str(caught.value)


def hooked(m, x):
    x = m.layer(x)
    if x.requires_grad:
        x.register_hook(lambda gradient: -gradient)
    return x


REFUSED = [
    (lambda m, x: x if x.sum() > 0 else -x, "A branch depends"),
    (lambda m, x: x if torch.rand([]) < (layerdrop := 0.1) else x * layerdrop, "LayerDrop to 0"),
    (lambda m, x: x * float(x.sum()), "needed as a Python number"),
    (lambda m, x: x[x > 0], "shape of `index`'s result depends on data"),
    (lambda m, x: x.nonzero(), "depends on data"),
    (lambda m, x: x[: x.argmax().item()], "depends on data"),
    (lambda m, x: x * random.random(), "Python's or numpy's generator"),
    (lambda m, x: x * np.random.rand(), "Python's or numpy's generator"),
    (lambda m, x: x * GENERATOR.normal(), "Python's or numpy's generator"),
    (lambda m, x: x * np.random.default_rng().normal(), "system's randomness"),
    (lambda m, x: torch.from_numpy(x.numpy()), "handed to numpy"),
    (lambda m, x: m.layer.weight.data.mul_(0.5) * 1, "A parameter is changed"),
    (lambda m, x: torch.manual_seed(0) and torch.randn(4), "seeds its own draws"),
    (lambda m, x: torch.randn(4, generator=torch.Generator()), "generator of its own"),
    (lambda m, x: OUTSIDE(x), "not among the module's parameters"),
    (lambda m, x: torch.autograd.grad(m.layer(x).sum(), m.layer.weight), "takes a gradient"),
    (lambda m, x: checkpoint(m.norm, x, use_reentrant=False), "checkpointed part"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_the_cause_and_the_line_are_named(function, cause):
    message = refusal(function, check=False)
    assert cause in message
    assert f"{__file__}:{function.__code__.co_firstlineno}: (lambda m, x:" in message


def test_hooks_on_gradients_are_refused():
    assert "x.register_hook(" in refusal(hooked)
    module = nn.Sequential(nn.Linear(4, 4))
    handle = module[0].register_full_backward_hook(lambda *_: None)
    with pytest.raises(models.ConversionError, match="backward hook on a Linear"):
        models.from_torch(module, rows())
    handle.remove()
    module[0].bias.register_hook(lambda gradient: gradient * 0)
    with pytest.raises(models.ConversionError, match=r"gradient of `0\.bias`"):
        models.from_torch(module, rows())


def test_a_counter_is_refused():
    def forward(m, x):
        m.steps += 1
        return x * min(1, m.steps / 100)

    assert "changes `steps`, from 0 to 1" in refusal(forward, check=False)


def test_an_output_that_is_no_array_is_refused():
    message = refusal(lambda m, x: {"q": torch.distributions.Normal(x, 1, validate_args=False)})
    assert "outputs['q'] is a Normal" in message


def special(m, x):
    first = torch.special.bessel_j0(x)
    return first + torch.special.airy_ai(x)


def test_one_error_lists_every_missing_operation():
    message = refusal(special)
    assert "`aten::special_bessel_j0` is missing" in message
    assert "first = torch.special.bessel_j0(x)" in message
    assert "ops={'aten::special_airy_ai': function}" in message


@torch.library.custom_op("functrain_tests::cube", mutates_args=())
def cube(x: torch.Tensor, shift: float) -> torch.Tensor:
    return x**3 + shift


cube.register_fake(lambda x, shift: torch.empty_like(x))
cube.register_autograd(
    lambda ctx, gradient: (3 * ctx.x**2 * gradient, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]),
)


def cubed(x: jax.Array, shift: float = 0.0) -> jax.Array:
    return x * squared(x) + shift


def squared(x):
    return jnp.square(x)


def wrongly_cubed(x, shift):
    return jax.lax.stop_gradient(x) * x * x + shift


def uses_a_global(x, shift):
    return x * GENERATOR.normal()


def test_a_supplied_operation_is_copied_in_and_checked():
    def forward(m, x):
        return cube(m.layer(x), 0.5)

    name = "functrain_tests::cube"
    model = converted(Function(forward, layer=nn.Linear(4, 4)), rows(), ops={name: cubed})
    assert "def cubed(x, shift=0.0):" in model.source
    assert "the gradient of layer.weight is off by" in refusal(forward, ops={name: wrongly_cubed})
    assert "uses `GENERATOR`" in refusal(forward, ops={name: uses_a_global})
    assert "written with `def`" in refusal(forward, ops={name: lambda x, shift: x})


def test_the_check_sees_behind_weights_that_start_at_zero(monkeypatch):
    module = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    (
        nn.init.zeros_(module[0].weight),
        nn.init.zeros_(module[0].bias),
        nn.init.zeros_(module[2].weight),
    )
    monkeypatch.setitem(TABLE, "tanh", TABLE["sin"])
    with pytest.raises(models.ConversionError, match="differs from the module"):
        models.from_torch(module, rows())


def test_the_check_sees_state_that_the_trace_cannot():
    def forward(m, x):
        m.last = x.detach() if getattr(m, "last", None) is None else m.last + 1
        return x + m.last

    assert "of a second call" in refusal(forward)


def test_the_check_sees_a_fault_in_evaluation_alone():
    def forward(m, x):
        return x if m.training or torch.compiler.is_compiling() else 2 * x

    assert "in evaluation" in refusal(forward)


@pytest.fixture(scope="module")
def model():
    def forward(m, batch, mode):
        x = m.layer(batch["x"]) * batch["ids"][0][:, None]
        return x if x.shape[0] < 10 and mode == "plain" and batch["flag"] else -x

    inputs = (
        {"x": torch.randn(3, 4), "ids": [torch.arange(3)], "flag": True, "none": None},
        "plain",
    )
    return models.from_torch(Function(forward, layer=nn.Linear(4, 4)), inputs)


def call(model, count=5, mode="plain", **changes):
    batch = {"x": np.ones((count, 4)), "ids": (np.arange(count),), "flag": True, "none": None}
    return model.apply(model.params, model.buffers, (batch | changes, mode))[0]


def test_free_sizes_are_free(model):
    assert [call(model, count).shape for count in (1, 9)] == [(1, 4), (9, 4)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"count": 10}, r"needs x.shape\[0\] < 10 \(see test_refusals.py:\d+\)"),
        (
            {"x": np.ones((5, 3))},
            r"inputs\[0\]\['x'\].shape\[1\] is fixed at 4 in this model, got 3",
        ),
        ({"x": np.ones(4)}, "must have 2 axes"),
        ({"x": None}, "was an array"),
        ({"ids": [np.arange(4)]}, r"shape\[0\] == "),
        ({"ids": [np.ones(5)]}, "must have a dtype like int64"),
        ({"ids": [np.arange(5) + 2**40]}, "does not fit in int32"),
        ({"mode": "other"}, r"inputs\[1\] was 'plain' when the model was converted, got 'other'"),
        ({"flag": False}, r"\['flag'\] was True"),
        ({"none": np.ones(2)}, r"\['none'\] was None"),
        ({"extra": 1}, "must have the keys"),
    ],
)
def test_other_inputs_are_refused_by_name(model, changes, message):
    with pytest.raises(ValueError, match=message):
        call(model, **changes)


def test_a_fixed_value_cannot_pass_through_jit(model):
    with pytest.raises(ValueError, match="do not pass it through jit"):
        jax.jit(lambda flag: call(model, flag=flag))(False)


def test_a_length_that_a_loop_fixed_is_refused():
    module = Function(lambda m, x: sum(x[:, step] * step for step in range(x.shape[1])))
    model = converted(module, rows(), rows(5))
    with pytest.raises(ValueError, match=r"shape\[1\] is fixed at 4"):
        model.apply({}, {}, jnp.ones((3, 6)))


def test_a_length_whose_formula_keeps_growing_is_fixed_and_the_batch_is_not():
    def forward(m, x):
        for window in (3, 5, 7, 11, 13, 17, 19, 23):
            x = torch.nn.functional.pad(x, (0, (window - x.shape[1] % window) % window))
        return x

    model = models.from_torch(Function(forward), torch.ones(2, 4))
    assert model.apply({}, {}, jnp.ones((5, 4)))[0].shape == (5, 46)
    with pytest.raises(ValueError, match=r"inputs\[0\]"):
        model.apply({}, {}, jnp.ones((2, 5)))


def test_a_size_of_one_is_refused_where_it_would_change_the_rank():
    model = converted(Function(lambda m, x: x[:, :1].squeeze()), rows())
    with pytest.raises(ValueError, match=r"shape\[0\] != 1"):
        model.apply({}, {}, jnp.ones((1, 4)))


def test_an_example_of_one_row_stands_for_any_batch():
    converted(nn.Sequential(nn.Linear(4, 2), nn.Flatten()), rows(1), rows(5))


def test_bad_arguments(model):
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        models.from_torch(torch.relu, rows())
    with pytest.raises(TypeError, match=r"inputs\[0\] is a set"):
        models.from_torch(nn.ReLU(), ({1},))
    with pytest.raises(models.ConversionError, match="has no shape yet"):
        models.from_torch(nn.LazyLinear(2), rows())
    with pytest.raises(models.ConversionError, match="raised RuntimeError"):
        models.from_torch(nn.Linear(5, 2), rows())
    with pytest.raises(ValueError, match=r"params lacks \['layer.weight'"):
        model.apply({}, {}, rows())
    with pytest.raises(TypeError, match="static_argnames"):
        jax.jit(model.apply)(model.params, {}, jnp.ones(2), True)


class Merging(nn.Linear):
    """As some LoRA layers, it folds an adapter into its weight for evaluation."""

    def train(self, mode=True):
        self.weight.data += -1 if mode else 1
        return super().train(mode)


def test_weights_that_eval_would_change_stay_as_they_were():
    module = Merging(4, 4)
    before = module.weight.clone()
    with pytest.raises(models.ConversionError, match=r"self\.weight\.data \+="):
        models.from_torch(module, rows())
    assert torch.equal(module.weight, before)


def test_nan_on_both_sides_is_no_proof():
    assert "proves nothing" in refusal(lambda m, x: (-m.layer(x).exp()).sqrt())


def test_a_result_that_is_mostly_rounding_is_no_proof():
    def chaotic(m, x):
        x = m.layer(x)
        for _ in range(30):
            x = (3 * x).sin() * 2.9 + x / 7
        return x

    assert "mostly rounding: pass more rows" in refusal(chaotic)
