"""The envs of the scripts that play only Atari. Their agents see stacks of frames, and not flat rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .errors import refusal
from .games import Games
from .protocols import Args
from .streams import derive_seeds


class Spaces(NamedTuple):
    observation_shape: tuple[int, ...]  # (stack, height, width), in uint8.
    action_size: int

    def checked(self, observations: Any) -> np.ndarray:
        array = np.asarray(observations)
        if array.shape[1:] != self.observation_shape:
            raise refusal(f"The agent takes a batch of frames of shape {self.observation_shape}, not {array.shape}.")
        return array


class Envs(Games):
    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__(args, derive_seeds(args.seed, stream, count), max_steps)
        self.spaces = Spaces(self.vector.single_observation_space.shape, int(self.vector.single_action_space.n))
