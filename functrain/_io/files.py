"""Files that are whole or absent, and names for files that are not what was asked for."""

import contextlib
import errno
import os
import re
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

StrPath = str | os.PathLike[str]

# A scheme has two letters or more, unlike a Windows drive. `Path` collapses "//" to "/".
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):[/\\]")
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


def local_path(path: StrPath) -> Path:
    """`path` with `~` expanded. A URL is refused, as it would name a local folder like `gs:`."""
    text = os.fspath(path)
    url = _URL.match(text)
    if url:
        raise ValueError(
            f"{text} is a URL ({url[1]}://), and only local paths work. Mount the storage as a "
            "folder, or use a local path and copy the file from or to there."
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


@contextlib.contextmanager
def atomic_write(path: StrPath, *, replace: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the place and the mode of `path` once it is whole on the disk.

    Without `replace`, it is a `FileExistsError` if `path` is taken by then.
    """
    target = Path(os.path.realpath(local_path(path)))  # Write through a link, as `open` does.
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "cannot write a file over a folder", str(path))
    make_folders(target.parent)
    temporary = temporary_beside(target)
    try:
        with _folder_lock(target.parent, exclusive=False):
            # Unlike the tempfile module, `open` honours the umask.
            with open(temporary, "xb") as file:
                _copy_mode(target, temporary)
                yield file
                file.flush()
                os.fsync(file.fileno())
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


def temporary_beside(path: Path) -> Path:
    # The name is cut so that a long one stays within the file system's limit.
    return path.with_name(f".{path.name[:60]}.{secrets.token_hex(4)}.tmp")


def temporary_of(path: Path) -> str | None:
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
