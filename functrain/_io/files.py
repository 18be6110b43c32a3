"""Files that are whole or absent, and names for files that are not what was asked for."""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO

from functrain._core.progress import Progress
from functrain._core.transfer import map_file
from functrain._io.stores import RANGE_BYTES, SCHEMES, StorePath

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]
AnyPath = Path | StorePath

# A scheme has two letters or more, unlike a Windows drive. `Path` collapses "//" to "/".
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]")
_FLUSH_BYTES = 8 << 20
_TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
_SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself (run `git lfs pull`)",
    b"/annex/objects/": "a git-annex pointer, not the file itself (run `git annex get`)",
    b"<!doctype html": "an HTML page, as a failed download leaves",
    b"<html": "an HTML page, as a failed download leaves",
    b"<?xml": "an XML document, as a failed download leaves",
    b"\x1f\x8b\x08": "a gzip archive (unpack it first)",
    b"\x89hdf\r\n": "an HDF5 file",
    b"\x93numpy": "a numpy .npy file",
    b"gguf": "a GGUF file",
}


def any_path(path: StrPath) -> AnyPath:
    """A local path, or the URL of an object in a store."""
    text = os.fspath(path)
    url = _URL.match(text)
    if not url:
        return Path(text).expanduser()
    if url[1].lower() not in SCHEMES:
        raise ValueError(
            f"{text} is a URL ({url[1]}://), and functrain knows only gs://, s3:// and memory://. "
            "Mount the storage as a folder, or copy the file from or to there."
        )
    key = PurePosixPath(text[url.end() :].lstrip("/"))
    if not key.parts or ".." in key.parts:
        raise ValueError(f"{text} must name a bucket, and cannot hold '..'")
    return StorePath(SCHEMES[url[1].lower()], key)


def local_path(path: StrPath) -> Path:
    """`path` with `~` expanded. A URL is refused, as it would name a local folder like `gs:`."""
    text = os.fspath(path)
    url = _URL.match(text)
    if url:
        raise ValueError(
            f"{text} is a URL ({url[1]}://), and this takes only local paths. Mount the storage "
            "as a folder, or use a local path and copy the file from or to there."
        )
    return Path(text).expanduser()


def foreign_format(head: bytes) -> str | None:
    """What a file that starts with `head` is, to follow "the file is", or `None` if unknown."""
    if not head:
        return "empty"
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for signature, what in _SIGNATURES.items():
        if start.startswith(signature):
            return what
    return None


def mapped(path: AnyPath, *, writable: bool) -> memoryview:
    """The file's bytes. Writing to them leaves the file alone."""
    with path.open("rb") as file:
        return map_opened(file, path, writable=writable)


def read_range(path: AnyPath, start: int, stop: int) -> memoryview:
    """A part of the file, read-only. Of an object, no more than that is fetched."""
    if isinstance(path, Path):
        return mapped(path, writable=False)[start:stop]
    with path.open("rb") as file:
        file.seek(start)
        return memoryview(file.read(stop - start))


def map_opened(file: BinaryIO, path: AnyPath, *, writable: bool) -> memoryview:
    """An object goes to a temporary file without a name, which lasts as long as its mapping."""
    if file.seek(0, os.SEEK_END) == 0:  # which mmap refuses
        return memoryview(b"")
    if isinstance(path, Path):
        return map_file(file, writable=writable)
    with tempfile.TemporaryFile() as copy:
        stream(file, copy, f"fetching {path.name}")
        copy.flush()
        return map_file(copy, writable=writable)


def stream(source: BinaryIO, target: BinaryIO, activity: str) -> None:
    """Copy all of `source`, a block at a time."""
    with Progress(activity, source.seek(0, os.SEEK_END)) as progress:
        source.seek(0)
        while block := source.read(RANGE_BYTES):
            progress.advance(target.write(block))


def copy_file(source: AnyPath, target: Path) -> None:
    """Only the contents are copied, since the source may be read-only."""
    if isinstance(source, Path):
        shutil.copyfile(source, target)
        return
    with source.open("rb") as original, target.open("wb") as copy:
        stream(original, copy, f"fetching {source.name}")


def same_file(first: AnyPath, second: AnyPath) -> bool:
    if isinstance(first, StorePath) or isinstance(second, StorePath):
        return first == second
    return first.exists() and second.exists() and first.samefile(second)


def files_in(folder: AnyPath) -> list[str]:
    """A link to a folder counts as a file. What cannot be listed is an error, and not absent."""
    if isinstance(folder, StorePath):
        return sorted(path.relative_to(folder).as_posix() for path in folder.objects())
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                names += [f"{entry.name}/{name}" for name in files_in(Path(entry))]
            else:
                names.append(entry.name)
    return sorted(names)


@contextlib.contextmanager
def local_copy(path: StrPath, only: Collection[str] | None = None) -> Iterator[Path]:
    """For a library that reads only local files. Of a folder, `only` names the files it needs."""
    source = any_path(path)
    if isinstance(source, Path):
        yield source
        return
    with tempfile.TemporaryDirectory(prefix="functrain-") as folder:
        copy = Path(folder, source.name)
        if not source.is_dir():
            copy_file(source, copy)
        else:
            copy.mkdir()
            for name in files_in(source):
                if ".." not in name.split("/") and (only is None or name in only):
                    (copy / name).parent.mkdir(parents=True, exist_ok=True)
                    copy_file(source / name, copy / name)
        yield copy


def atomic_write(
    path: StrPath,
    *,
    replace: bool = True,
    size: int = 0,
    last_check: Callable[[], object] = lambda: None,
) -> contextlib.AbstractContextManager[BinaryIO]:
    """A binary file that takes the place and the mode of `path` once it is whole on the disk.

    Without `replace`, it is a `FileExistsError` if `path` is taken by then. `last_check` runs at
    the last moment, and may raise. In a store the file cannot seek, and its rough `size` decides
    the size of the upload's parts.
    """
    target = any_path(path)
    if isinstance(target, StorePath):
        return target.upload(replace=replace, size=size, last_check=last_check)
    return _write_and_rename(target, replace, last_check)


@contextlib.contextmanager
def _write_and_rename(
    path: Path, replace: bool, last_check: Callable[[], object]
) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))  # Write through a link, as `open` does.
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "cannot write a file over a folder", str(path))
    make_folders(target.parent)
    temporary = temporary_beside(target)
    try:
        with _folder_lock(target.parent, exclusive=False):
            # Unlike the tempfile module, `open` honours the umask.
            with _EagerWriter(open(temporary, "xb", buffering=0)) as file:
                _copy_mode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
            last_check()
            if replace:
                os.replace(temporary, target)
            else:
                _rename_if_free(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            cause = "over the size limit" if error.errno == errno.EFBIG else "the disk is full"
            raise OSError(
                error.errno, f"cannot write {path}: {cause}. Existing files are unchanged."
            ) from error
        raise
    sync_folder(target.parent)


class _EagerWriter(io.BufferedWriter):
    """Sets the disk to work on what is written so far, so that fsync has little left to do."""

    _started = 0

    def write(self, data: Any) -> int:
        written, end = super().write(data), self.tell()
        if end - self._started >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            size = end - self._started
            os.posix_fadvise(self.fileno(), self._started, size, os.POSIX_FADV_DONTNEED)
            self._started = end
        return written


def temporary_beside(path: Path) -> Path:
    # The name is cut so that a long one stays within the file system's limit.
    return path.with_name(f".{path.name[:60]}.{secrets.token_hex(4)}.tmp")


def temporary_of(path: AnyPath) -> str | None:
    """How the name starts that `path` was to get, if `path` is one of our temporary files."""
    match = _TEMPORARY.fullmatch(path.name)
    return match[1] if match else None


def remove_temporaries(folder: Path, temporaries: Iterable[Path]) -> None:
    """Remove these files of `folder`, unless a write is going on there, which may own one."""
    with _folder_lock(folder, exclusive=True) as is_idle:
        if not is_idle:
            return
        for path in temporaries:
            with contextlib.suppress(OSError):  # Windows refuses while the file is open.
                path.unlink()


def remove(path: AnyPath) -> None:
    """Delete a file, or a folder with all that it holds. It need not be there."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif isinstance(path, Path):
        shutil.rmtree(path)
    else:
        for each in deepest_first(path.objects()):
            each.unlink(missing_ok=True)


def deepest_first(paths: Iterable[StorePath]) -> list[StorePath]:
    """What says that a folder is whole, and whose it is, lies at its top. So that goes last."""
    return sorted(paths, key=lambda path: -len(path.key.parts))


def make_folders(folder: Path) -> None:
    """Make `folder` and its parents so that they outlast a power cut."""
    missing = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for each in missing:
        sync_folder(each.parent)


def sync_folder(folder: Path) -> None:
    if os.name != "posix":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network mounts cannot.
            raise
    finally:
        os.close(descriptor)


def _rename_if_free(source: Path, target: Path) -> None:
    try:
        os.link(source, target)  # Unlike a rename, this fails if the name is taken.
    except OSError:
        if target.exists():
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(target)) from None
        os.replace(source, target)  # Some mounts have no hard links.
    else:
        source.unlink()


def _copy_mode(old: Path, new: Path) -> None:
    # There may be no old file, and some mounts have no modes to set.
    with contextlib.suppress(OSError):
        new.chmod(stat.S_IMODE(old.stat().st_mode))


@contextlib.contextmanager
def _folder_lock(folder: Path, *, exclusive: bool) -> Iterator[bool]:
    """A lock that writers share, and that ends with its process.

    An exclusive one does not wait, and yields `False` if someone else has the folder.
    """
    is_free = True
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":
            try:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                mode = fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH
                fcntl.flock(descriptor, mode)
                # Closing is not enough: a worker that was forked meanwhile would keep the lock.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            except BlockingIOError:
                is_free = False
            except OSError:
                pass  # Some network mounts have no locks, and a save must still work there.
        yield is_free
