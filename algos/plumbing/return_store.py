"""Keeps the observations and returns of several rollouts, for a later pass over them all."""

from __future__ import annotations

from typing import Any

import numpy as np

from .memory import require_memory
from .spaces import Spaces


class ReturnStore:
    """Room for `capacity` observations, each with its return. `flag` is the one to lower if they don't fit."""

    def __init__(self, capacity: int, spaces: Spaces, flag: str) -> None:
        row_bytes = spaces.observation_size * np.dtype(spaces.dtype).itemsize + 4
        require_memory(capacity * row_bytes, "Keeping the rollouts", flag)
        self.observations: np.ndarray = np.zeros((capacity, spaces.observation_size), spaces.dtype)
        self.returns = np.zeros(capacity, np.float32)
        self.count = 0

    @property
    def full(self) -> bool:
        return self.count == len(self.returns)

    def add(self, observations: np.ndarray, returns: np.ndarray) -> None:
        rows = slice(self.count, self.count + returns.size)
        self.observations[rows] = observations.reshape(-1, self.observations.shape[-1])
        self.returns[rows] = returns.ravel()
        self.count = rows.stop

    def clear(self) -> None:
        self.count = 0

    def state(self) -> dict[str, Any]:
        return {"observations": self.observations[: self.count], "returns": self.returns[: self.count]}

    def load(self, state: dict[str, Any]) -> None:
        self.clear()
        self.add(state["observations"], state["returns"])
