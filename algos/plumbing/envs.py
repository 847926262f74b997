"""Steps the envs of any back end in the same way."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

import gymnasium as gym
import numpy as np

from .backends import make_envs
from .episodes import Tally
from .errors import all_finite, require
from .protocols import ACTION_KINDS, Args
from .spaces import Spaces, Transitions
from .streams import derive_seeds


def describe_actions(space: gym.Space) -> tuple[int, str]:
    """The size and the kind of the actions, as `Spaces` has them."""
    if isinstance(space, gym.spaces.Discrete):
        return int(space.n), "discrete"
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        return space.low.size, "bounded" if space.is_bounded() else "unbounded"
    return 0, "other"


class FlatEnvs(contextlib.ExitStack):
    """Any back end as one: flat float32 observations out, actions from 0 or in [-1, 1] in."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.args = args
        self.pooled = args.env_backend == "envpool"
        seeds = derive_seeds(args.seed, stream, count)
        self.vector = make_envs(args, seeds)
        self.callback(self.vector.close)
        # Some of EnvPool's envs ignore max_episode_steps, so steps are counted here too.
        self.max_steps = min(max_steps, json.loads(args.env_kwargs).get("max_episode_steps", math.inf))
        self.observation_space = self.vector.single_observation_space
        self.batched_space = gym.vector.utils.batch_space(self.observation_space)
        self.action_space = self.vector.single_action_space
        action_size, action_kind = describe_actions(self.action_space)
        self.check(action_kind)
        self.spaces = Spaces(gym.spaces.flatdim(self.observation_space), action_size, action_kind)
        if action_kind != "discrete":  # An unbounded dimension is passed on as it is.
            bounded = self.action_space.bounded_below & self.action_space.bounded_above
            low = np.where(bounded, self.action_space.low, -1)
            high = np.where(bounded, self.action_space.high, 1)
            self.action_center = high / 2 + low / 2
            self.action_scale = high / 2 - low / 2
        batch, _ = self.vector.reset(seed=None if self.pooled else seeds)
        self.observations = self.flatten(batch)
        self.tally = Tally(count, args.log_info)

    def check(self, action_kind: str) -> None:
        env_id = self.args.env_id
        cures = {"discrete": "Use dqn.py or ppo.py", "bounded": "Use sac.py or ppo.py", "unbounded": "Use ppo.py"}
        cure = cures.get(action_kind, "Wrap the env to make them Discrete or a Box of floats")
        fault = f"This script can't take {env_id}'s actions, {self.action_space}. {cure}."
        require(action_kind in self.action_kinds, fault)
        require(self.observation_space.is_np_flattenable, f"Can't flatten {self.observation_space}. Wrap the env.")
        filmable = self.pooled or "rgb_array" in self.vector.metadata.get("render_modes", [])
        fault = f"--capture-video needs rgb_array, which {env_id} lacks."
        require(filmable or not self.args.capture_video, fault, "capture_video")

    def flatten(self, batch: Any) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, observation_size)."""
        if not isinstance(self.observation_space, gym.spaces.Box):
            rows = batch if isinstance(batch, list) else gym.vector.utils.iterate(self.batched_space, batch)
            batch = [gym.spaces.flatten(self.observation_space, row) for row in rows]
        observations = np.array(batch, np.float32).reshape(len(batch), -1)
        require(all_finite(observations), "The env gave an observation that is not finite.")
        return observations

    def legal(self, actions: np.ndarray) -> np.ndarray:
        """The agent's actions in the env's own units."""
        space = self.action_space
        if self.spaces.action_kind == "discrete":
            return (actions + space.start).astype(space.dtype)
        require(all_finite(actions), "An action is not finite. Try a lower learning rate.")
        actions = self.action_center + self.action_scale * actions.reshape(-1, *space.shape)
        return actions.clip(space.low, space.high).astype(space.dtype)

    def advance(self, actions: np.ndarray) -> tuple[Any, ...]:
        """One step of the back end, with no reset. Each entry of the info holds a value for each env."""
        actions = self.legal(actions)
        if self.pooled:
            return self.vector.step(actions)
        if self.args.env_backend == "gymnasium-async":
            *outcome, info = self.vector.step(actions)
            return *outcome, dict(zip(self.args.log_info, zip(*info["selected"])))
        # The vector env's own `step` would cost a tenth of PPO's time.
        steps = [env.step(action) for env, action in zip(self.vector.envs, actions)]
        batch, rewards, terminated, truncated, infos = zip(*steps)
        return (
            list(batch),
            np.array(rewards, float).ravel(),
            np.array(terminated, bool).ravel(),
            np.array(truncated, bool).ravel(),
            {key: [info.get(key) for info in infos] for key in self.args.log_info},
        )

    def restart(self, ended: np.ndarray) -> np.ndarray:
        """Reset the envs that have ended, and give their first observations."""
        indices = ended.nonzero()[0]
        if self.pooled:
            return self.flatten(self.vector.reset(indices.astype(np.int32))[0])
        if self.args.env_backend == "gymnasium-async":
            return self.flatten(self.vector.reset(options={"reset_mask": ended})[0])[ended]
        return self.flatten([self.vector.envs[index].reset()[0] for index in indices])

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        batch, rewards, terminated, truncated, info = self.advance(actions)
        require(all_finite(rewards), "The env gave a reward that is not finite.")
        self.tally.add(rewards, info)
        if self.max_steps < math.inf:
            truncated = truncated | (self.tally.lengths >= self.max_steps)
        after = self.flatten(batch)
        transitions = Transitions(self.observations, actions, rewards.astype(np.float32), after, terminated, truncated)
        ended = terminated | truncated
        indices = ended.nonzero()[0].tolist()
        self.observations = after.copy()
        if indices:
            self.observations[ended] = self.restart(ended)
        return transitions, {index: self.tally.close(index) for index in indices}


class Envs(FlatEnvs):
    action_kinds = ACTION_KINDS
