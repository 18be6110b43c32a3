"""A rule whose rate is a `Plateau`, which the optimizer's state then holds."""

import copy
import dataclasses
from typing import Any

import jax

from functrain._core import placement
from functrain._core.leaves import Leaves, is_box, unbox
from functrain._core.types import Arrays
from functrain.optim.stages.driver import Driver
from functrain.optim.stages.stage import Call, Child, Wrapper
from functrain.optim.stages.states import PlateauState
from functrain.schedules import Plateau


class OnPlateau(Wrapper):
    """Its child is the rule at the plateau's current rate, so whoever walks it sees that rate."""

    state_type = PlateauState

    def __init__(self, driver: Driver, plateau: Plateau) -> None:
        super().__init__(driver)
        self.driver, self.plateau = driver, plateau

    def init(self, params: Leaves) -> PlateauState:
        return PlateauState(jax.tree.map(placement.copy, self.plateau), self.driver.init(params))

    def children(self, state: Any, params: Leaves) -> list[Child]:
        inner_state = self._inner_state(state)
        return [Child("", self._at_rate(state), inner_state, params)]

    def step(self, grads: Arrays, state: Any, params: Leaves, call: Call) -> tuple[Arrays, Any]:
        (child,) = self.children(state, params)
        moved, inner = child.stage.step(grads, child.state, params, call)
        return moved, state._replace(inner=inner)

    def rates(self, state: Any) -> dict[str, jax.Array]:
        return self._at_rate(state).rates(self._inner_state(state))

    def _at_rate(self, state: PlateauState) -> Driver:
        rate = jax.tree.map(unbox, state.plateau.lr, is_leaf=is_box)
        if isinstance(rate, jax.ShapeDtypeStruct):  # `describe` has a state without values
            return self.driver
        driver, rule = copy.copy(self.driver), self.driver.rule
        driver.rule = dataclasses.replace(rule, options={**rule.options, "lr": rate})
        return driver

    def __repr__(self) -> str:
        return f"{self.driver!r} on {self.plateau!r}"
