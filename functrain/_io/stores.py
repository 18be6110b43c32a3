"""Objects in a bucket, through fsspec, behind the few methods of `pathlib.Path` that we use.

A store has no rename and no lock. But S3 and Cloud Storage show an object only once its upload
is completed, and can refuse to complete it if the name is taken. All else is built on those two.
"""

import contextlib
import errno
import fnmatch
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Literal, NamedTuple, Self, cast

from functrain._core.extras import require

SCHEMES = {"gs": "gs", "gcs": "gs", "s3": "s3", "s3a": "s3", "memory": "memory"}
RANGE_BYTES = 16 << 20
PART_BYTES = 32 << 20

_DRIVERS = {"gs": ("gcsfs", "gcs"), "s3": ("s3fs", "s3"), "memory": ("fsspec", "s3")}
_MOST_PARTS = 9000  # S3 takes 10,000
_READ_AHEAD_BYTES = 1 << 20


class StoreStat(NamedTuple):
    st_size: int
    version: str  # It changes when the object is replaced.


@dataclass(frozen=True, order=True, repr=False)
class StorePath:
    """The URL of an object, or of the objects whose names go on from it with a slash.

    Only an object that is known not to be there counts as absent. Whatever else goes wrong, such
    as a missing bucket or permission, is an `OSError` other than `FileNotFoundError`.
    """

    scheme: str
    key: PurePosixPath  # It starts with the bucket.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __truediv__(self, name: str) -> "StorePath":
        return StorePath(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @property
    def parent(self) -> "StorePath":
        return StorePath(self.scheme, self.key.parent)

    @property
    def parents(self) -> list["StorePath"]:
        return [StorePath(self.scheme, key) for key in self.key.parents]

    def relative_to(self, folder: os.PathLike[str]) -> PurePosixPath:
        return self.key.relative_to(os.fspath(folder).removeprefix(f"{self.scheme}://"))

    def resolve(self) -> Self:
        return self

    absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def exists(self) -> bool:
        return self._kind() is not None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def stat(self) -> StoreStat:
        with self._asking("read") as store:
            facts = store.info(str(self.key))
        version = facts.get("generation") or facts.get("ETag") or facts.get("created")
        return StoreStat(facts["size"], str(version))

    def iterdir(self) -> Iterator["StorePath"]:
        with self._asking("list") as store:
            return iter(self._below(store.ls(str(self.key), detail=False)))

    def glob(self, pattern: str) -> Iterator["StorePath"]:
        first, _, rest = pattern.partition("/")
        for path in self.iterdir() if self.is_dir() else ():
            if fnmatch.fnmatchcase(path.name, first):
                yield from path.glob(rest) if rest else [path]

    def objects(self) -> list["StorePath"]:
        """All that lie in this folder, at any depth."""
        with contextlib.suppress(FileNotFoundError), self._asking("list") as store:
            # Some tools stand an empty object, whose name ends in a slash, for each folder.
            return self._below([key for key in store.find(str(self.key)) if key[-1] != "/"])
        return []

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        """A file that fetches the ranges that are read from it."""
        with self._asking("read") as store:
            if self.scheme == "memory":  # Its readers would all share one position.
                return io.BytesIO(store.cat_file(str(self.key)))
            file = store.open(str(self.key), mode, cache_type="none")
        return io.BufferedReader(_Download(self, file), _READ_AHEAD_BYTES)

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    @contextlib.contextmanager
    def upload(
        self, *, replace: bool, size: int, last_check: Callable[[], object]
    ) -> Iterator[BinaryIO]:
        """A file to write from start to end. See `files.atomic_write`."""
        if self.is_dir():
            raise IsADirectoryError(errno.EISDIR, "cannot write a file over a folder", str(self))
        if self.scheme == "memory":  # Its driver would show the object as soon as it is opened.
            buffer = io.BytesIO()
            yield cast(BinaryIO, _Upload(self, buffer))
            last_check()
            with self._writing(replace) as store:
                mode = "overwrite" if replace else "create"
                store.pipe_file(str(self.key), buffer.getvalue(), mode=mode)
            return
        with self._writing(replace) as store:
            # With autocommit, the driver would complete the upload of a write that has failed.
            file = store.open(
                str(self.key),
                "wb" if replace else "xb",
                block_size=max(PART_BYTES, size // _MOST_PARTS),
                autocommit=False,
            )
        try:
            yield cast(BinaryIO, _Upload(self, file, replace))
            with self._writing(replace):
                file.close()
            last_check()
            with self._writing(replace):
                file.commit()
        except BaseException:
            file.closed = True  # or the driver goes on uploading when the file is collected
            with contextlib.suppress(Exception):  # The store may be out of reach.
                file.discard()
            raise

    def copy_to(self, target: "StorePath") -> None:
        """Within the store, so that no byte passes through this machine."""
        with self._asking("copy") as store:
            store.cp_file(str(self.key), str(target.key))

    def unlink(self, missing_ok: Literal[True]) -> None:
        with contextlib.suppress(FileNotFoundError), self._asking("delete") as store:
            store.rm_file(str(self.key))

    def _kind(self) -> str | None:
        # A driver's own `exists` and `isdir` answer "no" when they could not ask.
        with contextlib.suppress(FileNotFoundError), self._asking("look for") as store:
            return str(store.info(str(self.key))["type"])
        return None

    def _below(self, keys: list[str]) -> list["StorePath"]:
        paths = {StorePath(self.scheme, PurePosixPath(key.strip("/"))) for key in keys}
        return sorted(paths - {self})

    @contextlib.contextmanager
    def _asking(self, action: str) -> Iterator[Any]:
        """fsspec's file system. Whatever it raises becomes one line that names the URL."""
        require(*_DRIVERS[self.scheme])
        try:
            # A cached listing would hide what other writers have done since.
            store = require("fsspec", "s3").filesystem(self.scheme, use_listings_cache=False)
            try:
                yield store
            except FileNotFoundError:
                self._check_bucket(store)
                raise
        except FileNotFoundError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self)) from None
        except PermissionError as error:
            raise PermissionError(f"no permission to {action} {self}: {_line(error)}") from error
        except Exception as error:  # A driver's `ValueError` would pass for a damaged file.
            raise OSError(f"cannot {action} {self}: {_line(error)}") from error

    @contextlib.contextmanager
    def _writing(self, replace: bool) -> Iterator[Any]:
        try:
            with self._asking("write") as store:
                yield store
        except OSError as error:
            # Each store has its own words for a name that is taken.
            is_taken = False
            with contextlib.suppress(OSError):
                is_taken = not replace and self.exists()
            if is_taken:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(self)) from error
            raise

    def _check_bucket(self, store: Any) -> None:
        if self.scheme == "memory":
            return
        bucket = self.key.parts[0]
        try:
            store.info(bucket)
        except FileNotFoundError:
            raise OSError(f"there is no bucket {bucket!r}") from None
        except PermissionError:
            pass  # It is there, and we may see only a part of it.


class _Download(io.RawIOBase):
    def __init__(self, path: StorePath, file: Any) -> None:
        self._path, self._file = path, file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self._file.size + offset < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start")  # as zipfile expects
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._path._asking("read"):
            data = self._file.read(min(len(buffer), RANGE_BYTES))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        with self._path._asking("read"):
            return bytes(self._file.read())


class _Upload(io.RawIOBase):
    def __init__(self, path: StorePath, file: Any, replace: bool = True) -> None:
        self._path, self._file, self._replace = path, file, replace

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return int(self._file.tell())

    def write(self, data: Any) -> int:
        with self._path._writing(self._replace):
            return int(self._file.write(data))


def _line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
