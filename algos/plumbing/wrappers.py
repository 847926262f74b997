"""--env-wrappers, --obs-keys and --action-mask, for one Gymnasium env."""

from __future__ import annotations

import inspect
import json
import pkgutil
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from .actions import ActionMap
from .errors import explaining, refusal, require
from .observations import chosen_keys, dict_keys


def apply_wrapper(env: gym.Env, spec: str) -> gym.Env:
    name, _, text = spec.partition("=")
    fault = f"""--env-wrappers has {spec}, but takes module:Name or module:Name={{"key": 1}}."""
    with explaining(fault, ImportError, AttributeError, ValueError, TypeError, flags=("env_wrappers",)):
        wrapper = pkgutil.resolve_name(name)
        # JSON has no tuples, which Gymnasium's own wrappers insist on for shapes.
        options = {
            key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(text or "{}").items()
        }
        inspect.signature(wrapper).bind(env, **options)
    wrapped = wrapper(env, **options)
    require(isinstance(wrapped, gym.Env), f"--env-wrappers has {name}, which gives no Gymnasium env.", "env_wrappers")
    return wrapped


class OwnRewards(gym.Wrapper):
    """Lies beneath a user's wrappers, which may change rewards, repeat actions, or skip a reset."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.untold: Any = 0.0  # The rewards since the last look.
        self.resets = 0

    def reset(self, **options: Any) -> Any:
        self.untold = 0.0
        self.resets += 1
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        outcome = self.env.step(action)
        self.untold = self.untold + np.asarray(outcome[1], float)
        return outcome


class WrappedEnv(gym.Wrapper):
    """An env in a user's wrappers. Its info says what the env itself paid, and whether a reset reached it."""

    def __init__(self, env: gym.Env, specs: Sequence[str]) -> None:
        self.beneath = env = OwnRewards(env)
        for spec in specs:
            env = apply_wrapper(env, spec)
        super().__init__(env)

    def reset(self, **options: Any) -> Any:
        resets = self.beneath.resets
        observation, info = self.env.reset(**options)
        return observation, info | {"plainrl_goes_on": self.beneath.resets == resets}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # Where the env's own reward is a vector, only the wrappers can say what it comes to.
        own: Any = self.beneath.untold if np.size(self.beneath.untold) == 1 else reward
        self.beneath.untold = 0.0
        return observation, reward, terminated, truncated, info | {"plainrl_own_reward": np.ravel(own)[0]}


class ChosenKeys(gym.ObservationWrapper):
    """Drops the other parts before a vector env tries to batch them."""

    def __init__(self, env: Any, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = chosen_keys(env.observation_space, keys)
        self.observation_space = gym.spaces.Dict([(key, env.observation_space[key]) for key in self.keys])

    def observation(self, observation: Any) -> Any:
        return {key: observation[key] for key in self.keys}


def offers_mask(env: gym.Env, info: dict[str, Any]) -> bool:
    return "action_mask" in info or env.has_wrapper_attr("action_masks")


def mask_entries(given: Any, size: int) -> np.ndarray:
    """A mask as one row of booleans. It may be given in a piece for each part of the action."""
    mask = np.concatenate(given, axis=None) if isinstance(given, tuple | list) else np.ravel(given)
    fault = f"The action mask has {mask.size} entries, but needs one for each choice: {size}."
    require(mask.size == size, fault, "action_mask")
    return mask != 0


class MaskInObservation(gym.Wrapper):
    """Makes the mask of an env's info, or of its `action_masks()`, an entry of the observation."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        actions = ActionMap(env.action_space)
        require("discrete" in actions.kind, "--action-mask needs discrete actions.", "action_mask")
        self.size = sum(actions.choices) or actions.size
        space: Any = env.observation_space
        self.is_dict = bool(dict_keys(space))
        parts = list(space.items()) if self.is_dict else [("observation", space)]
        self.observation_space = gym.spaces.Dict([*parts, ("action_mask", gym.spaces.MultiBinary(self.size))])

    def mask(self, info: dict[str, Any]) -> np.ndarray:
        if not offers_mask(self.env, info):
            places = 'info["action_mask"] at every reset and step, an action_mask in its observation, or action_masks()'
            raise refusal(f"--action-mask is on, but the env gave no mask. It needs {places}.", "action_mask")
        given = info["action_mask"] if "action_mask" in info else self.env.get_wrapper_attr("action_masks")()
        return mask_entries(given, self.size)

    def joined(self, observation: Any, mask: np.ndarray) -> dict[str, Any]:
        return {**(observation if self.is_dict else {"observation": observation}), "action_mask": mask}

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        return self.joined(observation, self.mask(info)), info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        mask = np.ones(self.size, bool) if terminated else self.mask(info)
        return self.joined(observation, mask), reward, terminated, truncated, info
