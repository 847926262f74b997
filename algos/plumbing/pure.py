"""A batch of envs that are written in JAX, stepped and reset inside a compiled program."""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .errors import require
from .jax_envs import adopt_env, make_jax_env
from .protocols import ACTION_KINDS, Args
from .spaces import ImagePart, Spaces, Transitions, require_few_choices

SEEDS_AXIS = "seeds"  # Where a device trains several seeds side by side.


class EnvState(NamedTuple):
    """What a compiled program carries from one step of the envs to the next. Arrays are (envs, ...)."""

    worlds: Any  # The envs' own states.
    observations: Array
    lengths: Array  # Of each episode so far.
    sums: Array  # Likewise, of the rewards and then of each --log-info value. (envs, 1 + keys).


class EpisodeReport(NamedTuple):
    """What the host needs to log the episodes that a step has ended."""

    lengths: Any  # (envs,), and 0 where the episode goes on.
    sums: Any  # (envs, 1 + keys).
    info: Any  # The step's own --log-info values. (envs, keys).


def flatten_parts(space: Any, observation: Any, keys: tuple[str, ...] = ()) -> Array:
    """One observation as a row of float32. A dict's parts go in the order of their names."""
    if isinstance(observation, Mapping | tuple):
        names: Any = sorted(keys or observation) if isinstance(observation, Mapping) else range(len(observation))
        spaces = getattr(space, "spaces", dict.fromkeys(names))
        return jnp.concatenate([flatten_parts(spaces[name], observation[name]) for name in names])
    if hasattr(space, "n"):
        return jax.nn.one_hot(observation, space.n, dtype=np.float32).ravel()
    return jnp.asarray(observation, np.float32).ravel()


def choose_rows(chosen: Array, these: Any, others: Any) -> Any:
    """For each env, its part of `these` if it is chosen, and else of `others`."""

    def choose(this: Array, other: Array) -> Array:
        return jnp.where(chosen.reshape(-1, *[1] * (other.ndim - 1)), this, other).astype(other.dtype)

    return jax.tree.map(choose, these, others)


class PureEnvs(contextlib.ExitStack):
    """Observations out as `Spaces` describes them, actions from 0 or in [-1, 1] in. It holds no state of its own."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(
        self, args: Args, count: int, stream: str = "training", max_steps: float = math.inf, env: Any = None
    ) -> None:
        super().__init__()
        require(not args.capture_video, "--capture-video can't film envs that are written in JAX.", "capture_video")
        self.args = args
        self.count = count
        self.env: Any = (
            make_jax_env(args.env_backend, args.env_id, args.env_kwargs) if env is None else adopt_env(args, env)
        )
        self.max_steps = min(max_steps, self.env.max_steps, np.iinfo(np.int32).max)
        _, observation = jax.eval_shape(self.env.reset, jax.ShapeDtypeStruct((2,), np.uint32))
        self.example = observation  # Its shapes alone.
        for key in args.obs_keys:
            parts = list(observation) if isinstance(observation, Mapping) else []
            fault = f"--obs-keys has {key}, but the observation's parts are: {', '.join(parts) or 'none'}."
            require(key in parts, fault, "obs_keys")
        self.image = self.find_image(observation) if args.encoder != "mlp" else None
        size = jax.eval_shape(self.flatten, observation).size
        images = (self.image,) if self.image else ()
        self.spaces = Spaces(size, *self.describe_actions()).with_details((), False, images, args.encoder)
        shapes = jax.tree.map(lambda part: part.shape, observation)
        # A run's config.json describes the spaces under Gymnasium's names.
        self.vector = types.SimpleNamespace(single_observation_space=shapes, single_action_space=self.env.actions)

    def describe_actions(self) -> tuple[int, str]:
        actions = self.env.actions
        if isinstance(actions, int):
            require_few_choices(actions, "The env's action")
            return actions, "discrete"
        fault = f"This script can't take {self.args.env_id}'s actions, which are continuous. Use ppo_pure_jax.py."
        require("bounded" in self.action_kinds, fault, "env_id")
        bounded = (actions.low > -1e18) & (actions.high < 1e18)  # Any other dimension is passed on as it is.
        low = np.where(bounded, actions.low, -1)
        high = np.where(bounded, actions.high, 1)
        self.center = high / 2 + low / 2
        self.scale = high / 2 - low / 2
        return actions.low.size, "bounded" if bounded.all() else "unbounded"

    def find_image(self, observation: Any) -> ImagePart:
        space = self.env.observation_space
        shape: Any = getattr(observation, "shape", ())
        planes = len(shape) == 3 and min(shape[:2]) >= 3 and hasattr(space, "low")
        fault = "--encoder cnn needs observations of (height, width, channels), from 0 to a bound, as MinAtar's are."
        require(planes and np.min(space.low) == 0 and 0 < np.max(space.high) < 1e18, fault, "encoder")
        return ImagePart((shape[2], *shape[:2]), 255, 1)

    def flatten(self, observation: Any) -> Array:
        """An image keeps its channels last, and becomes uint8 with its bound at 255."""
        row = flatten_parts(self.env.observation_space, observation, self.args.obs_keys)
        if not self.image:
            return row
        return (row * (255 / np.max(self.env.observation_space.high))).round().astype(np.uint8)

    def legal(self, actions: Array) -> Array:
        """The agent's actions in the env's own units."""
        bounds = self.env.actions
        if isinstance(bounds, int):
            return actions.astype(np.int32)
        return jnp.clip(self.center + self.scale * actions.reshape(-1, *bounds.low.shape), *bounds)

    def split(self, key: Array, count: int, steps: int) -> tuple[Array, Array]:
        """`count` keys, and those for `steps` calls of `advance`. Every further split would be slow to compile."""
        keys = jax.random.split(key, count + steps * 2 * self.count)
        return keys[:count], keys[count:].reshape(steps, 2, self.count, -1)

    def start(self, keys: Array) -> EnvState:
        """Every env at the start of an episode, each from a key of its own."""
        worlds, observations = jax.vmap(self.env.reset)(keys)
        # An array that was made from a Python number has a weak type, for which a program is compiled again.
        worlds = jax.tree.map(lambda array: array.astype(array.dtype), worlds)
        sums = jnp.zeros((self.count, 1 + len(self.args.log_info)), np.float32)
        return EnvState(worlds, jax.vmap(self.flatten)(observations), jnp.zeros(self.count, np.int32), sums)

    def logged_values(self, rewards: Array, info: dict[str, Any]) -> Array:
        """(envs, 1 + keys)."""
        for key in self.args.log_info:
            require(key in info, f"--log-info has {key}, but the env's info has: {', '.join(info) or 'nothing'}.")
            require(getattr(info[key], "size", 0) == self.count, f"--log-info {key} must be a number or a boolean.")
        return jnp.stack([rewards, *(info[key].ravel() for key in self.args.log_info)], -1, dtype=np.float32)

    def step(self, state: EnvState, actions: Array, keys: Array) -> tuple[EnvState, Transitions, EpisodeReport]:
        """A step of every env, with no reset."""
        outcome = jax.vmap(self.env.step)(keys, state.worlds, self.legal(actions))
        rewards = outcome.reward.reshape(self.count).astype(np.float32)
        lengths = state.lengths + 1
        terminated = outcome.terminated.reshape(self.count).astype(bool)
        truncated = outcome.truncated.reshape(self.count) | (lengths >= self.max_steps)
        observations = jax.vmap(self.flatten)(outcome.observation)
        values = self.logged_values(rewards, outcome.info)
        sums = state.sums + values
        # A simulation that blows up ends its episode. That observation has no value, but a NaN in it would spread.
        final = jnp.where(terminated[:, None] & ~jnp.isfinite(observations), 0, observations)
        transitions = Transitions(state.observations, actions, rewards, final, terminated, truncated)
        report = EpisodeReport(lengths * (terminated | truncated), sums, values[:, 1:])
        return EnvState(outcome.state, observations, lengths, sums), transitions, report

    def advance(self, state: EnvState, actions: Array, keys: Array) -> tuple[EnvState, Transitions, EpisodeReport]:
        """Step every env, then reset those that ended."""
        step_keys, reset_keys = keys
        state, transitions, report = self.step(state, actions, step_keys)
        ended = report.lengths > 0

        def restart(state: EnvState) -> EnvState:
            return choose_rows(ended, self.start(reset_keys), state)

        # A reset may cost as much as a step. Only a condition that all seeds share can skip it.
        state = jax.lax.cond(jax.lax.pmax(ended.any(), SEEDS_AXIS), restart, lambda state: state, state)
        return state, transitions, report


class Envs(PureEnvs):
    action_kinds = ACTION_KINDS
