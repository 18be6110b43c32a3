import random
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

eqx = pytest.importorskip("equinox")
pytest.importorskip("flax")

from flax import linen, nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from functrain import devices, init, tree


def key(seed=0):
    return jax.random.key(seed)


def nnx_layers():
    rngs = nnx.Rngs(0)
    return {
        "linear": nnx.Linear(128, 128, rngs=rngs),
        "embed": nnx.Embed(128, 128, rngs=rngs),
        "ln": nnx.LayerNorm(4, rngs=rngs),
        "ln_bare": nnx.LayerNorm(4, use_bias=False, rngs=rngs),
        "conv": nnx.Conv(2, 2, (3,), rngs=rngs),
        "other": nnx.GroupNorm(4, 2, rngs=rngs),
    }


def equinox_layers():
    return {
        "linear": eqx.nn.Linear(128, 128, key=key()),
        "embed": eqx.nn.Embedding(128, 128, key=key()),
        "ln": eqx.nn.LayerNorm(4),
        "ln_bare": eqx.nn.LayerNorm(4, use_bias=False),
        "conv": eqx.nn.Conv1d(2, 2, 3, key=key()),
        "other": eqx.nn.GroupNorm(2, 4),
    }


def linen_layers():
    def params(layer, x):
        return layer.init(key(), x)["params"]

    return {
        "linear": params(linen.Dense(128), jnp.ones(128)),
        "embed": params(linen.Embed(128, 128), jnp.zeros(1, int)),
        "ln": params(linen.LayerNorm(), jnp.ones(4)),
        "ln_bare": params(linen.LayerNorm(use_bias=False), jnp.ones(4)),
        "conv": params(linen.Conv(2, (3,)), jnp.ones((4, 2))),
        "BatchNorm_0": params(linen.BatchNorm(False), jnp.ones((2, 4))),
    }


@pytest.mark.parametrize("build", [nnx_layers, equinox_layers, linen_layers])
def test_init_weights_by_kind_of_layer(build):
    before = jax.tree.map(lambda leaf: jnp.full_like(leaf, 7), build())
    after = init.init_weights(before, key())
    assert jax.tree.structure(after) == jax.tree.structure(before)
    for name, leaf in tree.named_leaves(after).items():
        layer, field = name.split(".")
        if layer not in ("linear", "embed", "ln", "ln_bare"):
            np.testing.assert_array_equal(leaf, 7, name)
        elif leaf.ndim == 2:
            assert float(leaf.std()) == pytest.approx(0.02, rel=0.03), name
        else:
            np.testing.assert_array_equal(leaf, 0 if field == "bias" else 1, name)


def test_init_weights_draws_like_torch():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    model = nn.Sequential(
        nn.Embedding(256, 256),
        nn.Linear(256, 256),
        nn.LayerNorm(4),
        nn.Conv1d(2, 2, 3),
        nn.BatchNorm1d(4),
    )
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.uniform_(parameter, 2, 3)
    ours = init.init_weights(devices.put(model.state_dict()), key())
    for layer in model[:2]:
        nn.init.normal_(layer.weight, std=0.02)
    nn.init.zeros_(model[1].bias)
    model[2].reset_parameters()

    levels = np.linspace(0.01, 0.99, 25)
    for name, theirs in model.state_dict().items():
        if theirs.ndim == 2:
            mine, expected = np.quantile(ours[name], levels), np.quantile(theirs.numpy(), levels)
            np.testing.assert_allclose(mine, expected, rtol=0, atol=0.08 * 0.02, err_msg=name)
        else:
            np.testing.assert_array_equal(ours[name], theirs.numpy(), name)


def test_a_draw_depends_on_key_and_name_alone():
    layer = {"kernel": jnp.ones((4, 4), jnp.bfloat16)}
    params = {"a": layer, "b": layer}
    both = init.init_weights(params, key())
    only = jax.jit(lambda params: init.init_weights(params, key(), selector="b.*"))(params)
    assert both["b"]["kernel"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(only["b"]["kernel"], both["b"]["kernel"])
    np.testing.assert_array_equal(only["a"]["kernel"], layer["kernel"])
    assert (both["a"]["kernel"] != both["b"]["kernel"]).any()
    assert (init.init_weights(params, key(1))["b"]["kernel"] != both["b"]["kernel"]).any()


def test_new_values_keep_the_sharding():
    sharding = NamedSharding(Mesh(jax.devices("cpu")[:4], ("x",)), PartitionSpec("x"))
    host = {"kernel": np.ones((4, 4), np.float32), "bias": np.ones(4, np.float32)}
    params = jax.device_put(host, sharding)
    for result in (init.init_weights(params, key()), init.copy_pretrained(params, host)):
        assert {leaf.sharding for leaf in result.values()} == {sharding}


def stack(depth, value, dtype=jnp.float32):
    return {"h": [{"w": jnp.full(2, value, dtype)} for _ in range(depth)]}


@pytest.mark.parametrize(("depth", "values"), [(1, [7, 0]), (3, [7, 7])])
def test_copy_covers_the_layers_that_both_have(depth, values):
    copied = init.copy_pretrained(stack(2, 0, jnp.bfloat16), stack(depth, 7))
    assert [layer["w"][0] for layer in copied["h"]] == values
    assert {leaf.dtype.name for leaf in jax.tree.leaves(copied)} == {"bfloat16"}


def test_copy_shares_no_storage():
    pretrained = {"a": jnp.full(2, 7.0), "b": np.full(1024, 7, np.float32)}
    copied = init.copy_pretrained({"a": jnp.zeros(2), "b": jnp.zeros(1024)}, pretrained)
    assert copied["a"].unsafe_buffer_pointer() != pretrained["a"].unsafe_buffer_pointer()
    pretrained["a"].delete()
    pretrained["b"][:] = 0
    assert all((leaf == 7).all() for leaf in copied.values())


def test_copy_from_flat_names_into_a_module():
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    source = {"kernel": np.eye(2), "bias": np.ones(2)}
    copied = init.copy_pretrained(model, source, selector="bias")
    assert (copied.bias[...].tolist(), model.bias[...].tolist()) == ([1, 1], [0, 0])
    np.testing.assert_array_equal(copied.kernel[...], model.kernel[...])


def test_tie_covers_the_layers_that_both_have():
    params, ties = init.tie_pretrained({"enc": stack(2, 0), "dec": stack(1, 7)}, "enc", "dec")
    assert ties == {"enc.h.0.w": "dec.h.0.w"}
    assert list(tree.named_leaves(params)) == ["dec.h.0.w", "enc.h.1.w"]
    grads = jax.grad(lambda p: sum(x.sum() for x in jax.tree.leaves(tree.tie(p, ties))))(params)
    assert [leaf.tolist() for leaf in jax.tree.leaves(grads)] == [[2, 2], [1, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: init.init_weights(p, key(), std=-1), "std must be at least 0, got -1"),
        (lambda p: init.init_weights(p, key(), selector="*.kernel"), "matches no leaf"),
        (lambda p: init.init_weights(p, 0), "key must be a JAX key"),
        (lambda p: init.copy_pretrained(p, {"module": p}), "Near names: module.a.w"),
        (lambda p: init.copy_pretrained(p, {"a.w": np.ones(3)}), r"'a.w': expected shape \(2,\)"),
        (lambda p: init.tie_pretrained(p, "a", "z"), "source='z' is no branch"),
        (lambda p: init.tie_pretrained(p, "a", "a"), "itself an alias"),
        (lambda p: init.tie_pretrained(p, "a", "b"), r"'a.w' has shape \(2,\) but 'b.w'"),
        (lambda p: init.tie_pretrained(p, "a", "c"), "no selected leaf under 'a'"),
        (lambda p: init.seed_everything(-1), "seed must be at least 0"),
        (lambda p: init.seed_everything(2**32), "seed must be below"),
        (lambda p: init.seed_everything(0.5), "seed must be a whole number"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call({"a": {"w": jnp.ones(2)}, "b": {"w": jnp.ones(3)}, "c": {"v": jnp.ones(2)}})


def test_seeding_repeats_python_numpy_and_jax():
    def draws(seed):
        drawn = float(jax.random.uniform(init.seed_everything(seed)))
        return np.array([drawn, random.random(), np.random.rand()])

    assert (draws(2**32 - 1) == draws(2**32 - 1)).all()
    assert (draws(1) != draws(2)).all()


def test_seeding_reaches_an_imported_torch():
    torch = pytest.importorskip("torch")
    init.seed_everything(3)
    assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(3)))


def test_seeding_imports_no_optional_package():
    code = "import sys, functrain; functrain.init.seed_everything(0); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "flax", "equinox", "matplotlib"}.intersection(imported)
