"""A file that is read, changed and written back gives the original program its own classes."""

import argparse
import collections
import dataclasses
import enum
import functools
import pathlib
import random

import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("hypothesis")
torch = pytest.importorskip("torch")

from hypothesis import given
from hypothesis import strategies as st

from functrain import interop
from functrain.interop.files import loading, saving
from parity_tests.helpers.generated import effort
from parity_tests.interop.test_files import (
    NESTS,
    CheckpointState,
    Config,
    Mode,
    Pair,
    assert_same,
    every_dtype,
    training_state,
)


class Stage(enum.StrEnum):
    FIT = "fit"


class History(list):
    pass


@dataclasses.dataclass(slots=True)
class Outer:
    @dataclasses.dataclass
    class Inner:
        size: int

    inner: Inner


class WithKeywords(int):
    def __new__(cls, *, value):
        return super().__new__(cls, value)

    def __getnewargs_ex__(self):
        return (), {"value": int(self)}


def values_of_many_classes():
    return [
        argparse.Namespace(out=pathlib.Path("runs/a"), stage=Stage.FIT),
        Config(lr=0.1, modes={Mode.EVAL: 1}),
        History([1, 2]),
        Pair(3, 0.5),
        CheckpointState({}, {}, {}, 1, 2, None),
        Outer(Outer.Inner(2)),
        WithKeywords(value=3),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.deque([1], 5),
        *(torch.Size([2]), torch.device("cuda:1"), torch.__version__, torch.strided),
        *(torch.bfloat16, torch.float32, np.dtype("float32"), np.float32(0.5), np.int64(3)),
        *(np.ones((2, 3)).T, np.array(["a"]), np.array([1.5], jnp.bfloat16)),
        *(random.getstate(), np.random.get_state(), torch.get_rng_state()),
        *(torch.nn.Parameter(torch.ones(2)), torch.optim.AdamW, np.mean),
        *(frozenset({1}), range(3), b"", 1j),
    ]


def written_back(path, value, change=lambda _: None, **options):
    torch.save(value, path, **options)
    saved = loading.read(path).value
    change(saved)
    saving.save_like_original(path, saved)
    return torch.load(path, weights_only=False)


def assert_same_classes(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, dict):
        assert_same_classes(list(found.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same_classes(*pair)
    else:
        assert_same(found, expected)


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (True, 4), (True, 5), (False, 2)])
def test_every_class_comes_back(tmp_path, is_zip, protocol):
    values = [*values_of_many_classes(), every_dtype()]
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    back = written_back(tmp_path / "file.pt", values, **options)
    assert_same_classes(back, values)
    assert back[7].default_factory is list


def test_replaced_entries_are_written_and_the_rest_stays(tmp_path):
    model, optimizer, _ = training_state()
    looped = Config(bound=functools.partial(max, 1), generator=np.random.default_rng(3))
    looped["parent"] = looped
    original = {
        "run": CheckpointState(model.state_dict(), optimizer.state_dict(), {}, 0, 1, None),
        "args": argparse.Namespace(step=1),
        "hyper_parameters": looped,
        "seen": collections.defaultdict(int),
    }

    def change(saved):
        saved["run"].model_dict["0.bias"] = jnp.array([1.0, 2.0])
        saved["run"] = saved["run"]._replace(epoch=2)
        saved["args"].step = saved["hyper_parameters"].items["step"] = saved["seen"]["a"] = 7

    back = written_back(tmp_path / "file.pt", original, change)
    assert (type(back["run"]), back["run"].epoch) == (CheckpointState, 2)
    assert_same_classes(back["run"].model_dict["0.bias"], torch.tensor([1.0, 2.0]))
    assert_same_classes(back["run"].optimizer_dict, optimizer.state_dict())
    assert back["run"].model_dict._metadata == model.state_dict()._metadata
    config = back["hyper_parameters"]
    assert back["args"].step == config["step"] == back["seen"]["a"] == 7
    assert config["parent"] is config
    assert config["bound"](0) == 1
    assert config["generator"].random() == looped["generator"].random()


def test_what_opened_with_weights_only_still_does(tmp_path):
    path = tmp_path / "file.pt"
    states = [part.state_dict() for part in training_state()]
    written_back(path, [*states, argparse.Namespace(a=Mode.EVAL)])
    with torch.serialization.safe_globals([argparse.Namespace, Mode, getattr]):
        assert torch.load(path, weights_only=True)[-1].a is Mode.EVAL


def test_the_public_save_still_writes_plain_data(tmp_path):
    torch.save([np.ones(2), torch.nn.Parameter(torch.ones(2)), torch.Size([2])], tmp_path / "a.pt")
    interop.save(tmp_path / "b.pt", loading.read(tmp_path / "a.pt").value)
    expected = [torch.ones(2).double(), torch.ones(2), (2,)]
    assert_same_classes(torch.load(tmp_path / "b.pt", weights_only=True), expected)


def test_transformers_gets_its_training_arguments_back(tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, lr_scheduler_type="cosine")

    def change(saved):
        saved.state["max_steps"] = arguments.max_steps = 9

    back = written_back(tmp_path / "training_args.bin", arguments, change)
    assert type(back) is transformers.TrainingArguments
    assert back.to_dict() == arguments.to_dict()
    assert back.lr_scheduler_type is transformers.SchedulerType.COSINE
    assert type(back.distributed_state.device) is torch.device


OBJECTS = st.recursive(
    NESTS | st.sampled_from(values_of_many_classes()),
    lambda inner: (
        st.builds(Pair, inner, inner)
        | st.builds(Config, a=inner)
        | st.lists(inner, max_size=3).map(History)
        | st.dictionaries(st.sampled_from(Mode), inner).map(collections.OrderedDict)
    ),
    max_leaves=5,
)


@effort(25, 500)
@given(OBJECTS, st.integers(2, 5))
def test_any_nest_of_objects_comes_back(tmp_path, value, protocol):
    (path := tmp_path / "file.pt").unlink(missing_ok=True)
    assert_same_classes(written_back(path, value, pickle_protocol=protocol), value)
