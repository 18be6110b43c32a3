"""Real stacked modules and real attention give torch's output, and torch's tensors back."""

import jax
import numpy as np
import pytest

torch = pytest.importorskip("torch")
linen = pytest.importorskip("flax.linen")
eqx = pytest.importorskip("equinox")

from flax import nnx

from functrain import init, interop, optim

nn, KEY, LAYERS, WIDTH, HEADS = (
    torch.nn,
    jax.random.key(0, impl="rbg"),
    11,
    4,
    2,
)  # rbg compiles fast
X = np.random.default_rng(0).normal(size=(1, 3, WIDTH)).astype(np.float32)


def randomised(model):
    torch.manual_seed(0)
    for value in model.state_dict().values():
        value.uniform_(-0.7, 0.7)
    return model.requires_grad_(False)


def assert_ported(device, ours, mapping, model, output, expected):
    np.testing.assert_allclose(device.fetch({"y": output})["y"], expected, atol=2e-5)
    saved = model.state_dict()
    exported = interop.export_weights(
        ours, interop.resolve_mapping(ours, mapping, state_dict=saved)
    )
    np.testing.assert_equal(exported, {name: tensor.numpy() for name, tensor in saved.items()})


def torch_stack():
    """Blocks of attention and a Linear, and what they make of X."""

    def block():
        attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        return nn.ModuleDict({"attn": attention, "fc": nn.Linear(WIDTH, WIDTH)})

    model = randomised(nn.ModuleDict({"h": nn.ModuleList(block() for _ in range(LAYERS))}))
    x = torch.tensor(X)
    for layer in model.h:
        x = x + nn.functional.softsign(layer.fc(layer.attn(x, x, x)[0]))  # a TPU's tanh is coarse
    return model, x


def flax_projections(field):
    return " + ".join(f"blocks.attn.{name}.{field}" for name in ("query", "key", "value"))


FLAX = {
    "h.#": "blocks",
    "h.#.attn.in_proj_weight": flax_projections("kernel"),
    "h.#.attn.in_proj_bias": flax_projections("bias"),
    "h.#.attn.out_proj": "blocks.attn.out",
}


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attn = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.fc = nnx.Linear(WIDTH, WIDTH, rngs=rngs)


class NnxStack(nnx.Module):
    def __init__(self):
        self.blocks = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(KEY, LAYERS))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        def forward(x, block):
            return x + jax.nn.soft_sign(block.fc(block.attn(x)))

        return forward(x, self.blocks)


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        attended = linen.MultiHeadDotProductAttention(HEADS, name="attn")(x)
        return x + jax.nn.soft_sign(linen.Dense(WIDTH, name="fc")(attended)), None


class LinenStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return linen.scan(LinenBlock, length=LAYERS, **axes)(name="blocks")(x, None)[0]


def test_nnx_scan(device):
    model, expected = torch_stack()
    like = nnx.eval_shape(NnxStack)
    ours = interop.import_weights(model.state_dict(), like, FLAX)
    assert_ported(device, ours, FLAX, model, nnx.jit(NnxStack.__call__)(ours, X), expected)
    state = interop.import_weights(model.state_dict(), nnx.state(like), FLAX)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(state), jax.tree.leaves(ours))
    opt = optim.groups({"muon": ("*.kernel", optim.muon(mapping=FLAX))}, optim.adam())
    stepped, _ = jax.eval_shape(lambda params: opt.step(params, opt.init(params), params), state)
    assert jax.tree.map(np.shape, stepped) == jax.tree.map(np.shape, state)


def test_linen_scan(device):
    model, expected = torch_stack()
    ours = interop.import_weights(
        model.state_dict(), jax.eval_shape(LinenStack().init, KEY, X), FLAX
    )
    assert_ported(device, ours, FLAX, model, jax.jit(LinenStack().apply)(ours, X), expected)


def test_equinox_stack(device):
    def block(key):
        biases = {f"use_{name}_bias": True for name in ("query", "key", "value", "output")}
        attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key, **biases)
        return {"attn": attention, "fc": eqx.nn.Linear(WIDTH, WIDTH, key=key)}

    @eqx.filter_jit
    def forward(blocks, x):
        arrays, settings = eqx.partition(blocks, eqx.is_array)

        def layer(x, arrays):
            block = eqx.combine(arrays, settings)
            return x + jax.nn.soft_sign(jax.vmap(block["fc"])(block["attn"](x, x, x))), None

        return jax.lax.scan(layer, x, arrays)[0]

    mapping = {"h.#": "", "h.#.attn.out_proj": "attn.output_proj"}
    for field in ("weight", "bias"):
        ours = " + ".join(f"attn.{name}_proj.{field}" for name in ("query", "key", "value"))
        mapping[f"h.#.attn.in_proj_{field}"] = ours
    model, expected = torch_stack()
    like = eqx.filter_eval_shape(eqx.filter_vmap(block), jax.random.split(KEY, LAYERS))
    ours = interop.import_weights(model.state_dict(), like, mapping)
    assert_ported(device, ours, mapping, model, forward(ours, X[0]), expected[0])


class Conv1D(nn.Module):
    """Stored as GPT-2 stores a Linear."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(inputs, outputs))
        self.bias = nn.Parameter(torch.empty(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize("framework", ["nnx", "linen"])
@pytest.mark.parametrize(("linear", "layout"), [(nn.Linear, None), (Conv1D, "conv1d")])
def test_a_packed_qkv_fills_flax_s_attention(device, framework, linear, layout):
    model = nn.ModuleDict({"qkv": linear(WIDTH, 3 * WIDTH), "proj": linear(WIDTH, WIDTH)})
    packed = randomised(model).qkv(torch.tensor(X)).unflatten(-1, (3, HEADS, -1))
    attended = nn.functional.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4))
    expected = model.proj(attended.transpose(1, 2).flatten(2))
    mapping = {"qkv": ("query + key + value", layout), "proj": ("out", layout)}
    if framework == "nnx":
        like = nnx.eval_shape(lambda: NnxBlock(nnx.Rngs(0)).attn)
        ours = interop.import_weights(model.state_dict(), like, mapping)
        output = jax.jit(lambda attention: attention(X))(ours)
    else:
        attention = linen.MultiHeadDotProductAttention(HEADS)
        like = jax.eval_shape(attention.init, KEY, X)
        ours = interop.import_weights(model.state_dict(), like, mapping)
        output = jax.jit(attention.apply)(ours, X)
    assert_ported(device, ours, mapping, model, output, expected)


def stacked_linears(count, inputs, outputs, **options):
    build = nnx.vmap(lambda key: nnx.Linear(inputs, outputs, rngs=nnx.Rngs(key), **options))
    return {"fc": nnx.eval_shape(lambda: build(jax.random.split(KEY, count)))}


def test_three_stacked_linears_are_never_one_convolution():
    saved = nn.ModuleList(nn.Linear(32, 64, bias=False) for _ in range(3)).state_dict()
    like = stacked_linears(3, 32, 64, use_bias=False)
    ours = interop.import_weights(saved, like, {"#": "fc"})
    assert [w.shape for w in interop.export_weights(ours, {"#": "fc"}).values()] == [(64, 32)] * 3
    with_bias = {"fc": {"kernel": np.zeros((3, 32, 64)), "bias": np.zeros((3, 64))}}
    for tree in (ours, with_bias):
        with pytest.raises(ValueError, match=r"stack of layers .* \{'fc.#': 'fc'\}"):
            interop.export_weights(tree)
    with pytest.raises(ValueError, match="'#': 'fc'"):
        interop.import_weights(saved, {"fc": {"kernel": np.zeros((3, 32, 64))}})


def test_reset_parameters_knows_a_stack_by_its_module_or_by_the_mapping():
    expected = nn.Linear(64, 64).weight.std().item()
    typed = init.reset_parameters(stacked_linears(16, 64, 64, use_bias=False), KEY)
    plain = {"fc": {"kernel": np.zeros((16, 64, 64), np.float32)}}
    mapped = init.reset_parameters(plain, KEY, mapping={"#": "fc", "other": ("other", "conv1d")})
    for kernel in (typed["fc"].kernel[...], mapped["fc"]["kernel"]):
        assert np.std(kernel) == pytest.approx(expected, rel=0.03)


def test_initial_values_of_stacked_attention_are_torch_s():
    attention, heads = nn.MultiheadAttention(32, 4), linen.MultiHeadDotProductAttention(4)
    one = jax.eval_shape(heads.init, KEY, np.zeros((1, 32), np.float32))["params"]
    like = {"blocks": {"attn": jax.tree.map(lambda x: np.ones((2, *x.shape), np.float32), one)}}
    reset = interop.export_weights(init.reset_parameters(like, KEY, mapping=FLAX), FLAX)
    drawn = interop.export_weights(init.init_weights(like, KEY, mapping=FLAX), FLAX)
    for name, tensor in attention.state_dict().items():
        largest = np.abs(reset[f"h.1.attn.{name}"]).max()
        assert largest == pytest.approx(tensor.abs().max().item(), rel=0.02), name
        expected = 0.02 if "weight" in name else 0
        assert np.std(drawn[f"h.1.attn.{name}"]) == pytest.approx(expected, rel=0.1), name
