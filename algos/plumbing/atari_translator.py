"""A policy's view of one game. Its agent takes the frames as they are."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from .atari import Spaces
from .errors import require
from .protocols import Args
from .script import Script
from .translators import single_spaces


class Translator:
    def __init__(self, script: Script, args: Args, env: Any) -> None:
        self.vector = single_spaces(script, args, env)
        shape = self.vector.single_observation_space.shape or ()
        actions = self.vector.single_action_space
        fault = f"This script plays stacks of frames with Discrete actions, but the env has {shape} and {actions}."
        require(len(shape) == 3 and isinstance(actions, gym.spaces.Discrete), fault)
        self.spaces = Spaces(shape, int(actions.n))

    def rows(self, observation: Any, mask: Any) -> np.ndarray:
        return np.asarray(observation)[None]

    def action(self, actions: np.ndarray) -> Any:
        return actions[0]
