"""The source, the weights that go with it, and stacked layers."""

import ast
import copy
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn

from functrain import interop, models
from functrain.models._writing import copying
from parity_tests.models.comparing import Function, assert_close, converted


class Block(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.inner, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2)
        nn.utils.parametrize.register_parametrization(self.inner, "bias", nn.PReLU())
        self.scale = scale

    def forward(self, x, shift):
        update = self.drop(self.norm(self.inner(x + shift))).tanh()
        return x + update * self.scale, update.mean()


class Tower(nn.Module):
    def __init__(self, depth, scales=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(2.0 + index * scales) for index in range(depth))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        shifts, means = (x.sin(), x.cos()), []
        for index, block in enumerate(self.blocks):
            x, mean = block(x, shifts[index % 2])
            means.append(mean)
        return self.head(x), means[0] + means[-1]


def rows(count=5):
    torch.manual_seed(0)
    return (torch.randn(count, 4),)


def test_the_length_does_not_grow_with_depth():
    short, deep = (models.from_torch(Tower(depth), rows(), check=False).source for depth in (4, 12))
    assert deep == short.replace("range(4)", "range(12)").replace("[3]", "[11]")
    assert deep.count("def block(") == 1


def test_layers_that_differ_in_a_number_share_a_function():
    source = converted(Tower(3, scales=True), rows(), rows(2)).source
    assert "scale=[2.0, 3.0, 4.0][i]" in source


def test_the_source_stands_alone_and_has_only_what_it_uses():
    model = models.from_torch(Tower(2), rows(), check=False)
    tree = ast.parse(model.source)
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [node.names[0].name for node in imports] == ["jax", "jax.numpy", "numpy"]
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert {node.name for node in tree.body if isinstance(node, ast.FunctionDef)} - used == {
        "apply"
    }
    namespace = {}
    exec(model.source, namespace)
    arguments = (model.params, model.buffers, (rows()[0].numpy(),))
    np.testing.assert_array_equal(
        namespace["apply"](*arguments)[0][0], model.apply(*arguments)[0][0]
    )


@pytest.mark.parametrize("name", copying.runtime())
def test_a_helper_needs_nothing_beyond_the_source(name):
    helpers = copying.runtime()
    code = compile(copying.text_of(helpers[name]), name, "exec")
    known = {*helpers, *copying.IMPORTED, *dir(__import__("builtins"))}
    assert set(copying._global_names(code)) <= known


def test_variables_have_the_names_of_the_forward_and_not_of_its_helpers():
    def rotated(tensor):
        return tensor.flip(-1) * tensor

    def forward(m, x):
        query, value = x.sin(), x.cos()
        return rotated(value) + rotated(query)

    source = models.from_torch(Function(forward), rows(), check=False).source
    assert "query = jnp.sin(x)\n    value = jnp.cos(x)\n" in source


def test_a_traceback_shows_the_line_of_the_source():
    model = models.from_torch(Tower(2), rows(), check=False)
    with pytest.raises(ValueError, match="more than 1 value") as caught:
        model.apply(model.params, model.buffers, jnp.ones((1, 4)), True, jax.random.key(0))
    assert any('p["blocks"][i]' in str(entry.statement) for entry in caught.traceback)


def test_odd_names_stay_text():
    names = ['a"b', "_v1", "keys_", "lambda", "é\n", "07"]
    layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in names})

    def forward(m, batch):
        return {name: layer(batch[name]) for name, layer in m.layers.items()}

    converted(Function(forward, layers=layers), ({name: rows()[0] for name in names},))


def test_the_module_is_left_as_it_was():
    module = Tower(2)
    module.blocks[1].eval()
    inputs, before, generator = rows(), copy.deepcopy(module.state_dict()), torch.get_rng_state()
    parameters = list(module.parameters())
    model = models.from_torch(module, inputs)
    assert all(
        a is b and a.grad is None for a, b in zip(parameters, module.parameters(), strict=True)
    )
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [block.training for block in module.blocks] == [True, False]
    assert torch.equal(torch.get_rng_state(), generator)
    module.head.bias.data.zero_()
    assert_close(model.params["head.bias"], before["head.bias"], "a copy")


def test_a_model_can_be_pickled():
    model = models.from_torch(nn.Linear(4, 2), rows(), check=False)
    again = pickle.loads(pickle.dumps(model))
    assert_close(
        again.apply(again.params, {}, rows())[0], model.apply(model.params, {}, rows())[0], ""
    )


def test_tensors_outside_the_registries_join_the_buffers():
    table = torch.randn(40, 4)
    module = Function(
        lambda m, x: x @ table.T * m.plain, plain=torch.randn(40), unread=torch.ones(2)
    )
    assert list(converted(module, rows()).buffers) == ["plain", "_constants.0"]


@pytest.mark.parametrize("scan", [False, True])
def test_weights_go_back_into_the_module(scan):
    module = Tower(3)
    model = models.from_torch(module, rows(), scan=scan, check=False)
    expected = {name: tensor + 1 for name, tensor in module.state_dict().items()}
    model.to_torch(module, *jax.tree.map(lambda x: x + 1, (model.params, model.buffers)))
    torch.testing.assert_close(dict(module.state_dict()), expected)
    other = Tower(2)
    before = copy.deepcopy(other.state_dict())
    with pytest.raises(ValueError, match=r"no tensor blocks\.2"):
        model.to_torch(other, model.params, model.buffers)
    torch.testing.assert_close(other.state_dict(), before)


def test_scan_stacks_the_layers_and_passes_the_check():
    module = Tower(4)
    model = models.from_torch(module, rows(), scan=True)
    assert model.mapping == {"blocks.#": "blocks"}
    assert model.params["blocks.inner.weight"].shape == (4, 4, 4)
    weights = model.params | model.buffers
    imported = interop.import_weights(module.state_dict(), weights, mapping=model.mapping)
    jax.tree.map(np.testing.assert_array_equal, imported, weights)


def test_scan_gives_a_program_that_does_not_grow_with_depth():
    def equations(depth):
        model = models.from_torch(Tower(depth), rows(), scan=True, check=False)
        apply = functools.partial(model.apply, train=True, key=jax.random.key(0))
        return len(jax.make_jaxpr(apply)(model.params, model.buffers, jnp.ones((5, 4))).eqns)

    assert equations(4) == equations(8)


def test_scan_is_refused_where_nothing_repeats():
    with pytest.raises(models.ConversionError, match=r"those of \['blocks'\] differ"):
        models.from_torch(Tower(3, scales=True), rows(), scan=True)
    with pytest.raises(models.ConversionError, match="found none"):
        models.from_torch(nn.Linear(4, 2), rows(), scan=True)


def test_a_module_on_the_meta_device_gives_the_same_source():
    with torch.device("meta"):
        module = Tower(2)
    model = models.from_torch(module, torch.empty(5, 4, device="meta"))
    assert model.params["head.weight"] == jax.ShapeDtypeStruct((2, 4), jnp.float32)
    assert model.source == models.from_torch(Tower(2), rows(), check=False).source
