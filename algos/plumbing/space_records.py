"""An env's spaces as JSON, so that a run can be exported without its env."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from .observations import is_flattenable


def space_record(space: Any, each_bound: bool = False) -> list[Any]:
    """The class's name, and its arguments. Without `each_bound`, a Box has only the outermost of its bounds."""
    if isinstance(space, gym.spaces.Dict):
        return ["Dict", [[key, space_record(member)] for key, member in space.items()]]
    if isinstance(space, gym.spaces.Tuple):
        return ["Tuple", [space_record(member) for member in space]]
    if isinstance(space, gym.spaces.Discrete):
        return ["Discrete", int(space.n), int(space.start)]
    if isinstance(space, gym.spaces.MultiDiscrete):
        return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
    if isinstance(space, gym.spaces.MultiBinary):
        return ["MultiBinary", space.shape]
    if not is_flattenable(space):
        return ["Text"]
    box: Any = space if isinstance(space, gym.spaces.Box) else gym.spaces.flatten_space(space)
    bounds = (box.low, box.high) if each_bound or not box.low.size else (box.low.min(), box.high.max())
    return ["Box", *(bound.tolist() for bound in bounds), box.shape, np.dtype(box.dtype).name]


def space_records(args: Any, envs: Any) -> list[Any]:
    """Of the observations and of the actions."""
    return [space_record(envs.vector.single_observation_space), space_record(envs.vector.single_action_space, True)]
