"""Steps the envs of any back end in the same way."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from .backends import make_envs
from .episodes import Tally
from .errors import RunError, all_finite, refusal, require
from .observations import Flattener
from .protocols import ACTION_KINDS, Args
from .spaces import Spaces, Transitions, require_few_choices
from .streams import derive_seeds, seeded_globals


def real_bounds(space: Any) -> np.ndarray:
    """Which dimensions have both bounds. Envs also write "none" as their dtype's largest number, or as 1e20."""
    endless = min(1e18, float(np.finfo(space.dtype).max))
    return (space.low > -endless) & (space.high < endless)


def describe_actions(space: gym.Space) -> tuple[int, str]:
    """The size and the kind of the actions, as `Spaces` has them."""
    if isinstance(space, gym.spaces.Discrete):
        require_few_choices(int(space.n), "The env's action")
        return int(space.n), "discrete"
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":
        return space.low.size, "bounded" if real_bounds(space).all() else "unbounded"
    return 0, "other"


class FlatEnvs(contextlib.ExitStack):
    """Any back end as one: flat float32 observations out, actions from 0 or in [-1, 1] in."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.args = args
        self.pooled = args.env_backend == "envpool"
        self.in_workers = args.env_backend == "gymnasium-async"
        self.waiting = False  # For an answer from the workers.
        self.failed = False  # An env has raised an exception, or given something that was refused.
        # Some of EnvPool's envs ignore max_episode_steps, so steps are counted here too.
        self.max_steps = min(max_steps, json.loads(args.env_kwargs).get("max_episode_steps", math.inf))
        self.tally = Tally(count, args.log_info)
        try:
            self.open(derive_seeds(args.seed, stream, count))
        except BaseException:
            self.close()
            raise

    def open(self, seeds: list[int]) -> None:
        self.enter_context(seeded_globals(seeds[0]))
        self.vector = make_envs(self.args, seeds)
        self.callback(self.close_vector)
        self.observation_space = self.vector.single_observation_space
        self.flattener = Flattener(self.observation_space)
        self.action_space = self.vector.single_action_space
        action_size, action_kind = describe_actions(self.action_space)
        self.check(action_kind)
        self.spaces = Spaces(self.flattener.size, action_size, action_kind)
        if action_kind != "discrete":  # An unbounded dimension is passed on as it is.
            bounded = real_bounds(self.action_space)
            low = np.where(bounded, self.action_space.low, -1)
            high = np.where(bounded, self.action_space.high, 1)
            self.action_center = high / 2 + low / 2
            self.action_scale = high / 2 - low / 2
        if self.pooled:
            batch, _ = self.vector.reset()
        elif self.in_workers:
            batch, _ = self.ask_workers(self.vector.reset, seed=seeds)
        else:
            batch = [env.reset(seed=seed)[0] for env, seed in zip(self.vector.envs, seeds)]
        self.observations = self.flatten(batch)

    def close_vector(self) -> None:
        # A worker that is dead, or still in a step, would make the vector env's own `close` fail or wait.
        if self.in_workers and (self.waiting or not all(process.is_alive() for process in self.vector.processes)):
            for process in self.vector.processes:
                process.terminate()
            self.vector.closed = True
        self.vector.close()

    def ask_workers(self, call: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        self.waiting = True
        try:
            answer = call(*inputs, **options)
        except (EOFError, ConnectionError) as error:
            if None in self.vector.parent_pipes:  # A worker has sent this as its env's own exception.
                raise
            raise refusal("An env's process has died. --env-backend gymnasium may show why.") from error
        self.waiting = False
        info = answer[-1]
        if "refusal" in info:
            raise refusal(next(filter(None, info["refusal"])))
        return answer

    def check(self, action_kind: str) -> None:
        env_id = self.args.env_id
        cures = {"discrete": "Use dqn.py or ppo.py", "bounded": "Use sac.py or ppo.py", "unbounded": "Use ppo.py"}
        cure = cures.get(action_kind, "Wrap the env to make them Discrete or a Box of floats")
        fault = f"This script can't take {env_id}'s actions, {self.action_space}. {cure}."
        require(action_kind in self.action_kinds, fault)
        filmable = self.pooled or "rgb_array" in self.vector.metadata.get("render_modes", [])
        fault = f"--capture-video needs rgb_array, which {env_id} lacks."
        require(filmable or not self.args.capture_video, fault, "capture_video")

    def flatten(self, batch: Any) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, observation_size)."""
        return self.flattener(batch)

    def flatten_outcomes(self, batch: Any, terminated: np.ndarray) -> np.ndarray:
        try:
            return self.flatten(batch)
        except RunError:
            if not isinstance(batch, list):
                raise
        rows = [self.flattener.final(row) if over else self.flatten([row]) for row, over in zip(batch, terminated)]
        return np.concatenate(rows)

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
        if self.in_workers:
            *outcome, info = self.ask_workers(self.vector.step, actions)
            return *outcome, dict(zip(self.args.log_info, zip(*info["selected"])))
        # The vector env's own `step` would cost a tenth of PPO's time.
        steps = [env.step(action) for env, action in zip(self.vector.envs, actions)]
        batch, rewards, terminated, truncated, infos = zip(*steps)
        selected = {key: [info.get(key) for info in infos] for key in self.args.log_info}
        return list(batch), np.array(rewards), np.array(terminated), np.array(truncated), selected

    def restart(self, ended: np.ndarray) -> np.ndarray:
        """Reset the envs that have ended, and give their first observations."""
        indices = ended.nonzero()[0]
        if self.pooled:
            return self.flatten(self.vector.reset(indices.astype(np.int32))[0])
        if self.in_workers:
            batch, _ = self.ask_workers(self.vector.reset, options={"reset_mask": ended})
            return self.flatten(batch)[ended]
        return self.flatten([self.vector.envs[index].reset()[0] for index in indices])

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        try:
            return self.step_and_restart(actions)
        except Exception:
            self.failed = all_finite(np.asarray(actions))  # Or else the fault is the agent's.
            raise

    def step_and_restart(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        batch, rewards, terminated, truncated, info = self.advance(actions)
        require(all_finite(rewards), "The env gave a reward that is not finite.")
        self.tally.add(rewards, info)
        if self.max_steps < math.inf:
            truncated = truncated | (self.tally.lengths >= self.max_steps)
        after = self.flatten_outcomes(batch, terminated)
        transitions = Transitions(self.observations, actions, rewards.astype(np.float32), after, terminated, truncated)
        ended = terminated | truncated
        indices = ended.nonzero()[0].tolist()
        self.observations = after.copy()
        if indices:
            self.observations[ended] = self.restart(ended)
        return transitions, {index: self.tally.close(index) for index in indices}


class Envs(FlatEnvs):
    action_kinds = ACTION_KINDS
