"""A policy's view of one env that is written in JAX, or of a Gymnasium env with the same spaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .errors import explaining
from .protocols import Args
from .script import Script


def part_record(space: Any, observation: Any, keys: tuple[str, ...] = ()) -> list[Any]:
    """The Gymnasium space that flattens as `flatten_parts` does: its class's name, and its arguments."""
    if isinstance(observation, Mapping):
        spaces = getattr(space, "spaces", dict.fromkeys(observation))
        return ["Dict", [[key, part_record(spaces[key], observation[key])] for key in sorted(keys or observation)]]
    if isinstance(observation, tuple):
        members = getattr(space, "spaces", [None] * len(observation))
        return ["Tuple", [part_record(*pair) for pair in zip(members, observation)]]
    if hasattr(space, "n"):
        return ["Discrete", int(space.n), 0]
    low = float(np.min(getattr(space, "low", -np.inf)))
    high = float(np.max(getattr(space, "high", np.inf)))
    return ["Box", low, high, observation.shape, "float32"]


def space_records(args: Args, envs: Any) -> list[Any]:
    """Of the observations and of the actions, as JSON, so that a run can be exported without its env."""
    observations = part_record(envs.env.observation_space, envs.example, args.obs_keys)
    actions = envs.env.actions
    if isinstance(actions, int):
        return [observations, ["Discrete", actions, 0]]
    return [observations, ["Box", actions.low.tolist(), actions.high.tolist(), actions.low.shape, "float32"]]


class Translator:
    def __init__(self, script: Script, args: Args, env: Any) -> None:
        self.envs = script.envs_class(args, 1, "evaluation", env=env)
        self.vector = self.envs.vector
        self.spaces = self.envs.spaces
        self.flatten = jax.jit(self.envs.flatten)
        self.legal = jax.jit(self.envs.legal)

    def rows(self, observation: Any, mask: Any) -> np.ndarray:
        with explaining("The observation doesn't fit the env's.", TypeError, ValueError, LookupError):
            return np.asarray(self.flatten(np.asarray(observation) if type(observation) is list else observation))[None]

    def action(self, actions: np.ndarray) -> Any:
        return np.asarray(self.legal(actions))[0]
