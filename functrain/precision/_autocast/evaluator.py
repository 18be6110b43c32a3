"""The contract between the interpreter and the operations that hold programs of their own."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from functrain.precision._autocast.values import Role, Value


class Rewritten(NamedTuple):
    jaxpr: ClosedJaxpr
    roles: list[Role]
    """Of its outputs."""


class Evaluator(abc.ABC):
    """What an operation that holds a program asks of the interpreter."""

    dtype: np.dtype[Any]

    @abc.abstractmethod
    def run(self, jaxpr: ClosedJaxpr | Jaxpr, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of `jaxpr` under autocast."""

    @abc.abstractmethod
    def rewrite(
        self,
        jaxpr: ClosedJaxpr | Jaxpr,
        inputs: Sequence[Role],
        outputs: Sequence[Role] | None = None,
    ) -> Rewritten:
        """`run` as a new jaxpr, for inputs in these roles. Its results are cast to `outputs`."""


Handler = Callable[[Evaluator, JaxprEqn, list[Value]], list[Value]]
