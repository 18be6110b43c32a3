"""From a checkpoint to a tree."""

import contextlib
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from functrain._core.leaves import Leaves, flatten
from functrain._core.transfer import sharding_of
from functrain._core.types import PyTree
from functrain._io.files import AnyPath, StrPath, any_path
from functrain.checkpoint import _hosts, _leaf
from functrain.checkpoint._format import Reader, Staging
from functrain.checkpoint._match import LeftOut, compare, merge_vector, pair_vectors
from functrain.checkpoint._tree_checks import check_depth

# The names that this process has loaded, by folder and in order, until a manager takes them. A
# program may resume before it makes its manager, which must still learn where the run comes from.
_loads: dict[AnyPath, dict[str, None]] = {}


def load(path: StrPath, like: PyTree = None, *, mmap: bool = False) -> PyTree:
    """The tree that was saved at `path`, after its checksums have held.

    Args:
        path: A checkpoint, by its path or its URL.
        like: A template, which may hold `jax.ShapeDtypeStruct`s. The result has its structure, and
            each array lies where its counterpart does. Leaves are matched by name and never cast;
            one `ValueError` lists every difference in names, shapes and dtypes. Without it, leaves
            come back as they were saved, JAX arrays on the default device. Modules and other
            classes then become dicts, and flax's boxes their arrays.
        mmap: Give memory-mapped numpy arrays in place of JAX's, so that the file may be larger than
            memory. Writing to them leaves the file alone. It takes no `like`.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "state.safetensors"
    >>> checkpoint.save(path, {"w": jnp.ones(2)})
    >>> checkpoint.load(path, like={"w": jnp.zeros(2)})
    {'w': Array([1., 1.], dtype=float32)}
    """
    path = any_path(path)
    if not mmap:
        t = read_tree(path, like)
        _note_load(path)
        return t
    if like is not None:
        raise ValueError("mmap=True leaves the arrays in the file, so it takes no like")
    with opened(path) as reader:
        return reader.tree_of(_mapped(path, reader))


def read_tree(path: AnyPath, like: PyTree) -> PyTree:
    check_depth(like)
    with opened(path) as reader:
        if like is None:
            values = _read(path, reader, dict.fromkeys(reader.index.leaves))
            return reader.tree_of(values)
        template = flatten(like)
        left_out = compare(reader.index.leaves, template)
        if left_out:
            raise ValueError(
                f"{path} does not fit the template:\n{textwrap.indent(str(left_out), '  ')}\n"
                "To load the leaves that fit, use checkpoint.load_partial."
            )
        return template.merge(_read_stored(path, reader, template))


def load_partial(path: StrPath, like: PyTree) -> tuple[PyTree, LeftOut]:
    """Load the leaves that fit `like`, keep its own for the rest, and say what was left out.

    In the state of functrain's optimizers, a parameter's step count is loaded with its slots, such
    as Adam's moments. A parameter whose slots are left out keeps the template's count.

    Args:
        path: A checkpoint, by its path or its URL.
        like: The template, as for `load`.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "state.safetensors"
    >>> checkpoint.save(path, {"body": np.ones(2), "head": np.ones(10)})
    >>> t, left_out = checkpoint.load_partial(path, {"body": np.zeros(2), "head": np.zeros(3)})
    >>> t
    {'body': array([1., 1.]), 'head': array([0., 0., 0.])}
    >>> print(left_out)
    'head': expected float64[3], found float64[10]
    """
    path = any_path(path)
    check_depth(like)
    template = flatten(like)
    with opened(path) as reader:
        stored = reader.index.leaves
        left_out = compare(stored, template)
        vectors, left_out = pair_vectors(like, template, stored, left_out)
        fitting = template.without([*left_out.missing, *left_out.mismatched, *vectors])
        values = _read_stored(path, reader, fitting)
        for name, vector in _read(path, reader, dict.fromkeys(vectors)).items():
            merged = merge_vector(template[name], np.asarray(vector), vectors[name])
            values[name] = _leaf.restore(merged, stored[name], template[name])
    _note_load(path)
    return template.merge(values), left_out


def verify(path: StrPath) -> None:
    """Read the whole checkpoint, and raise a `ValueError` unless every checksum holds.

    Args:
        path: A checkpoint, by its path or its URL.

    >>> from functrain import checkpoint
    >>> path = getfixture("tmp_path") / "state.safetensors"
    >>> checkpoint.save(path, {"w": jnp.ones(2)})
    >>> _ = path.write_bytes(path.read_bytes()[:-1] + b"!")
    >>> checkpoint.verify(path)
    Traceback (most recent call last):
    ValueError: ...state.safetensors is damaged: 'w' fails its checksum
    """
    path = any_path(path)
    with opened(path) as reader:
        reader.verify()
        if reader.index.shards:
            _hosts.verify(path, reader.index.shards)


@contextlib.contextmanager
def opened(path: StrPath) -> Iterator[Reader]:
    path = any_path(path)
    if path.is_dir():
        if not (path / _hosts.INDEX).exists():
            raise ValueError(
                f"{path} is a folder without a finished checkpoint of its own. "
                "To pick one of the checkpoints in a folder, use checkpoint.latest."
            )
        path /= _hosts.INDEX
    with path.open("rb") as file:
        yield Reader(file, path)


def take_loads(directory: AnyPath, step_of: Callable[[str], int | None]) -> list[int]:
    """The steps that were loaded from `directory`, a resolved path. They are then forgotten."""
    names = _loads.get(directory, {})
    steps = []
    for name in list(names):
        step = step_of(name)
        if step is not None:
            names.pop(name, None)
            steps.append(step)
    return steps


def _note_load(path: AnyPath) -> None:
    if path.is_symlink() and path.resolve().parent == path.parent.resolve():
        path = path.resolve()  # Such as `last.safetensors`, which stands for a step.
    names = _loads.setdefault(path.parent.resolve(), {})
    names.pop(path.name, None)
    names[path.name] = None


def _mapped(path: AnyPath, reader: Reader) -> dict[str, Any]:
    if reader.index.shards:
        raise ValueError(f"{path} was saved by several hosts, and mmap=True needs a single file")
    reader.verify()
    leaves, values = reader.index.leaves, {}
    for name, array in reader.mapped_arrays().items():
        if name in leaves and leaves[name].kind in ("jax", "numpy"):
            values[name] = _leaf.in_saved_dtype(array, leaves[name])
    return values | _read(path, reader, dict.fromkeys(leaves.keys() - values.keys()))


def _read_stored(path: AnyPath, reader: Reader, template: Leaves) -> dict[str, Any]:
    """The file's values for the leaves of `template` that are not functions."""
    stored = [name for name, leaf in reader.index.leaves.items() if leaf.kind != "code"]
    return _read(path, reader, template.only(stored))


def _read(path: AnyPath, reader: Reader, templates: Mapping[str, Any]) -> dict[str, Any]:
    leaves = reader.index.leaves
    values = {name: leaves[name].value() for name in templates if not leaves[name].is_array}
    staging = Staging()
    for name, array in reader.arrays(templates, staging):
        values[name] = _leaf.restore(array, leaves[name], templates[name])
        staging.became(name, values[name])
    if reader.index.shards:
        shardings = {name: sharding_of(template) for name, template in templates.items()}
        for name, array in _hosts.read(path, reader.index.shards, shardings).items():
            values[name] = _leaf.restore(array, leaves[name], templates[name])
    lacking = sorted(templates.keys() - values.keys())
    if lacking:
        raise ValueError(f"{path} is damaged: it has no array for {lacking[0]!r}")
    return values
