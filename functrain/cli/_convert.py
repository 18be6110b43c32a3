"""Write a checkpoint in the format that OUT's suffix names. Names and layouts do not change."""

import argparse
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from functrain import checkpoint
from functrain._io import safetensors_file
from functrain._io.files import AnyPath, any_path, make_folders, same_file
from functrain._io.streaming import Deferred
from functrain.cli import _reading
from functrain.cli._terminal import progress
from functrain.interop.files import distributed, folders, limits, own_format, saving
from functrain.interop.files.contents import Contents, Omission
from functrain.interop.files.placeholder import describe_change, plain_data

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
_LEAST_HEADER_BYTES = 16  # that a checkpoint's header spends on any entry, its name apart


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="anything that inspect reads")
    parser.add_argument(
        "target", metavar="OUT", help=f".safetensors, or {', '.join(_TORCH_SUFFIXES)}"
    )
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")
    parser.add_argument(
        "--lossy", action="store_true", help="go on even if OUT will lack some of what IN holds"
    )
    _reading.add_memory_argument(parser)


def run(args: argparse.Namespace) -> None:
    source, target = any_path(args.source), any_path(args.target)
    if target.suffix not in (saving.SAFETENSORS_SUFFIX, *_TORCH_SUFFIXES):
        raise ValueError(
            f"{target} must end in .safetensors, or for torch in {', '.join(_TORCH_SUFFIXES)}"
        )
    if target.exists() and not args.force:
        raise FileExistsError(f"{target} exists. To replace it, pass --force.")
    _refuse_own_input(source, target)
    contents, extent = _reading.read(args.source, args.max_memory)
    if not args.lossy:
        _refuse_losses(contents, target)
    max_bytes = limits.memory_cap(contents.size, args.max_memory)
    is_ours = contents.format == own_format.FORMAT
    with progress(f"writing {target}"):
        if target.suffix in _TORCH_SUFFIXES:
            _write_for_torch(target, contents, max_bytes)
        elif is_ours and source.is_file() and source.name != own_format.FOLDER_INDEX:
            _copy(source, target, {})
        else:
            _check_extent(target, extent, max_bytes)
            value = contents.value if is_ours else _changed(contents.value, _storable)
            _write_checkpoint(target, value, contents.metadata)


def _refuse_own_input(source: AnyPath, target: AnyPath) -> None:
    """A conversion drops classes, so its result is no stand-in for the original."""
    if not target.exists():
        return
    is_index = source.name.endswith(folders.INDEX_SUFFIX)
    if is_index or source.name in (distributed.METADATA, own_format.FOLDER_INDEX):
        source = source.parent
    parts = source.iterdir() if source.is_dir() else [source]
    if any(same_file(part, target) for part in parts):
        raise ValueError(f"{target} is IN, or lies in its folder. Write to another name.")


def _refuse_losses(contents: Contents, target: AnyPath) -> None:
    losses = [note for note in contents.notes if isinstance(note, Omission)]
    if target.suffix in _TORCH_SUFFIXES:
        metadata = dict(contents.metadata.items() - saving.TORCH_METADATA.items())
        if contents.format == own_format.FORMAT:
            metadata.pop("metric", None)  # It only ranks the file in its manager's folder.
        if metadata:
            names = ", ".join(sorted(metadata))
            losses.append(Omission(f"a torch file has no place for the metadata {names}"))
    if losses:
        raise ValueError(f"{target} would lack data: {'; '.join(losses)}. To go on, pass --lossy.")


def _write_for_torch(target: AnyPath, contents: Contents, max_bytes: int) -> None:
    value = contents.value
    if contents.format == own_format.FORMAT:
        value = _changed(value, _key_as_data)
    saving.save_for_torch(target, value, max_bytes)


def _check_extent(target: AnyPath, extent: limits.Extent, max_bytes: int) -> None:
    saving.check_size(target, extent.array_bytes, max_bytes)
    header_bytes = extent.text_bytes + extent.entries * _LEAST_HEADER_BYTES
    if header_bytes > safetensors_file.MAX_HEADER_BYTES:
        raise ValueError(
            f"the names and plain values would take over {header_bytes:,} bytes, and the header "
            f"of {target} holds {safetensors_file.MAX_HEADER_BYTES:,}. Convert to .pt instead."
        )


def _write_checkpoint(target: AnyPath, value: Any, metadata: Mapping[str, str]) -> None:
    arrays = np.ndarray | Deferred
    if isinstance(value, dict) and all(isinstance(item, arrays) for item in value.values()):
        metadata = {**saving.TORCH_METADATA, **metadata}  # weights, which transformers may open
    if not metadata:
        checkpoint.save(target, value)
        return
    beside = target.parent if isinstance(target, Path) else None
    if beside:
        make_folders(beside)
    with tempfile.TemporaryDirectory(dir=beside) as folder:
        checkpoint.save(Path(folder, target.name), value)
        _copy(Path(folder, target.name), target, metadata)


def _copy(source: AnyPath, target: AnyPath, more_metadata: Mapping[str, str]) -> None:
    """A checkpoint's checksums still hold with other tools' metadata beside its own."""
    arrays, metadata = safetensors_file.read(source, writable=False)
    safetensors_file.write(target, arrays, {**more_metadata, **metadata})


def _key_as_data(value: Any) -> Any:
    return jax.random.key_data(value) if own_format.is_prng_key(value) else value


def _storable(value: Any) -> Any:
    if isinstance(value, set):
        return sorted(value, key=repr)
    if isinstance(value, bytearray):
        return bytes(value)
    return plain_data(value)


def _changed(root: Any, change: Callable[[Any], Any]) -> Any:
    """`root` with `change` applied throughout, and one warning that says what it changed."""
    changes: set[str] = set()
    ancestors: set[int] = set()

    def visit(node: Any) -> Any:
        if id(node) in ancestors:
            raise ValueError("the file holds objects that contain themselves. Convert it to .pt.")
        ancestors.add(id(node))
        result = rebuild(node)
        ancestors.remove(id(node))
        return result

    def rebuild(node: Any) -> Any:
        new = change(node)
        if new is not node:
            is_key = own_format.is_prng_key(node)
            changes.add("PRNG keys as uint32" if is_key else describe_change(node, new))
            return visit(new)
        if isinstance(node, dict):
            return {key: visit(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            make = getattr(node, "_make", type(node))
            return make([visit(child) for child in node])
        return node

    changed = visit(root)
    if changes:
        warnings.warn(f"saved {', '.join(sorted(changes))}", stacklevel=2)
    return changed
