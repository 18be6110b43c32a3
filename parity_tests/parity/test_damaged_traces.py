"""Traces and mapping files that are not whole get one line that names the cause."""

import json
import shutil

import jax.numpy as jnp
import optax
import pytest

from functrain import checkpoint, parity
from functrain.cli import main


def record(path, steps=None):
    params = {"w": jnp.ones(2)}
    with parity.record_jax(path, steps=steps) as recorder:
        for _ in range(20):
            grads = params
            after = {"w": params["w"] - 0.125 * grads["w"]}
            recorder.add((params, after), grads)
            params = after
    return path


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return record(tmp_path_factory.mktemp("whole"))


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


@pytest.fixture
def error_of(whole, capsys):
    def compare(*arguments):
        assert main(["compare", str(whole), *map(str, arguments)]) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return compare


def edit_header(trace, **fields):
    header = {**json.loads((trace / "trace.json").read_text()), **fields}
    kept = {name: value for name, value in header.items() if value is not None or name == "sample"}
    (trace / "trace.json").write_text(json.dumps(kept))


def as_version_1(trace):
    edit_header(trace, version=1, gaps=None, buffers=None, frozen=None)


def test_a_lost_step_is_named(copy, error_of):
    (copy / "step_000007.safetensors").unlink()
    assert "lacks step 7" in error_of(copy)
    with pytest.raises(ValueError, match="lacks step 7"):
        parity.replay(copy, optax.sgd(0.125))


@pytest.mark.parametrize("lists_gaps", [True, False])
def test_steps_left_out_on_purpose_are_no_fault(whole, tmp_path, lists_gaps):
    trace = record(tmp_path, steps=[2, 3, 8, 9, 15])
    if not lists_gaps:
        as_version_1(trace)
    for report in (parity.compare(whole, trace), parity.replay(trace, optax.sgd(0.125))):
        assert (report.ok, report.steps) == (True, 5)
    (trace / "step_000008.safetensors").unlink()
    with pytest.raises(ValueError, match="lacks step 8"):
        parity.compare(whole, trace)
    with pytest.raises(ValueError, match="lacks step 8"):
        parity.replay(trace, optax.sgd(0.125))


def test_an_unlisted_gap_over_steps_that_changed_nothing_opens(tmp_path):
    params = {"w": jnp.ones(2)}
    with parity.record_jax(tmp_path, steps=[0, 3]) as recorder:
        for _ in range(4):
            recorder.add((params, params), {"w": jnp.zeros(2)})
    as_version_1(tmp_path)
    report = parity.replay(tmp_path, optax.sgd(0.125))
    assert (report.ok, report.steps) == (True, 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"version": None}, "lacks the field 'version'"),
        ({"framework": None}, "lacks the field 'framework'"),
        ({"shapes": None}, "lacks the field 'shapes'"),
        ({"version": [1]}, "'version' must be"),
        ({"framework": "Torch"}, "'framework' must be"),
        ({"shapes": [2]}, "'shapes' must be"),
        ({"shapes": {"w": 2}}, "'shapes' must be"),
        ({"shapes": {"w": [3]}}, "different parameters"),
        ({"gaps": [1]}, "'gaps' must be"),
    ],
    ids=str,
)
def test_a_bad_field_of_the_header_is_named(copy, error_of, fields, message):
    edit_header(copy, **fields)
    assert message in error_of(copy)


def test_shapes_must_fit_the_steps(copy):
    edit_header(copy, shapes={"v": [2]})
    with pytest.raises(ValueError, match="'shapes' lack 'w'"):
        parity.replay(copy, optax.sgd(0.125))


def test_a_file_in_a_steps_place_is_named(copy, error_of):
    step = copy / "step_000007.safetensors"
    shutil.copy(copy / "step_000006.safetensors", step)
    assert "holds step 6" in error_of(copy)
    checkpoint.save(step, {"w": jnp.ones(2)})
    assert "not a step of a trace" in error_of(copy)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ('{"a":' * 500 + "1" + "}" * 500, "nested too deeply"),
        ('["w"]', "one JSON object"),
        ('{"w": "a", "w": "b"}', "two different entries for 'w'"),
        ("{'w': 'a'}", "is not JSON"),
    ],
    ids=["lists", "objects", "list", "twice", "python"],
)
def test_a_bad_mapping_file_is_named(whole, tmp_path, error_of, text, message):
    (tmp_path / "mapping.json").write_text(text)
    assert message in error_of(whole, "--mapping", tmp_path / "mapping.json")


def test_a_deeply_nested_header_is_named(copy, error_of):
    (copy / "trace.json").write_text("[" * 100_000)
    assert "trace.json is not JSON" in error_of(copy)
