"""gymnax's envs and MuJoCo Playground's, each as a single env with one interface."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import json
import math
import sys
import types
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from .errors import explaining, require
from .protocols import Args


class DeferredModule(types.ModuleType):
    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):  # The import statement's own questions.
            raise AttributeError(attribute)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), attribute)


@contextlib.contextmanager
def deferring(*names: str) -> Iterator[None]:
    """Code that imports these modules within the block loads them only when it first uses them."""
    for name in names:
        sys.modules.setdefault(name, DeferredModule(name))
    try:
        yield
    finally:
        for name in names:
            if isinstance(sys.modules.get(name), DeferredModule):
                del sys.modules[name]


class Outcome(NamedTuple):
    """A step of one env, before any reset."""

    state: Any
    observation: Any
    reward: Array
    terminated: Any
    truncated: Any
    info: dict[str, Any]


class ActionBounds(NamedTuple):
    low: np.ndarray
    high: np.ndarray


def actions_of(space: Any) -> int | ActionBounds:
    if hasattr(space, "n"):
        return int(space.n)
    return ActionBounds(*(np.broadcast_to(np.float32(bound), space.shape) for bound in (space.low, space.high)))


def env_options(args: Args) -> dict[str, Any]:
    return json.loads(args.env_kwargs)


def find_env_class(env_id: str, *methods: str) -> Any:
    module, _, name = env_id.partition(":")
    sys.path.insert(0, str(Path.cwd()))
    with explaining(f"Can't import {env_id}: check --env-id.", ModuleNotFoundError, ValueError, flags=("env_id",)):
        env_class = getattr(importlib.import_module(module), name, None)
    require(env_class, f"{module} has no {name}. Here --env-id is module:Class, and no Gymnasium id.", "env_id")
    for method in methods:
        require(hasattr(env_class, method), f"{env_id} has no {method}. Check --env-backend.", "env_id", "env_backend")
    return env_class


class GymnaxEnv:
    """An option goes to the class if it takes one of that name, and otherwise into the env's parameters."""

    def __init__(self, env_id: str, options: dict[str, Any], made: Any = None) -> None:
        if made is not None:
            env_class = type(made)
        else:
            env_class = find_env_class(env_id, "reset_env", "step_env") if ":" in env_id else self.registered(env_id)
        signature = inspect.signature(env_class).parameters
        own_options = {name: options.pop(name) for name in list(options) if name in signature}
        with explaining(f"Can't make {env_id}: check --env-kwargs.", TypeError, flags=("env_kwargs",)):
            self.env = env_class(**own_options) if made is None else made
        defaults = self.env.default_params
        names = [field.name for field in dataclasses.fields(defaults)]
        self.has_limit = "max_steps_in_episode" in names
        self.max_steps = options.pop("max_episode_steps", math.inf)
        if self.has_limit and self.max_steps < math.inf:
            options["max_steps_in_episode"] = self.max_steps
        for name in options:
            fault = f"{env_id} has no option {name}, but only {', '.join([*signature, *names])}. Check --env-kwargs."
            require(name in names, fault, "env_kwargs")
        self.parameters = dataclasses.replace(defaults, **options)
        self.observation_space = self.env.observation_space(self.parameters)

        space = self.env.action_space(self.parameters)
        fault = f"This script can't take {env_id}'s actions, a {type(space).__name__}. It takes Discrete, or floats."
        require(hasattr(space, "n") or (hasattr(space, "low") and np.dtype(space.dtype).kind == "f"), fault, "env_id")
        self.actions = actions_of(space)

    def registered(self, env_id: str) -> Any:
        plotting = deferring("seaborn", "matplotlib.pyplot")  # They take as long to load as JAX does.
        with explaining("gymnax's envs need: pip install gymnax==0.0.9 six", ImportError), plotting:
            import gymnax
        warnings.filterwarnings("ignore", "scatter inputs have incompatible types")  # Its MinAtar sets this off.
        fault = f"gymnax has no {env_id}. Check --env-id and --env-backend. It has {', '.join(gymnax.registered_envs)}."
        require(env_id in gymnax.registered_envs, fault, "env_id")
        require(env_id != "SimpleBandit-bsuite", f"gymnax 0.0.9 can't step {env_id}. Use another env.", "env_id")
        with explaining(f"gymnax can't make {env_id}.", NotImplementedError, OSError, flags=("env_id",)):
            return type(gymnax.make(env_id)[0])

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self.env.reset_env(key, self.parameters)
        return state, observation

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """gymnax's own `step` hides the final observation, and its `done` doesn't tell a time limit from an ending.

        An ending is what would have been done with a later limit too. The compiler merges the two steps' shared work.
        """
        observation, following, reward, done, info = self.env.step_env(key, state, action, self.parameters)
        terminated = done
        if self.has_limit:
            later = dataclasses.replace(self.parameters, max_steps_in_episode=self.parameters.max_steps_in_episode + 1)
            terminated = done & self.env.step_env(key, state, action, later)[3]
        return Outcome(following, observation, reward, terminated, done != terminated, info)


class PlaygroundEnv:
    """The options are laid over the env's config."""

    observation_space: Any = None

    def __init__(self, env_id: str, options: dict[str, Any], made: Any = None) -> None:
        limit = options.pop("max_episode_steps", None)
        self.env = self.make(env_id, options) if made is None else made
        config = self.env.unwrapped._config  # Trainers must apply these two settings, yet they have no public name.
        self.max_steps = limit or config.get("episode_length", math.inf)
        require(config.get("action_repeat", 1) == 1, "action_repeat must be 1. Raise ctrl_dt instead.", "env_kwargs")
        ones = np.ones(self.env.action_size, np.float32)
        self.actions: int | ActionBounds = ActionBounds(-ones, ones)

    def make(self, env_id: str, options: dict[str, Any]) -> Any:
        make = find_env_class(env_id, "reset", "step", "action_size") if ":" in env_id else self.registered(env_id)
        with explaining(f"Can't make {env_id}: check --env-kwargs.", KeyError, TypeError, flags=("env_kwargs",)):
            # The default, Warp, is made for NVIDIA's GPUs.
            return make(config_overrides=options if ":" in env_id else {"impl": "jax"} | options)

    def registered(self, env_id: str) -> Any:
        with explaining("MuJoCo Playground needs: pip install playground", ImportError):
            from mujoco_playground import registry
        fault = f"Playground has no {env_id}. Check --env-id. It has {', '.join(registry.ALL_ENVS)}."
        require(env_id in registry.ALL_ENVS, fault, "env_id")
        return functools.partial(registry.load, env_id)

    def reset(self, key: Array) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state, state.obs

    def step(self, key: Array, state: Any, action: Array) -> Outcome:
        """The state holds the env's own key."""
        state = self.env.step(state, action)
        return Outcome(state, state.obs, state.reward, state.done > 0, False, state.info | state.metrics)


class SpacesAlone:
    """A Gymnasium env, for a policy to play. No program can step it."""

    max_steps = math.inf

    def __init__(self, env: Any) -> None:
        self.observation_space = env.observation_space
        self.actions = actions_of(env.action_space)

    def reset(self, key: Array) -> tuple[Any, Any]:
        return None, copy.deepcopy(self.observation_space).sample()  # The env's own stream is left alone.


def adopt_env(args: Args, env: Any) -> GymnaxEnv | PlaygroundEnv | SpacesAlone:
    """An env that a user's program has made."""
    if hasattr(env, "step_env"):
        return GymnaxEnv(args.env_id, json.loads(args.env_kwargs), env)
    if hasattr(env, "action_size"):
        return PlaygroundEnv(args.env_id, {}, env)
    require(hasattr(env, "action_space"), f"`env` must be gymnax's, Playground's or Gymnasium's, not {env!r:.100}.")
    return SpacesAlone(env)


@functools.lru_cache(4)
def make_jax_env(backend: str, env_id: str, env_kwargs: str) -> GymnaxEnv | PlaygroundEnv:
    """These envs hold no state, so all seeds and evaluations can share one, and what was compiled for it."""
    return (GymnaxEnv if backend == "gymnax" else PlaygroundEnv)(env_id, json.loads(env_kwargs))
