"""What a trace would bake in with no word: Python's draws, numpy's, and counters."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any
from unittest import mock

import numpy as np

from functrain.models._torch import frames
from functrain.models._torch.state import Module
from functrain.models._torch.tape import Tape

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_DRAW_WITH_TORCH = "Draw with torch, such as torch.rand(()), or pass the number in as an input."


def _state(generator: Any) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class Generators:
    """Those that the module can reach: the global ones, its own, and its files'."""

    def __init__(self, module: Module) -> None:
        namespaces = {}
        for part in module.modules():
            for namespace in (vars(part), getattr(part.forward, "__globals__", {})):
                namespaces[id(namespace)] = namespace
        candidates = [vars(random)["_inst"], vars(np.random.mtrand)["_rand"]]
        for namespace in namespaces.values():
            candidates += namespace.values()
        self._states = {}
        for candidate in candidates:
            if (
                issubclass(type(candidate), _GENERATORS)
                and type(candidate) is not random.SystemRandom
            ):
                self._states[candidate] = _state(candidate)

    def rewind(self) -> bool:
        """Put back each that has drawn, and say whether any had."""
        has_drawn = False
        for generator, state in self._states.items():
            try:
                np.testing.assert_equal(_flat(_state(generator)), _flat(state))
            except AssertionError:
                _set_state(generator, state)
                has_drawn = True
        return has_drawn


def _flat(state: Any) -> Any:
    return np.array(state[1]) if isinstance(state, tuple) else state


@contextlib.contextmanager
def watching_lines(generators: Generators, tape: Tape) -> Iterator[None]:
    """Find the line that draws. It is slow, so it runs only once a draw is known of."""
    last_line = ""

    def on_event(frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        nonlocal last_line
        if not frames.is_users(frame.f_code.co_filename):
            return None
        if generators.rewind() and not tape.problems:
            problem = "A draw from Python's or numpy's generator would be the same at every step"
            tape.problems[f"{problem}\n    {last_line}\n    {_DRAW_WITH_TORCH}"] = None
        last_line = frames.current_line()
        return on_event

    before = sys.gettrace()
    sys.settrace(on_event)
    try:
        yield
    finally:
        sys.settrace(before)


@contextlib.contextmanager
def watching_entropy(tape: Tape) -> Iterator[None]:
    """A generator that is made without a seed asks the system for one."""
    urandom = vars(random)["_urandom"]

    def on_draw(count: int) -> Any:
        tape.refuse(
            "A draw from the system's randomness would be the same at every step", _DRAW_WITH_TORCH
        )
        return urandom(count)

    with mock.patch.object(random, "_urandom", on_draw):
        yield


def numbers_of(module: Module) -> dict[str, bool | int | float]:
    numbers = {}
    for path, part in module.named_modules():
        for key, value in vars(part).items():
            if isinstance(value, bool | int | float) and value == value:
                numbers[f"{path}.{key}" if path else key] = value
    return numbers


def refuse_counters(before: dict[str, bool | int | float], module: Module, tape: Tape) -> None:
    for name, value in numbers_of(module).items():
        if before.get(name, value) != value:
            problem = f"The forward pass changes `{name}`, from {before[name]} to {value}"
            way_out = (
                "Keep it in a buffer. If only the first call sets it, call the module once first."
            )
            tape.problems[f"{problem}, which would stay as it is now\n    {way_out}"] = None
