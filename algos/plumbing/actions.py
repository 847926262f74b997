"""Turns an agent's actions into the env's."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from .errors import all_finite, require
from .spaces import require_few_choices


def real_bounds(space: Any) -> np.ndarray:
    """Which dimensions have both bounds. Envs also write "none" as their dtype's largest number, or as 1e20."""
    endless = min(1e18, float(np.finfo(space.dtype).max))
    return (space.low > -endless) & (space.high < endless)


class ActionMap:
    """Agents count choices from 0, and act within [-1, 1] wherever the env has bounds."""

    def __init__(self, space: Any) -> None:
        self.space = space
        self.kind = "other"
        self.size = 0
        self.choices: tuple[int, ...] = ()
        if isinstance(space, gym.spaces.Discrete):
            self.kind = "discrete"
            self.size = int(space.n)
            self.start = space.start
        elif isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
            bounded = real_bounds(space)  # Any other dimension is passed on as it is.
            self.kind = "bounded" if bounded.all() else "unbounded"
            self.size = space.low.size
            low = np.where(bounded, space.low, -1)
            high = np.where(bounded, space.high, 1)
            self.center = high / 2 + low / 2
            self.scale = high / 2 - low / 2
        elif isinstance(space, gym.spaces.Box):  # As Python's own integers, the differences can't overflow.
            self.set_choices(space.high.astype(object) - space.low.astype(object) + 1, space.low)
        elif isinstance(space, gym.spaces.MultiDiscrete):
            self.set_choices(space.nvec, space.start)
        elif isinstance(space, gym.spaces.MultiBinary):
            self.set_choices(np.full(space.shape, 2), 0)
        if "discrete" in self.kind:
            require_few_choices(self.size, "The env's action")

    def set_choices(self, counts: Any, start: Any) -> None:
        self.kind = "multi_discrete"
        self.choices = tuple(map(int, np.ravel(counts)))
        self.size = len(self.choices) * max(self.choices)
        self.start = start

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        space = self.space
        if self.kind == "discrete":
            return (actions + self.start).astype(space.dtype)
        actions = actions.reshape(len(actions), *space.shape)
        if self.kind == "multi_discrete":
            return (actions + self.start).astype(space.dtype)
        require(all_finite(actions), "An action is not finite. Try a lower learning rate.")
        return (self.center + self.scale * actions).clip(space.low, space.high).astype(space.dtype)
