"""What an agent knows of its envs, and what it gets from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .errors import refusal, require


class Spaces(NamedTuple):
    observation_size: int
    action_size: int  # Choices of a discrete action, or dimensions of a continuous one.
    action_kind: str  # discrete, bounded or unbounded

    def checked(self, observations: Any, batched: bool = False) -> np.ndarray:
        """Observations as the networks take them: float32 (envs, observation_size)."""
        array = np.asarray(observations, np.float32)
        if array.shape[-1:] != (self.observation_size,) or (batched and array.ndim != 2):
            raise refusal(f"The agent takes observations of shape (envs, {self.observation_size}), not {array.shape}.")
        return array


def require_few_choices(count: int, what: str) -> None:
    fault = f"{what} has {count:,} choices, and the limit is 500,000: each is a unit of the network. Wrap the env."
    require(count <= 500_000, fault, "env_id")


class Transitions(NamedTuple):
    observations: Any
    actions: Any  # As the agent gave them: neither clipped nor rescaled.
    rewards: Any
    next_observations: Any  # At an episode's end, its final observation and never the next one's first.
    terminated: Any
    truncated: Any


def stack_steps(steps: Sequence[Any]) -> Any:
    """Named tuples of arrays (envs, ...) -> one such tuple, of arrays (steps, envs, ...)."""
    return type(steps[0])(*map(np.array, zip(*steps)))
