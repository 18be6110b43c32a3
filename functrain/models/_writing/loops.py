"""Calls of repeated layers, as a loop or a scan."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from functrain.models._graph import TOKEN


@dataclass(frozen=True)
class Call:
    """One call of a module's function."""

    function: str
    path: str
    takes_weights: bool
    arguments: tuple[str, ...]
    options: tuple[tuple[str, str], ...]
    """Keywords, and their code."""
    targets: tuple[str, ...]
    checkpointed: bool

    @property
    def operands(self) -> tuple[str, ...]:
        return (*self.arguments, *(code for _, code in self.options))

    def code(self, weights: str, operands: Sequence[str]) -> str:
        parts = [weights] * self.takes_weights + list(operands[: len(self.arguments)])
        for (name, _), code in zip(self.options, operands[len(self.arguments) :], strict=True):
            parts.append(f"{name}={code}")
        code = f"{self.function}({', '.join(parts)})"
        return f"jax.checkpoint(lambda: {code})()" if self.checkpointed else code


def assignment(targets: Sequence[str], code: str) -> str:
    return f"{', '.join(targets)} = {code}" if targets else code


class Loop:
    """Calls of one function on the layers `first`, `first + 1` and so on of one container."""

    def __init__(self, call: Call) -> None:
        self.calls = [call]
        self.container, _, number = call.path.rpartition(".")
        self.first = int(number) if number.isdecimal() else None
        self._carried: dict[int, int] = {}
        """For each operand that the layer before gives, which of its results that is."""

    def extend(self, call: Call) -> bool:
        """Add `call` if it is the next pass."""
        last = self.calls[-1]
        if self.first is None or (call.function, call.checkpointed) != (
            last.function,
            last.checkpointed,
        ):
            return False
        if call.path != f"{self.container}.{self.first + len(self.calls)}".lstrip("."):
            return False
        earlier = {target for other in self.calls[:-1] for target in other.targets}
        carried = {}
        for position, operand in enumerate(call.operands):
            if operand in last.targets:
                carried[position] = last.targets.index(operand)
        is_regular = len(self.calls) == 1 or carried == self._carried
        is_regular = is_regular and len(set(carried.values())) == len(carried)
        if not is_regular or not earlier.isdisjoint(call.operands):
            return False
        self._carried = carried
        self.calls.append(call)
        return True

    def varying(self) -> list[tuple[str, ...]]:
        """Each operand that is not carried and differs between the layers."""
        columns = enumerate(zip(*(call.operands for call in self.calls), strict=True))
        return [
            column for at, column in columns if at not in self._carried and len(set(column)) > 1
        ]

    def carries(self) -> list[tuple[str, str]]:
        """The first and the last token of each thing that is handed on."""
        first, last = self.calls[0], self.calls[-1]
        return [(first.operands[at], last.targets[result]) for at, result in self._carried.items()]

    def lines(self, weights: str, used: Collection[str], new_token: Callable[[str], str]) -> str:
        """`used` is what later code reads. `new_token` makes a variable like the given one."""
        assert self.first is not None
        first, last = self.calls[0], self.calls[-1]
        results = [
            token if at in self._carried.values() else new_token(token)
            for at, token in enumerate(last.targets)
        ]
        lists = {at: new_token("") for at in self._collected(used)}
        index = f"i - {self.first}" if self.first else "i"
        code = first.code(f"{weights}[i]", self._operands(results, "{}", index))
        span = f"{self.first}, " * bool(self.first) + f"{self.first + len(self.calls)}"
        lines = [f"{final} = {initial}" for initial, final in self.carries()]
        lines += [f"{token} = []" for token in lists.values()]
        lines += [f"for i in range({span}):", f"    {assignment(results, code)}"]
        lines += [f"    {token}.append({results[at]})" for at, token in lists.items()]
        return "\n".join(lines + self._taken_from(lists, used))

    def scan(self, weights: str, used: Collection[str], new_token: Callable[[str], str]) -> str:
        first, last = self.calls[0], self.calls[-1]
        results = [new_token(token) for token in last.targets]
        lists = {at: new_token("") for at in self._collected(used)}
        carried = _packed([results[at] for at in self._carried.values()])
        code = first.code("layer", self._operands(results, "jnp.stack({})", "i"))
        initial, final = (_packed([pair[side] for pair in self.carries()]) for side in (0, 1))
        keys = ", keys" if ("keys", "keys") in first.options else ""
        lines = [
            "def step(i, layer, carry, keys):",
            f"    {carried} = carry",
            f"    {assignment(results, code)}",
            f"    return {carried}, {_packed([results[at] for at in lists])}",
            f"{final}, {_packed(list(lists.values())) if lists else '_'} = "
            f"scan_layers(step, {weights}, {initial}{keys})",
        ]
        return "\n".join(lines + self._taken_from(lists, used))

    def _operands(self, results: list[str], collection: str, index: str) -> list[str]:
        operands = []
        for at, column in enumerate(zip(*(call.operands for call in self.calls), strict=True)):
            period = next(n for n in range(1, len(column) + 1) if column[n:] == column[:-n])
            if at in self._carried:
                operands.append(results[self._carried[at]])
            elif period == 1:
                operands.append(column[0])
            else:
                choices = collection.format(f"[{', '.join(column[:period])}]")
                repeats = f" % {period}" if period < len(column) else ""
                operands.append(f"{choices}[({index}){repeats}]")
        return operands

    def _collected(self, used: Collection[str]) -> list[int]:
        """The results that are needed after the loop, beyond the last of what is carried."""
        finals = {final for _, final in self.carries()}
        columns = enumerate(zip(*(call.targets for call in self.calls), strict=True))
        return [at for at, column in columns if any(t in used and t not in finals for t in column)]

    def _taken_from(self, lists: dict[int, str], used: Collection[str]) -> list[str]:
        finals = {final for _, final in self.carries()}
        lines = []
        for at, token in lists.items():
            for number, call in enumerate(self.calls):
                if call.targets[at] in used and call.targets[at] not in finals:
                    lines.append(f"{call.targets[at]} = {token}[{number}]")
        return lines


def _packed(tokens: list[str]) -> str:
    return tokens[0] if len(tokens) == 1 else f"({', '.join(tokens)})"


def is_array(code: str) -> bool:
    return code.startswith("_v") and TOKEN.fullmatch(code) is not None
