"""Wrappers that the shipped suites name in `env-wrappers`."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class KeepEntries(gym.ObservationWrapper):
    """Shows only these entries of a vector. With 0 and 2, CartPole hides its velocities, and so needs a memory."""

    def __init__(self, env: Any, indices: Sequence[int]) -> None:
        super().__init__(env)
        self.indices = np.array(indices)
        space = env.observation_space
        self.observation_space = gym.spaces.Box(space.low[self.indices], space.high[self.indices], dtype=space.dtype)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.indices]


class EndAtTimeLimit(gym.Wrapper):
    """Reports a time limit as a true ending, which is how CleanRL's PPO takes it."""

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info
