"""What a compiled program consists of, read from its optimized HLO."""

import re
from collections import Counter
from dataclasses import dataclass

_COLLECTIVES = re.compile(r"all-|collective-|reduce-scatter|ragged-all-to-all|send|recv")
_CONTROL_FLOW = {"call", "conditional", "while"}
_BOOKKEEPING = {
    *("add-dependency", "after-all", "bitcast", "constant"),
    *("get-tuple-element", "opt-barrier", "parameter", "tuple"),
}
_COMPUTATION = re.compile(r"^(ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%\S+ = .*? ([a-z][a-z-]*)\((.*)$", re.MULTILINE)


@dataclass(frozen=True)
class Census:
    """Counts are of places in the program, so a loop's body counts once. Bytes are per chip."""

    kernels: int
    conditionals: int
    loops: int
    collectives: Counter
    argument_bytes: int
    output_bytes: int
    reused_bytes: int
    temporary_bytes: int

    @property
    def total_bytes(self):
        return self.argument_bytes + self.output_bytes - self.reused_bytes + self.temporary_bytes


def census(compiled):
    """Kernels are fusions, copies, library calls, collectives and unfused operations."""
    found = _COMPUTATION.findall(compiled.as_text())
    bodies = {name: _INSTRUCTION.findall(body) for _, name, body in found}
    (entry,) = (name for is_entry, name, _ in found if is_entry)
    # A collective may hide inside a fusion, so look for those in every computation.
    everywhere = Counter(_operation(opcode) for body in bodies.values() for opcode, _ in body)
    memory = compiled.memory_analysis()
    return Census(
        kernels=_kernels(bodies, entry),
        conditionals=everywhere["conditional"],
        loops=everywhere["while"],
        collectives=Counter({op: n for op, n in everywhere.items() if _COLLECTIVES.match(op)}),
        argument_bytes=memory.argument_size_in_bytes,
        output_bytes=memory.output_size_in_bytes,
        reused_bytes=memory.alias_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
    )


def _operation(opcode):
    """An asynchronous pair counts once, at its start."""
    return "tuple" if opcode.endswith("-done") else opcode.removesuffix("-start")


def _kernels(bodies, name):
    count = 0
    for opcode, rest in bodies[name]:
        if opcode in _CONTROL_FLOW:
            called = set(re.findall(r"%[\w.-]+", rest)) & bodies.keys()
            count += sum(_kernels(bodies, callee) for callee in called)
        elif _operation(opcode) not in _BOOKKEEPING:
            count += 1
    return count
