"""Stacks, joins, resolved mappings and partial imports, without torch."""

import re
import warnings

import jax
import numpy as np
import pytest

from functrain import bundles, interop


def values(*shape, start=0):
    return start + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def zeros(*shape):
    return np.zeros(shape, np.float32)


@pytest.fixture(autouse=True)
def _no_false_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "mapping")
        yield


A, B = values(2, 4), values(6, 4, start=50)
JOINED = np.concatenate([A, B])

# name: (torch's tensors, mapping, our leaves)
CASES = {
    "stars": (
        {"x.a.weight": A, "x.b.weight": B},
        {"*.a+*.b": "*.ab"},
        {"params.x.ab.kernel": JOINED.T},
    ),
    "two stacked axes": (
        {f"h.{i}.e{j}.w": A + 3 * i + j for i in range(2) for j in range(3)},
        {"h.#.e#": "experts"},
        {"experts.w": A + values(2, 3, 1, 1)},
    ),
    "stacked scalars": ({"0.g": A[0, 0], "1.g": A[0, 1]}, {"#": ""}, {"g": A[0, :2]}),
    "a join and a split": (
        {"a.weight": A, "b.weight": B},
        {"a + b": "c + d"},
        {"c.kernel": JOINED[:5].T, "d.kernel": JOINED[5:].T},
    ),
    "GPT-2's layout": (
        {"a.weight": A.T, "b.weight": B.T},
        {"a + b": ("ab", "conv1d")},
        {"ab.kernel": JOINED.T},
    ),
    "embeddings": ({"a.weight": A.T, "b.weight": B.T}, {"a + b": "ab"}, {"ab.embedding": JOINED.T}),
    "convolutions": (
        {"a.weight": A.reshape(2, 2, 2), "b.weight": B.reshape(6, 2, 2)},
        {"a + b": "ab"},
        {"ab.kernel": JOINED.reshape(8, 2, 2).T},
    ),
    "heads that only the file tells": (
        {"a.weight": A, "b.weight": B, "o.weight": B.T},
        {"a + b": "ab"},
        {"ab.kernel": JOINED.T.reshape(4, 4, 2), "o.kernel": B.reshape(3, 2, 4)},
    ),
    "heads by name": (
        {"q.weight": B, "q.bias": B[:, 0], "o.weight": B.T},
        {"q": ("q", "split_heads"), "o": ("o", "merge_heads")},
        {
            "q.kernel": B.T.reshape(4, 3, 2),
            "q.bias": B[:, 0].reshape(3, 2),
            "o.kernel": B.reshape(3, 2, 4),
        },
    ),
    "a tied stack": (
        {f"{side}.{i}.w": A + i for side in ("enc", "dec") for i in range(2)},
        {"enc.#": "shared", "dec.#": "shared"},
        {"shared.w": np.stack([A, A + 1])},
    ),
    "signs in a name": ({"a+b#": A}, None, {"a+b#": A}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_directions(case):
    saved, mapping, expected = CASES[case]
    like = jax.tree.map(np.zeros_like, expected)
    resolved = interop.resolve_mapping(like, mapping, state_dict=saved)
    for how in (mapping, resolved, resolved | {}, resolved | resolved):
        np.testing.assert_equal(jax.device_get(interop.import_weights(saved, like, how)), expected)
    np.testing.assert_equal(interop.export_weights(expected, resolved), saved)


def test_an_axis_for_the_parts_tells_their_sizes():
    params = {"qk": {"kernel": JOINED.T.reshape(4, 2, 2, 2), "bias": values(2, 2, 2)}}
    exported = interop.export_weights(params, {"q + k": "qk"})
    np.testing.assert_array_equal(exported["k.weight"], JOINED[4:])
    np.testing.assert_array_equal(exported["k.bias"], [4, 5, 6, 7])


def test_a_resolved_mapping_keeps_none_and_ties_and_serves_a_part_of_the_tree():
    params = {"wte": {"embedding": zeros(2, 4)}, "ab": {"kernel": zeros(4, 8)}}
    like = {"params": params, "buffers": {"mask": zeros(2)}}
    saved = {"lm_head.weight": A, "a.weight": A, "b.weight": B, "junk": A}
    mapping = {"a + b": ("ab", "linear"), "lm_head": "head", "junk": None}
    ties = {"params.head.kernel": "params.wte.embedding"}
    resolved = interop.resolve_mapping(like, mapping, state_dict=saved, ties=ties)
    assert resolved.names["mask"] == "buffers.mask"
    exported = interop.export_weights(interop.import_weights(saved, params, resolved), resolved)
    expected = {"wte.weight": A, "lm_head.weight": A, "a.weight": A, "b.weight": B}
    np.testing.assert_equal(exported, expected)
    interop.import_weights(saved | {"more": A}, {"params": params}, resolved | {"more": None})


def test_an_added_entry_replaces_a_resolved_one_in_a_copy():
    params = {"fc": {"kernel": A.T}}
    resolved = interop.resolve_mapping(params)
    edited = resolved | {"fc.weight": ("fc.kernel", "same")}
    np.testing.assert_equal(interop.export_weights(params, edited), {"fc.weight": A.T})
    np.testing.assert_equal(interop.export_weights(params, resolved), {"fc.weight": A})


def test_a_stacked_leaf_can_be_tied():
    params, mapping = {"enc": {"w": values(2, 3)}}, {"enc.#": "enc", "dec.#": "dec"}
    exported = interop.export_weights(params, mapping, ties={"dec.w": "enc.w"})
    assert exported["dec.1.w"].tolist() == exported["enc.1.w"].tolist() == [3, 4, 5]


def test_a_join_that_another_entry_overrules_is_refused():
    with pytest.raises(
        ValueError, match=r"joins nothing, because 'h.#': 'layers' is more specific"
    ):
        interop.export_weights({"layers.x.ab": zeros(2, 4)}, {"h.#": "layers", "*.a + *.b": "*.ab"})


BAD = [
    ({"0": A}, {"w": zeros(2, 2, 4)}, {"#": "w"}, "'w' is made of '#', but torch lacks '1'"),
    ({"0": A, "1": A}, {"w": zeros(1, 2, 4)}, {"#": "w"}, "only in torch: '1'"),
    ({"a": A, "b": A}, {"w": JOINED}, {"a + b": "w"}, r"\(8, 4\) in all .* \(2, 4\), \(2, 4\)"),
    ({}, {"w": 1.0}, {"#": "w"}, "needs an axis of layers"),
    ({}, {"w": 1.0}, {"a + b": "w"}, "cannot join scalars"),
    ({}, {"a": A}, {"w": "a + b"}, "joins 'a' with 'b', but there is no such leaf"),
    ({}, {"a": A, "b": B.T}, {"w": "a + b"}, "differ in more than their output features"),
    ({}, {"a": A, "b": B}, {"#": "a + b"}, "different numbers of layers"),
    ({}, {"a": A}, {"h.#": "h.#"}, "belongs on torch's side"),
    ({}, {"a": A}, {"#.x + y": "a"}, "the same number of #"),
    ({}, {"a": A}, {"x + ": "a"}, "a different name on each side"),
    ({}, {"a": A}, {"#": "a", "x": "a"}, "stack or join it in different ways"),
]


@pytest.mark.parametrize(("saved", "like", "mapping", "message"), BAD, ids=[row[-1] for row in BAD])
def test_bad_input(saved, like, mapping, message):
    with pytest.raises(ValueError, match=message):
        interop.import_weights(saved, like, mapping)


MODEL = {"body": {"kernel": zeros(4, 2), "lora": zeros(2, 4)}, "head": {"kernel": zeros(4, 2)}}


def test_adapters_and_another_head_need_a_partial_import():
    saved = {"body.lora": A, "head.weight": B, "pooler": B}
    with pytest.raises(ValueError, match="import_partial"):
        interop.import_weights(saved, MODEL)
    params, left_out = interop.import_partial(saved, MODEL)
    expected = {**MODEL, "body": {**MODEL["body"], "lora": A}}
    np.testing.assert_equal(jax.device_get(params), expected)
    assert [list(names) for names in left_out] == [["body.kernel"], ["pooler"], ["head.kernel"]]
    assert "'head.kernel': 'head.weight': expected shape (2, 4), found (6, 4)" in str(left_out)


def test_none_leaves_a_fitting_head_out_only_in_a_partial_import():
    saved = dict.fromkeys(["body.weight", "body.lora", "head.weight"], A)
    with pytest.raises(ValueError, match=r"'head.weight' has a leaf here.*import_partial"):
        interop.import_weights(saved, MODEL, {"head": None})
    rest_ignored = interop.import_weights(saved | {"junk": A}, MODEL, {"*": None})
    np.testing.assert_array_equal(rest_ignored["head"]["kernel"], A.T)
    params, left_out = interop.import_partial(saved, MODEL, {"head": None})
    assert not params["head"]["kernel"].any()
    assert left_out == ({"head.kernel": "float32[4,2]"}, {}, {})


def test_bundles_judge_torch_s_tensors():
    params = {"gates": zeros(3, 1), "tables": zeros(9, 2), "ab": zeros(20)}
    mapping = {"gate.#": "gates", "table.#": "tables", "a + b": "ab"}
    mapping = interop.resolve_mapping(params, mapping, state_dict={"a": zeros(10), "b": zeros(10)})
    table = bundles.base("adamw", 0.1, 10, mapping=mapping).describe(params)
    assert re.findall(r"\n    (.*)", table) == ["ab, tables", "gates"]
    table = bundles.elias("adamw", 0.1, 0.1, 0.1, 10, 2, 10, mapping=mapping).describe(params)
    assert re.findall(r"\n(\w+) .*\n    (.*)", table) == [("wl", "ab"), ("other", "gates, tables")]
