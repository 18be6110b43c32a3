"""A count of a pickle's instructions, to refuse one that is past the limits before it is built.

Stepping over an instruction is many times faster than running it, and allocates nothing.
"""

import pickle
import pickletools
import re

from functrain.interop.files import limits

BYTES_PER_READ = 64  # about what one opcode or one argument leaves in memory
NEWLINE = re.compile(b"\n")

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
# How many bytes hold the length of an argument whose size is not fixed.
_LENGTH_SIZES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
_BATCH = 100_000  # instructions between two checks


def check(data: memoryview, budget: limits.Budget) -> None:
    """Raise if the pickle that `data` starts with has too many values or instructions.

    A malformed one passes, since the unpickler can say better what is wrong with it.
    """
    if len(data) <= min(limits.MAX_ENTRIES, budget.left // BYTES_PER_READ):
        return  # too short to hold that many
    sizes, adds_value = _FIXED_SIZES, _ADDS_VALUE  # local names, for the loop's speed
    position, values, instructions = 0, 0, 0
    try:
        while True:
            for _ in range(_BATCH):
                code = data[position]
                values += adds_value[code]
                position += sizes[code] or _variable_size(data, position)
            instructions += _BATCH
            if values > limits.MAX_ENTRIES:
                raise limits.too_many_entries()
            if instructions * BYTES_PER_READ > budget.left:
                raise budget.exceeded("its pickle")
    except (LookupError, EOFError):
        return


def _variable_size(data: memoryview, position: int) -> int:
    argument = _OPCODES[data[position]].arg
    if argument is None:  # STOP
        raise EOFError
    start = position + 1
    if argument.n in _LENGTH_SIZES:
        size = _LENGTH_SIZES[argument.n]
        return 1 + size + int.from_bytes(data[start : start + size], "little")
    for _ in range(2 if argument.name == "stringnl_noescape_pair" else 1):
        newline = NEWLINE.search(data, start)
        if newline is None:
            raise EOFError
        start = newline.end()
    return start - position


def _fixed_size(code: int) -> int:
    """The length of the instruction, or 0 if it takes a closer look."""
    if code not in _OPCODES or code == pickle.STOP[0]:
        return 0
    argument = _OPCODES[code].arg
    if argument is None:
        return 1
    return 1 + argument.n if argument.n >= 0 else 0


def _adds_value(code: int) -> int:
    if code not in _OPCODES or code == pickle.MARK[0]:
        return 0
    return int(len(_OPCODES[code].stack_after) > len(_OPCODES[code].stack_before))


_FIXED_SIZES = [_fixed_size(code) for code in range(256)]
_ADDS_VALUE = [_adds_value(code) for code in range(256)]
