"""EnvPool inside a compiled program."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .actions import ActionMap
from .compiled_rollouts import PoolState, Report, tally_rollout
from .episodes import Tally
from .errors import all_finite, explaining, require
from .jax_support import configure_jax
from .pools import env_options, make_pool
from .protocols import Args
from .spaces import Spaces, Transitions
from .streams import derive_seeds


def flatten(space: gym.Space, batch: Any) -> Array:
    """As gym.spaces.flatten, for a batch inside a compiled program."""
    if isinstance(space, gym.spaces.Dict):
        return jnp.concatenate([flatten(part, batch[key]) for key, part in space.items()], -1)
    if isinstance(space, gym.spaces.Discrete):
        return jax.nn.one_hot(batch - space.start, int(space.n), dtype=np.float32)
    return jnp.asarray(batch, np.float32).reshape(len(batch), -1)


class Envs(contextlib.ExitStack):
    """EnvPool inside a compiled program: flat float32 observations out, actions from 0 or in [-1, 1] in."""

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        configure_jax()
        self.args = args
        self.max_steps = max_steps
        self.vector = make_pool(args.env_id, derive_seeds(args.seed, stream, count), env_options(args))
        self.callback(self.vector.close)
        fault = f"EnvPool has no XLA for {args.env_id} on this system. Use ppo_jax.py."
        with explaining(fault, RuntimeError), jax.enable_x64(True):  # MuJoCo is float64.
            self.handle, _, _, self.pool_step = self.vector.xla()
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        actions = ActionMap(self.action_space)
        fault = f"This script can't take {args.env_id}'s actions, {self.action_space}. Use ppo_jax.py."
        require(actions.kind in ("discrete", "bounded"), fault)
        self.tally = Tally(count, args.log_info)
        self.advance_alone = jax.jit(self.advance)
        self.reset()
        self.spaces = Spaces(self.observations.shape[1], actions.size, actions.kind)

    @property
    def observations(self) -> np.ndarray:
        return np.asarray(self.state.observations)

    def reset(self) -> None:
        observations = flatten(self.observation_space, self.vector.reset()[0])
        self.state = PoolState(jnp.asarray(self.handle), observations, jnp.zeros(len(observations), bool))

    def legal(self, actions: Array) -> Array:
        """The agent's actions in the env's own units."""
        space = self.action_space
        if isinstance(space, gym.spaces.Discrete):
            return (actions + space.start).astype(np.int32)
        actions = (space.high + space.low) / 2 + (space.high - space.low) / 2 * actions.reshape(-1, *space.shape)
        return actions.clip(space.low, space.high).astype(space.dtype)

    def advance(self, state: PoolState, actions: Array) -> tuple[PoolState, Transitions, Report]:
        with jax.enable_x64(True):
            handle, (batch, rewards, terminated, truncated, info) = self.pool_step(state.handle, self.legal(actions))
            observations = flatten(self.observation_space, batch)
            rewards = rewards.astype(np.float32)
            selected = {key: info[key].astype(np.float32) for key in self.args.log_info if key in info}
        transitions = Transitions(state.observations, actions, rewards, observations, terminated, truncated)
        ended = terminated | truncated
        return PoolState(handle, observations, ended), transitions, Report(~state.ended, rewards, ended, selected)

    def episodes(self, report: Report) -> dict[int, dict[str, float]]:
        require(all_finite(report.scores), "The env gave a reward that is not finite.")
        episodes = tally_rollout(self.tally, report)
        lengths = [scalars["charts/episodic_length"] for scalars in episodes.values()]
        longest = max([self.tally.lengths.max(), *lengths])
        limit = env_options(self.args).get("max_episode_steps", math.inf)
        require(longest <= limit, f"EnvPool ignores max_episode_steps in {self.args.env_id}. Use ppo_jax.py.")
        return episodes

    def step(self, actions: np.ndarray) -> tuple[Report, dict[int, dict[str, float]]]:
        """A step of a single env, called from Python. Evaluation plays through this."""
        self.state, _, report = self.advance_alone(self.state, actions)
        report = jax.tree.map(lambda array: np.asarray(array)[None], report)
        cut_off = self.tally.lengths + 1 >= self.max_steps
        episodes = self.episodes(report._replace(over=report.over | cut_off))
        if episodes:
            self.reset()
        return report, episodes
