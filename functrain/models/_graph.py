"""What a trace records: statements of JAX code, nested as the modules called each other.

Code is text, in which a token such as `_v12` stands for an array and `_s3` for a size.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

TOKEN = re.compile(r"\b_[vs]\d+\b")
FUNCTION = "_function"
"""In a statement that has a scope, this stands for the scope's function."""

Formula: TypeAlias = Any
"""A sympy expression in the sizes of the inputs."""
Path: TypeAlias = tuple[str | int, ...]


class Code(str):
    """Text that is already source, so it gets no quotes."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, repr=False)
class Size:
    """A number that depends on the sizes of the inputs."""

    token: str

    def __repr__(self) -> str:
        return self.token


@dataclass(frozen=True, repr=False)
class Value:
    """An array, as the table of operations sees it."""

    token: str
    shape: tuple[int | Size, ...]
    dtype: str
    """torch's name for it."""
    differentiable: bool = False
    """Whether a gradient can flow through it to a parameter or an input."""

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    def __repr__(self) -> str:
        return self.token


@dataclass(eq=False)
class Statement:
    """`targets = code`."""

    targets: list[str]
    code: str
    hint: str = "x"
    """A name for the result, if the user gave it none."""
    unpacks: bool = False
    """`code` gives a sequence, even of one."""
    stores: str | None = None
    """The buffer that takes the result."""
    scope: "Scope | None" = None
    """The function that `code` calls. What that needs from outside is added to the arguments."""
    checkpointed: bool = False
    in_float32: bool = False
    is_needless_draw: bool = False

    @property
    def has_effect(self) -> bool:
        """It must keep its place. A draw does even if it is unused, so that torch can follow."""
        draws = re.search(r"\bkeys\b", self.code) is not None and not self.is_needless_draw
        return draws or self.stores is not None


@dataclass(eq=False)
class Scope:
    """One call of a module, or of another function that gets its own in the source."""

    kind: str
    path: str | None
    """The module whose weights it can reach."""
    body: list[Statement] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)
    """What the user's code calls each token."""
    second_names: dict[str, str] = field(default_factory=dict)
    """As `residual` is after `residual = x`."""
    parameters: list[str] = field(default_factory=list)
    """Arguments that its caller gives first, used or not."""
    returns: str | None = None
    """Code for its result. Without it, the scope returns whatever is used later."""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def reach(self, name: str) -> str | None:
        """The name of a weight or module from here, if it is inside this module."""
        if self.path is None:
            return None
        if self.path in ("", name):
            return name.removeprefix(self.path)
        if name.startswith(f"{self.path}."):
            return name[len(self.path) + 1 :]
        return None

    def scopes(self) -> Iterator["Scope"]:
        for statement in self.body:
            if statement.scope is not None:
                yield from statement.scope.scopes()
        yield self


@dataclass(eq=False)
class Graph:
    """A module's forward pass in one mode."""

    root: Scope
    values: dict[str, Value] = field(default_factory=dict)
    sizes: dict[str, Formula] = field(default_factory=dict)
    weights: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For the token of a parameter or a buffer, its names."""
    hints: dict[str, str] = field(default_factory=dict)
    """For each token, the first name that the user's code had for it."""
    inputs: dict[Path, Value] = field(default_factory=dict)
    symbols: dict[Formula, tuple[Path, int]] = field(default_factory=dict)
    """The input and the axis that each free size was made for."""
    conditions: dict[Formula, str] = field(default_factory=dict)
    """What the trace took to be true of the sizes, and the line that asked."""

    def formula(self, size: int | Size) -> Formula:
        return self.sizes[size.token] if isinstance(size, Size) else size

    def formulas(self, token: str) -> list[Formula]:
        return [self.formula(size) for size in self.values[token].shape]


def dtype_code(name: str) -> Code:
    """Python's own types have 64 bits where JAX allows that, and otherwise 32."""
    plain = {"int64": "int", "float64": "float", "complex128": "complex", "bool": "bool"}
    return Code(plain.get(name, f"jnp.{name}"))


def literal(value: object) -> str:
    """Source for a number, a string, a token, or a nest of those."""
    if isinstance(value, tuple):
        return f"({''.join(f'{literal(item)}, ' for item in value)})"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{literal(k)}: {literal(v)}' for k, v in value.items())}}}"
    if isinstance(value, float):
        return float.__repr__(value).replace("inf", "np.inf").replace("nan", "np.nan")
    if isinstance(value, str) and not isinstance(value, Code):
        return str.__repr__(value).replace("_", r"\x5f")  # so that no text is taken for a token
    return repr(value)
