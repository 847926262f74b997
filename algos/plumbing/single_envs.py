"""Makes one Gymnasium env, in this process or in a worker, and holds it to the API."""

from __future__ import annotations

import copy
import importlib
import importlib.metadata
import os
import signal
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .actions import ActionMap
from .errors import RunError, refusal, require
from .observations import Flattener, chosen_keys, dict_keys
from .streams import seed_globals
from .wrappers import ChosenKeys, MaskInObservation, WrappedEnv, offers_mask


def find_env_spec(env_id: str) -> Any:
    """As gym.make reads an id: it may name a module to import, and leave out the version."""
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    registration = gym.envs.registration
    namespace, base, version = registration.parse_env_id(name)
    if namespace and not any(spec.namespace == namespace for spec in gym.registry.values()):
        for plugin in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
            plugin.load()()  # MinAtar, for one, still expects Gymnasium to do this.
    if version is None:
        version = registration.find_highest_version(namespace, base)
    spec = gym.spec(registration.get_env_id(namespace, base, version))
    fault = f"{env_id} exists only as a vector env. Register a single env, with entry_point, for each copy to run."
    require(spec.entry_point, fault, "env_id")
    return spec


def refuse_old_api(error: Exception) -> None:
    """An error that arose in Gymnasium's wrappers, and not in the env's own code, is about what the env gave them."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    readers = ("gymnasium.core", "gymnasium.wrappers.common", "gymnasium.utils.passive_env_checker")
    if frame.f_globals["__name__"] in readers or frame.f_code.co_qualname.startswith("CheckedEnv."):
        raise refusal(
            "The env doesn't follow Gymnasium's API. Make `reset(seed, options)` give (observation, info), and `step` "
            f"give (observation, reward, terminated, truncated, info). ({type(error).__name__}: {error!s:.300})"
        ) from error


def plain_reward(value: Any) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise refusal(f"The env's reward is {value!r:.200}, but must be one number. Wrap the env to make it one.")
    return float(array.item())


class CheckedEnv(gym.Wrapper):
    """Gives rewards and endings as plain numbers, and a clear error for an env that breaks the API."""

    def reset(self, **options: Any) -> Any:
        try:
            observation, info = self.env.reset(**options)
        except (ValueError, TypeError, AssertionError, gym.error.Error) as error:
            refuse_old_api(error)
            raise
        return observation, info

    def step(self, action: Any) -> Any:
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
        except (ValueError, TypeError, AssertionError, gym.error.Error) as error:
            refuse_old_api(error)
            raise
        if not isinstance(reward, float):
            reward = plain_reward(reward)
        return observation, reward, bool(terminated), bool(truncated), info


class SelectInfo(gym.Wrapper):
    """Hands on the --log-info values in a list, because a vector env casts bare ones to the first env's dtype."""

    def __init__(self, env: gym.Env, keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keys = keys

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, {"selected": [info.get(key) for key in self.keys]}


def seed_spaces(env: gym.Env, seed: int) -> None:
    """Many an env samples its own spaces."""
    env.observation_space.seed(2 * seed + 1)
    env.action_space.seed(2 * seed + 2)


class EnvRecipe(NamedTuple):
    """All that is needed to make an env. A worker gets this, because it may be unable to import the script's Args."""

    spec: Any
    options: dict[str, Any]
    wrappers: Sequence[str]
    obs_keys: Sequence[str]
    masked: bool
    info_keys: Sequence[str]

    def make(self, seed: int) -> gym.Env:
        env = gym.make(self.spec, **self.options)
        for name in ("observation_space", "action_space"):
            if isinstance(getattr(type(env.unwrapped), name, None), gym.Space):  # Its instances would share a stream.
                setattr(env.unwrapped, name, copy.deepcopy(getattr(env.unwrapped, name)))
        seed_spaces(env, seed)
        if self.wrappers:
            env = WrappedEnv(env, self.wrappers)
        if self.masked and "action_mask" not in dict_keys(env.observation_space):
            chosen_keys(env.observation_space, self.obs_keys)  # Refuses a wrong key before the mask joins them.
            env = MaskInObservation(env)
        if self.obs_keys:
            env = ChosenKeys(env, [*self.obs_keys, "action_mask"] if self.masked else self.obs_keys)
        seed_spaces(env, seed)  # Or else a wrapper's new Dict would seed the parts that it shares at random.
        return CheckedEnv(env)

    def make_for_worker(self, seed: int, parent: int) -> gym.Env:
        if os.getpid() != parent:  # The vector env also makes one in the parent, to learn the spaces.
            # Ctrl-C reaches the whole process group, but it is for the parent to say when the workers end.
            signal.signal(signal.SIGINT, lambda number, frame: None)
            if os.name == "posix":
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
            seed_globals(seed)
        return WorkerEnv(SelectInfo(self.make(seed), self.info_keys))


def reset_notes(env: gym.Env, info: dict[str, Any]) -> dict[str, bool]:
    """What the plumbing needs to know of a reset."""
    return {"offers_mask": offers_mask(env, info), "goes_on": info.get("plainrl_goes_on", False)}


class WorkerEnv(gym.Wrapper):
    """Checks observations before they go through shared memory. A refusal travels in the info, to stay one line."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.flattener = Flattener(env.observation_space, ActionMap(env.action_space))
        self.stand_in = gym.vector.utils.create_empty_array(env.observation_space)

    def reset(self, **options: Any) -> Any:
        try:
            observation, info = self.env.reset(**options)
            self.flattener([observation])
        except RunError as error:
            return self.stand_in, {"refusal": str(error)}
        self.stand_in = observation
        return observation, reset_notes(self.env, info)

    def step(self, action: Any) -> Any:
        terminated = False
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            self.flattener([observation])
        except RunError as error:
            observation = self.stand_in
            if not terminated:  # After termination, any observation will do.
                return observation, 0.0, False, False, {"refusal": str(error)}
        return observation, reward, terminated, truncated, info
