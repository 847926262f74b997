"""Between one env's own observations and actions, and the batches that an agent takes and gives."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from .actions import ActionMap
from .errors import require
from .observations import Flattener, chosen_keys, dict_keys
from .protocols import Args
from .script import Script
from .wrappers import mask_entries


def single_spaces(script: Script, args: Args, env: Any) -> Any:
    """Those of `env`, of a vector env, or else of the run's own env, under a vector env's names."""
    if env is None:
        backend: Any = args.env_backend.removesuffix("-async")
        with script.envs_class(dataclasses.replace(args, env_backend=backend), 1, "evaluation") as envs:
            env = envs.vector
    names = "observation_space", "action_space"
    spaces = {f"single_{name}": getattr(env, f"single_{name}", None) for name in names}
    if None in spaces.values():
        spaces = {f"single_{name}": getattr(env, name, None) for name in names}
    fault = f"`env` must have Gymnasium's observation_space and action_space, and {env!r:.100} doesn't."
    require(all(isinstance(space, gym.Space) for space in spaces.values()), fault)
    return types.SimpleNamespace(**spaces)


class Translator:
    def __init__(self, script: Script, args: Args, env: Any) -> None:
        self.vector = single_spaces(script, args, env)
        self.legal = ActionMap(self.vector.single_action_space)
        self.encoder = getattr(args, "encoder", "mlp")
        self.seen = self.vector.single_observation_space  # What the networks get, apart from a mask.
        masked = getattr(args, "action_mask", False)
        keys = chosen_keys(self.seen, getattr(args, "obs_keys", ()))
        if dict_keys(self.seen):
            self.seen = gym.spaces.Dict([(key, self.seen[key]) for key in keys if key != "action_mask" or not masked])
        self.flattener = Flattener(self.seen, self.legal, encoder=self.encoder)
        self.spaces = self.flattener.spaces
        if masked:
            self.take_masks()

    def take_masks(self) -> None:
        mask_space = gym.spaces.MultiBinary(sum(self.legal.choices) or self.legal.size)
        space = gym.spaces.Dict([("seen", self.seen), ("action_mask", mask_space)])
        self.flattener = Flattener(space, self.legal, masked=True, encoder=self.encoder)
        self.spaces = self.flattener.spaces

    def rows(self, observation: Any, mask: Any) -> np.ndarray:
        """A batch of one. With no mask, every action is legal."""
        if not self.spaces.masked:
            return self.flattener([observation])
        if dict_keys(self.seen) == ["observation"] and not isinstance(observation, Mapping):
            observation = {"observation": observation}  # The run's own env had its mask joined to it so.
        size = sum(self.legal.choices) or self.legal.size
        entries = np.ones(size, bool) if mask is None else mask_entries(mask, size)
        return self.flattener([{"seen": observation, "action_mask": entries}])

    def action(self, actions: np.ndarray) -> Any:
        return self.legal(actions)[0]
