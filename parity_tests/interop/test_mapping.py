"""Names, ties and errors of the hand-over, without torch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from functrain import interop, tree

W = np.arange(4, dtype=np.float32).reshape(2, 2)
TIES = {"head.kernel": "wte.embedding"}
TIED = {"wte": {"embedding": jnp.zeros((2, 2))}}

# (our name, mapping, torch's name, whether the matrix is transposed)
NAMES = [
    ("a.kernel", None, "a.weight", True),
    ("a.embedding", None, "a.weight", False),
    ("a.weight", None, "a.weight", False),
    ("module.pos", None, "module.pos", False),
    ("params.a.kernel", None, "a.weight", True),
    ("params.a.kernel", {"params": "params"}, "params.a.weight", True),
    ("params.layers_10.fc.kernel", {"layers.*": "layers_*"}, "layers.10.fc.weight", True),
    ("a.kernel", {"model": ""}, "model.a.weight", True),
    ("a.kernel", {"model": "", "b.w": "a.kernel"}, "b.w", True),
    ("a.kernel", {"a": ("a", "conv1d")}, "a.weight", False),
    ("a.w", {"a.weight": ("a.w", "linear")}, "a.weight", True),
    ("a.w", {"a": ("a", interop.Layout(np.transpose, np.transpose))}, "a.w", True),
    ("ab.kernel", {"x": "a"}, "ab.weight", True),
]


@pytest.mark.parametrize(("ours", "mapping", "theirs", "transposed"), NAMES)
def test_one_mapping_serves_both_directions(ours, mapping, theirs, transposed):
    params = interop.import_weights({theirs: W}, {ours: jnp.zeros((2, 2))}, mapping)
    np.testing.assert_array_equal(params[ours], W.T if transposed else W)
    np.testing.assert_equal(interop.export_weights(params, mapping), {theirs: W})


@pytest.mark.parametrize("held", [["wte.weight"], ["head.weight"], ["wte.weight", "head.weight"]])
@pytest.mark.parametrize("how", [{"ties": TIES}, {"mapping": {"wte": "wte", "head": "wte"}}])
def test_a_file_may_hold_any_names_of_a_tie(held, how):
    params = interop.import_weights(dict.fromkeys(held, W), TIED, **how)
    np.testing.assert_equal(
        interop.export_weights(params, **how), {"wte.weight": W, "head.weight": W}
    )


def test_a_tie_fills_both_leaves_of_a_tree_that_has_both():
    params = interop.import_weights({"wte.weight": W}, tree.tie(TIED, TIES), ties=TIES)
    np.testing.assert_array_equal(params["head"]["kernel"], W.T)


def test_a_trainer_s_params_and_buffers_share_one_state_dict():
    like = {"params": {"bn": {"scale": 0.0}}, "buffers": {"bn": {"mean": 0.0, "var": 0.0}}}
    saved = {"bn.weight": 1.0, "bn.running_mean": 2.0, "bn.running_var": 3.0, "mask": 4.0}
    imported = interop.import_weights({**saved, "bn.num_batches_tracked": 9}, like, {"mask": None})
    assert imported == {"params": {"bn": {"scale": 1}}, "buffers": {"bn": {"mean": 2, "var": 3}}}


def test_leaves_take_their_template_s_dtype_and_sharding_and_own_their_memory():
    mesh = jax.make_mesh((2,), ("x",), devices=jax.devices("cpu")[:2])
    split, source = NamedSharding(mesh, PartitionSpec("x")), W.copy()
    like = {"a": jax.ShapeDtypeStruct((2, 2), jnp.bfloat16, sharding=split), "b": jnp.zeros((2, 2))}
    params = interop.import_weights({"a": source, "b": source}, like)
    source[:] = 0
    assert (params["a"].dtype, params["a"].sharding) == (jnp.bfloat16, split)
    np.testing.assert_array_equal(params["b"], W)


def test_a_layout_that_reaches_no_leaf_is_refused():
    with pytest.raises(ValueError, match="'typo' gives a layout to no leaf"):
        interop.export_weights(TIED, {"typo": ("typo", "conv1d")})


BAD = [
    ({"x": W}, TIED, {}, "only in torch: 'x'\n  only here: 'wte.embedding', .* 'wte.weight'"),
    ({"model": {"wte.weight": W}}, TIED, {}, "'model', a dict: is that the state_dict"),
    ({"wte.weight": W, "head.weight": W}, TIED, {}, "only in torch: 'head.weight'"),
    ({"wte.weight": W, "head.weight": W.T}, TIED, {"ties": TIES}, "'wte.weight' and 'head.weight'"),
    ({"wte.weight": W, "module.wte.weight": W}, TIED, {}, "'wte.weight' twice"),
    ({"weight": np.ones((3, 2))}, {"kernel": jnp.ones((3, 2))}, {}, r"expected shape \(2, 3\)"),
    ({"n": np.int64(2**40)}, {"n": jnp.int32(0)}, {}, "int64 values do not fit in int32"),
    ({"n": np.float32(1e9)}, {"n": jnp.float16(0)}, {}, "float32 values do not fit in float16"),
    ({}, {"kernel": 1.0, "scale": 1.0}, {}, "'kernel' and 'scale' would both be 'weight'"),
    ({}, TIED, {"mapping": {"a": ("wte", "dense")}}, "must be one of 'same'"),
    ({}, TIED, {"mapping": {"*": "wte"}}, "same number of stars"),
    ({}, TIED, {"mapping": str.upper}, "mapping must be a dict"),
    ("model.pt", TIED, {}, "state_dict must be a dict of tensors, got str"),
]


@pytest.mark.parametrize(("saved", "like", "options", "message"), BAD, ids=[row[-1] for row in BAD])
def test_bad_input(saved, like, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        interop.import_weights(saved, like, **options)
