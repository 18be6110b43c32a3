"""An unpickler that never imports, calls or changes anything outside the file's own data.

It extends pickle's Python implementation. The C one lets only `find_class` be replaced, allocates
whatever a length or a memo index asks for, and calls the methods of whatever is on its stack.
"""

import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from functrain.interop.files import allowed, limits, originals
from functrain.interop.files.limits import BadFile, Budget, check_keys, cut_off
from functrain.interop.files.placeholder import Global, PickledCall, Placeholder, call_of
from functrain.interop.files.tensors import DTYPES, Array, StorageId

_BYTES_PER_OBJECT = 256
_MAX_NAME = 1_000
_NEVER_WRITTEN = b"".join(
    [
        *(pickle.INST, pickle.OBJ, pickle.STRING),
        *(pickle.EXT1, pickle.EXT2, pickle.EXT4),
        *(pickle.NEXT_BUFFER, pickle.READONLY_BUFFER),
    ]
)


class Cursor:
    """Reads a buffer from the front. Lengths are checked before anything is allocated."""

    def __init__(self, data: memoryview, budget: Budget) -> None:
        self.data, self.budget, self.position = data, budget, 0

    def take(self, size: int) -> memoryview:
        start, left = self.position, len(self.data) - self.position
        if not 0 <= size <= left:
            raise cut_off(f"{size:,} bytes are declared where {left:,} are left")
        self.position += size
        return self.data[start : self.position]

    def read(self, size: int) -> bytes:
        view = self.take(size)
        self.budget.charge(size + limits.BYTES_PER_READ, "its pickle")
        return bytes(view)

    def readline(self) -> bytes:
        newline = limits.NEWLINE.search(self.data, self.position)
        if newline is None:
            raise cut_off("a line of its pickle has no end")
        return self.read(newline.end() - self.position)


class _Memo(dict[int, Any]):
    """Remembers where unfinished numpy values are kept, to replace them once they are whole."""

    def __init__(self) -> None:
        super().__init__()
        self.unfinished: dict[Placeholder, int] = {}

    def __setitem__(self, index: int, value: Any) -> None:
        if isinstance(value, Placeholder) and value.name in allowed.AWAITING_STATE:
            self.unfinished[value] = index
        super().__setitem__(index, value)


class Unpickler(pickle._Unpickler):
    """Reads one pickle. `unknown` collects the names that became placeholders.

    A dry run only visits the storages: every call gives a placeholder. With
    `remember_classes`, values come in the classes of `originals`.
    """

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(
        self,
        cursor: Cursor,
        storage: Callable[[StorageId], Array],
        *,
        dry_run: bool = False,
        remember_classes: bool = False,
    ) -> None:
        super().__init__(cursor, encoding="latin1")
        self._cursor, self._budget, self._storage = cursor, cursor.budget, storage
        self._dry_run, self._remember_classes = dry_run, remember_classes
        self.memo = _Memo()
        self.unknown: set[str] = set()

    def load(self) -> Any:
        limits.check_instructions(self._cursor.data[self._cursor.position :], self._budget)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        self._budget.charge(_BYTES_PER_OBJECT + len(module) + len(name), "its pickle")
        if module == "torch" and name in DTYPES:
            return originals.torch_dtype(name) if self._remember_classes else DTYPES[name]
        full_name = allowed.modern_name(f"{module}.{name}")
        if not full_name.isprintable() or len(full_name) > _MAX_NAME:
            raise BadFile("it names a class that cannot exist")
        if not allowed.is_allowed(full_name):
            self.unknown.add(full_name)
        named = Placeholder(full_name)
        named._origin = Global(module, name)
        return named

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case (str("module"), Placeholder() as cls, *_):  # old files keep a module's source
                return cls
        self._budget.charge(_BYTES_PER_OBJECT, "its pickle")
        return self._storage(StorageId.parse(pid))

    def _call(self, opcode: bytes) -> None:
        args, function = self.stack.pop(), self.stack.pop()
        self._budget.charge(_BYTES_PER_OBJECT, "its pickle")
        if self._dry_run:
            self.stack.append(Placeholder("anything"))
            return
        rebuilt = allowed.call(self._budget, function, args)
        if isinstance(rebuilt, Placeholder):
            if rebuilt._origin is None:  # else the call only handed on one of its arguments
                rebuilt._origin = PickledCall(
                    function, opcode, None if rebuilt.args is args else args
                )
            if rebuilt.name not in allowed.AWAITING_STATE:
                self.unknown.add(rebuilt.name)
        elif self._remember_classes:
            rebuilt = originals.remembering(rebuilt, call_of(function, *args, opcode=opcode))
        self.stack.append(rebuilt)

    def _call_with_keywords(self) -> None:
        kwargs = self.stack.pop()
        self._call(pickle.NEWOBJ_EX)
        if not (isinstance(kwargs, dict) and isinstance(self.stack[-1], Placeholder)):
            raise BadFile("it passes keywords to something that takes none")
        self.stack[-1].kwargs = kwargs

    def _build(self) -> None:
        state, target = self.stack.pop(), self.stack.pop()
        rebuilt = allowed.with_state(self._budget, target, state)
        if self._remember_classes and rebuilt is not target:
            rebuilt = originals.remembering(rebuilt, target)
        if isinstance(rebuilt, Placeholder):
            self.unknown.add(rebuilt.name)
        elif rebuilt is not target and target in self.memo.unfinished:
            self.memo[self.memo.unfinished.pop(target)] = rebuilt
        self.stack.append(rebuilt)

    def _top(self, kind: type, part: str) -> Any:
        top = self.stack[-1]
        if isinstance(top, Placeholder):
            return getattr(top, part)
        if not isinstance(top, kind):
            raise BadFile(f"it uses a {type(top).__name__} as a {kind.__name__}")
        return top

    def _extend(self, elements: list[Any]) -> None:
        self._top(list, "elements").extend(elements)

    def _update(self, flat: list[Any]) -> None:
        check_keys(flat[::2], self._budget)
        target = self._top(dict, "items")
        for key, value in zip(flat[::2], flat[1::2], strict=True):
            target[key] = value

    def _dict(self) -> None:
        flat = self.pop_mark()
        self.stack.append({})
        self._update(flat)

    def _members(self) -> list[Any]:
        members = self.pop_mark()
        check_keys(members, self._budget)
        return members

    def _add_members(self) -> None:
        members = self._members()
        if not isinstance(self.stack[-1], set):
            raise BadFile(f"it uses a {type(self.stack[-1]).__name__} as a set")
        self.stack[-1].update(members)

    def _empty_set(self) -> None:
        self._budget.charge(_BYTES_PER_OBJECT, "its pickle")
        self.stack.append(set())

    def _frozenset(self) -> None:
        members = self._members()  # first, as this puts another list in self.stack
        self.stack.append(frozenset(members))

    def _bytearray(self) -> None:
        self.stack.append(bytearray(self._cursor.read(self._length())))

    def _length(self) -> int:
        return int.from_bytes(self._cursor.read(8), "little")

    def _refuse_reference_in_text(self) -> None:
        raise BadFile(
            "it was saved with pickle protocol 0, which garbles the references to tensors, so "
            "torch.load cannot read it either. Save it again with the default protocol"
        )

    def _refuse(self) -> None:
        raise BadFile("its pickle has an instruction that torch.save does not write")

    dispatch[pickle.REDUCE[0]] = lambda self: self._call(pickle.REDUCE)
    dispatch[pickle.NEWOBJ[0]] = lambda self: self._call(pickle.NEWOBJ)
    dispatch[pickle.NEWOBJ_EX[0]] = _call_with_keywords
    dispatch[pickle.BUILD[0]] = _build
    dispatch[pickle.APPEND[0]] = lambda self: self._extend([self.stack.pop()])
    dispatch[pickle.APPENDS[0]] = lambda self: self._extend(self.pop_mark())
    dispatch[pickle.SETITEM[0]] = lambda self: self._update([self.stack.pop(-2), self.stack.pop()])
    dispatch[pickle.SETITEMS[0]] = lambda self: self._update(self.pop_mark())
    dispatch[pickle.EMPTY_SET[0]] = _empty_set
    dispatch[pickle.ADDITEMS[0]] = _add_members
    dispatch[pickle.FROZENSET[0]] = _frozenset
    dispatch[pickle.BYTEARRAY8[0]] = _bytearray
    dispatch[pickle.FRAME[0]] = _length  # frames only help buffering, and the file is mapped
    dispatch[pickle.DICT[0]] = _dict
    dispatch[pickle.PERSID[0]] = _refuse_reference_in_text
    dispatch.update(dict.fromkeys(_NEVER_WRITTEN, _refuse))
