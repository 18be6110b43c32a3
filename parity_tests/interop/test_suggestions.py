"""When a mapping does not fit, the entries that the error suggests make the import succeed."""

import ast
import re

import jax
import numpy as np
import pytest

from functrain import interop


def linears(names, outputs=4, inputs=4):
    shapes = {}
    for name in names:
        shapes |= {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}
    return shapes


def denses(names, outputs=(4,), inputs=(4,), stack=()):
    shapes = {}
    for name in names:
        shapes[f"{name}.kernel"] = (*stack, *inputs, *outputs)
        shapes[f"{name}.bias"] = (*stack, *outputs)
    return shapes


def numbered(*patterns, count=11):
    return [pattern.format(number) for number in range(count) for pattern in patterns]


HEADS = denses(["a.query", "a.key", "a.value"], (2, 2)) | denses(["a.out"], inputs=(2, 2))

# name: (torch's shapes, our shapes, the entries to suggest)
CASES = {
    "a prefix": (linears(["model.a", "model.b"]), denses(["params.a", "params.b"]), {"model": ""}),
    "numbered layers": (
        linears(numbered("layers.{}.up", "layers.{}.down")),
        denses(numbered("block_{}.up", "block_{}.down")),
        {"layers.*": "block_*"},
    ),
    "linen's own names": (
        linears(["fc1", "fc2"]) | {"cls_token": (1, 4)},
        denses(["Dense_0", "Dense_1"]) | {"cls": (1, 4)},
        {"fc1": "Dense_0", "fc2": "Dense_1", "cls_token": "cls"},
    ),
    "a stack": (
        linears(numbered("h.{}.fc", count=3), 64, 32),
        denses(["blocks.fc"], (64,), (32,), (3,)),
        {"h.#": "blocks"},
    ),
    "a stack of joins": (
        linears(numbered("h.{}.k_proj", "h.{}.v_proj"), 2)
        | linears(numbered("h.{}.o_proj", "h.{}.q_proj")),
        denses(["s.qkv"], (8,), stack=(11,)) | denses(["s.out"], stack=(11,)),
        {"h.#.q_proj + h.#.k_proj + h.#.v_proj": "s.qkv", "h.#.o_proj": "s.out"},
    ),
    "a join in the order of our name": (
        linears(["up", "gate"]),
        denses(["gate_up"], (8,)),
        {"gate + up": "gate_up"},
    ),
    "a split": (
        {"a.in_proj_weight": (12, 4), "a.in_proj_bias": (12,)} | linears(["a.out_proj"]),
        HEADS,
        {
            "a.in_proj_weight": "a.query.kernel + a.key.kernel + a.value.kernel",
            "a.in_proj_bias": "a.query.bias + a.key.bias + a.value.bias",
            "a.out_proj": "a.out",
        },
    ),
    "a layout": (
        {"c_fc.weight": (4, 8), "c_fc.bias": (8,)},
        denses(["c_fc"], (8,)),
        {"c_fc": ("c_fc", "conv1d")},
    ),
}


def trees(theirs, ours):
    saved = {name: np.zeros(shape, np.float32) for name, shape in theirs.items()}
    return saved, {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in ours.items()}


def suggested(saved, like, mapping=None):
    with pytest.raises(ValueError, match="import_partial") as error:
        interop.import_weights(saved, like, mapping)
    found = re.search(r"\n  (\{\n.*\n  \})", str(error.value), re.DOTALL)
    return ast.literal_eval(found[1]) if found else None


@pytest.mark.parametrize("case", CASES)
def test_the_suggested_entries_fit(case):
    theirs, ours, expected = CASES[case]
    saved, like = trees(theirs, ours)
    entries = suggested(saved, like)
    assert entries == expected
    interop.import_weights(saved, like, entries)


def test_suggestions_complete_a_mapping():
    saved, like = trees(*CASES["a stack of joins"][:2])
    mapping = {"h.#": "s", "h.#.o_proj": "s.out"}
    entries = suggested(saved, like, mapping)
    assert entries == {"h.#.q_proj + h.#.k_proj + h.#.v_proj": "s.qkv"}
    interop.import_weights(saved, like, mapping | entries)


def test_nothing_is_suggested_for_a_head_of_another_size():
    assert suggested(*trees(linears(["head"], 10), denses(["head"], (3,)))) is None


def test_entries_are_suggested_beside_a_resolved_mapping():
    like = {"fc": {"bias": np.zeros(2)}, "head": {"bias": np.zeros(3)}}
    saved = {"fc.bias": np.ones(2), "classifier.bias": np.ones(3)}
    resolved = interop.resolve_mapping(like)
    with pytest.raises(ValueError, match=r"'classifier.bias': 'head.bias'"):
        interop.import_weights(saved, like, resolved)
    params = interop.import_weights(saved, like, resolved | {"classifier.bias": "head.bias"})
    assert params["head"]["bias"].tolist() == [1, 1, 1]
