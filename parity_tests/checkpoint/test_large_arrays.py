"""Arrays that are large enough to be read on other threads, into buffers that are used again."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from functrain import checkpoint
from functrain._core.transfer import LARGE_BYTES
from functrain._io import checksums, streaming
from functrain.checkpoint import _format
from parity_tests.helpers.stored_trees import assert_same, version_1


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(_format, "AHEAD_BYTES", 2 * LARGE_BYTES)
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 100_000)


def arrays(count=24):
    """As their lengths vary, some shards start at an address that JAX on CPU would adopt."""
    random = np.random.default_rng(0)
    return [random.random(LARGE_BYTES // 4 + 8 * number, np.float32) for number in range(count)]


def test_a_buffer_is_used_again_only_once_no_leaf_needs_it(path, monkeypatch):
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:4], ("x",)), jax.P("x"))
    kinds = [jnp.asarray, lambda array: jax.device_put(array, split)] * 12
    saved = [kind(array) for kind, array in zip(kinds, arrays(), strict=True)]
    saved[-2] = np.asarray(saved[-2])
    checkpoint.save(path, saved)
    made, make = [], _format.staging_buffer
    monkeypatch.setattr(_format, "staging_buffer", lambda size: made.append(size) or make(size))
    assert_same(checkpoint.load(path, saved), saved)
    assert len(made) < 16


@pytest.mark.parametrize("place", [0.3, 0.6, 0.999])
@pytest.mark.parametrize(
    "read", [checkpoint.load, checkpoint.verify, lambda path: checkpoint.load(path, mmap=True)]
)
def test_a_flipped_bit_in_any_block_is_caught(path, place, read):
    checkpoint.save(path, list(map(jnp.asarray, arrays(3))))
    read(path)
    data = bytearray(path.read_bytes())
    data[int(place * len(data))] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"is damaged: '\d' fails its checksum"):
        read(path)


def test_the_checksum_is_zlib_s():
    data = arrays(1)[0].data
    assert checksums.crc32(data, 7) == zlib.crc32(data, 7)


def test_mapped_arrays_are_writable_and_leave_the_file_alone(path):
    saved = {"w": jnp.arange(4.0), "odd": jnp.arange(3, dtype=jnp.int4), "key": jax.random.key(1)}
    checkpoint.save(path, saved | {"epoch": 3})
    loaded = checkpoint.load(path, mmap=True)
    assert_same(loaded["odd"], np.asarray(saved["odd"]))
    assert (loaded["key"], loaded["epoch"]) == (saved["key"], 3)
    loaded["w"][0] = 5
    assert_same(checkpoint.load(path, mmap=True)["w"], np.asarray(saved["w"]))
    with pytest.raises(ValueError, match="takes no like"):
        checkpoint.load(path, saved, mmap=True)


def test_a_mapped_tree_has_the_saved_structure(path):
    checkpoint.save(path, version_1())
    mapped, loaded = checkpoint.load(path, mmap=True), checkpoint.load(path)
    assert jax.tree.structure(mapped) == jax.tree.structure(loaded)
