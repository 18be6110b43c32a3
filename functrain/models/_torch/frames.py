"""Where in the user's code something happens."""

import ast
import functools
import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules", "")
_CHECKING_PARTS = (os.path.join(_TORCH, "nn", ""), os.path.join(_TORCH, "distributions", ""))
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__)


def is_users(filename: str) -> bool:
    if filename.startswith((_TORCH, _OURS, "<frozen")) or f"{os.sep}sympy{os.sep}" in filename:
        return False
    return os.path.dirname(filename) != _STANDARD


def _is_layers(filename: str) -> bool:
    return filename.startswith(_LAYERS) and not filename.endswith("module.py")


def model_frame() -> FrameType | None:
    """The innermost frame of the user's code or of one of torch's layers."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_run_forward":
        if is_users(frame.f_code.co_filename) or _is_layers(frame.f_code.co_filename):
            return frame
        frame = frame.f_back
    return None


def variables_of(frame: FrameType) -> list[tuple[str, object]]:
    """Its own come last, after those of the `forward` and the other functions that led to it."""
    variables: list[tuple[str, object]] = []
    for caller, _ in traceback.walk_stack(frame):
        if caller.f_code.co_name in ("_call_impl", "_run_forward"):
            break
        if caller is frame or is_users(caller.f_code.co_filename):
            variables[:0] = caller.f_locals.items()
    return variables


def _line(innermost_first: Iterable[tuple[FrameType, int]]) -> str:
    places = []
    for frame, number in innermost_first:
        if frame.f_code.co_name in ("_run_forward", "set_mode"):
            break
        places.append((frame.f_code.co_filename, number))
    for is_wanted in (is_users, _is_layers):
        for filename, number in places:
            if is_wanted(filename):
                return f"{filename}:{number}: {linecache.getline(filename, number).strip()}"
    return "the module's forward"


def current_line() -> str:
    return _line(traceback.walk_stack(sys._getframe()))


def line_of(error: BaseException) -> str:
    return _line(reversed(list(traceback.walk_tb(error.__traceback__))))


def answer_that_does_not_raise() -> bool | None:
    """What a tensor must be for the statement that asks to pass, if it is just a check.

    That is an `assert`, or an `if` that only raises. With valid inputs, it does nothing.
    """
    for frame, number in traceback.walk_stack(sys._getframe()):
        filename = frame.f_code.co_filename
        if is_users(filename) or filename.startswith(_CHECKING_PARTS):
            return _passing_answer(filename, number)
    return None


def _passing_answer(filename: str, number: int) -> bool | None:
    for node in ast.walk(_parsed("".join(linecache.getlines(filename)))):
        if not isinstance(node, ast.If | ast.Assert):
            continue
        if not node.test.lineno <= number <= (node.test.end_lineno or 0):
            continue
        if isinstance(node, ast.If) and not isinstance(node.body[0], ast.Raise):
            return None
        parts = node.test.values if isinstance(node.test, ast.BoolOp) else [node.test]
        is_negated = isinstance(parts[-1], ast.UnaryOp) and isinstance(parts[-1].op, ast.Not)
        return isinstance(node, ast.Assert) != is_negated
    return None


@functools.lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    return ast.parse(text)
