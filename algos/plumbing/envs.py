"""Steps the envs of any back end in the same way."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .actions import ActionMap
from .backends import info_keys, make_envs
from .episodes import Tally
from .errors import RunError, all_finite, notice, refusal, require
from .games import Games
from .observations import Flattener, dict_keys
from .pools import is_game
from .protocols import ACTION_KINDS, Args
from .spaces import Transitions
from .streams import derive_seeds, seeded_globals
from .wrappers import offers_mask


class FlatEnvs(contextlib.ExitStack):
    """Any back end as one: observations out as `Spaces` describes them, actions from 0 or in [-1, 1] in."""

    action_kinds: tuple[str, ...]  # Those that the agent can take.

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.args = args
        self.pooled = args.env_backend == "envpool"
        self.in_workers = args.env_backend == "gymnasium-async"
        self.offers_mask = False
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
        if stream.startswith("training"):
            self.point_out_flags()

    def open(self, seeds: list[int]) -> None:
        self.enter_context(seeded_globals(seeds[0]))
        self.games = None
        if self.pooled and is_game(self.args.env_id):
            self.games = self.enter_context(Games(self.args, seeds, self.max_steps))
            self.vector = self.games.vector
        else:
            self.vector = make_envs(self.args, seeds)
            self.callback(self.close_vector)
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        self.legal = ActionMap(self.action_space)
        self.check(self.legal.kind)
        # A script has these two flags only if its networks can obey them.
        masked = getattr(self.args, "action_mask", False)
        encoder = getattr(self.args, "encoder", "mlp")
        self.flattener = Flattener(self.observation_space, self.legal, self.args.obs_keys, masked, encoder)
        self.spaces = self.flattener.spaces
        if self.games:
            self.observations = self.flatten(self.games.observations)
        else:
            self.observations, notes = self.restart(np.ones(len(seeds), bool), seeds)
            self.offers_mask = any(notes["offers_mask"])

    def point_out_flags(self) -> None:
        """Say what the env offers that the flags leave unused."""
        if self.flattener.pictures and getattr(self.args, "encoder", None) == "mlp":
            notice(f"The env's {self.flattener.pictures[0]} is an image, and is flattened. --encoder cnn may suit it.")
        offered = "action_mask" in dict_keys(self.observation_space) or self.offers_mask
        if offered and getattr(self.args, "action_mask", None) is False:
            notice("The env offers an action mask, which is ignored. --action-mask obeys it.")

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
        cures = {"discrete": "Use dqn.py or ppo.py", "bounded": "Use sac.py or ppo.py", "other": "Wrap the env"}
        cure = cures.get(action_kind, "Use ppo.py")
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
            return self.flattener(batch, terminated)
        except RunError:
            if not isinstance(batch, list):
                raise
        rows = [self.flattener.final(row) if over else self.flatten([row]) for row, over in zip(batch, terminated)]
        return np.concatenate(rows)

    def advance(self, actions: np.ndarray) -> tuple[Any, ...]:
        """One step of the back end, with no reset. Each entry of the info holds a value for each env."""
        actions = self.legal(actions)
        keys = info_keys(self.args)
        if self.pooled:
            return self.vector.step(actions)
        if self.in_workers:
            *outcome, info = self.ask_workers(self.vector.step, actions)
            return *outcome, dict(zip(keys, zip(*info["selected"])))
        # The vector env's own `step` would cost a tenth of PPO's time.
        steps = [env.step(action) for env, action in zip(self.vector.envs, actions)]
        batch, rewards, terminated, truncated, infos = zip(*steps)
        selected = {key: [info.get(key) for info in infos] for key in keys}
        return list(batch), np.array(rewards), np.array(terminated), np.array(truncated), selected

    def restart(self, ended: np.ndarray, seeds: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Reset the envs that have ended. Gives their first observations, and a list for each of the `reset_notes`."""
        indices = ended.nonzero()[0]
        if self.pooled:
            batch, _ = self.vector.reset(indices.astype(np.int32))
            return self.flatten(batch), {"offers_mask": [], "goes_on": []}
        if self.in_workers:
            batch, notes = self.ask_workers(self.vector.reset, seed=seeds, options={"reset_mask": ended})
            # The other envs' rows are those of their last step.
            return self.flattener(batch, ~ended)[ended], {key: values[ended] for key, values in notes.items()}
        envs = [self.vector.envs[index] for index in indices]
        batch, infos = zip(*(env.reset(seed=seed) for env, seed in zip(envs, seeds or [None] * len(envs))))
        # Looking for a mask is slow, and matters only at the start.
        offers = [offers_mask(envs[0], infos[0])] if seeds else []
        goes_on = [info.get("plainrl_goes_on") for info in infos]
        return self.flatten(list(batch)), {"offers_mask": offers, "goes_on": goes_on}

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives their episodes' scalars, by env index."""
        try:
            return self.play(self.games, actions) if self.games else self.step_and_restart(actions)
        except Exception:
            self.failed = all_finite(np.asarray(actions))  # Or else the fault is the agent's.
            raise

    def play(self, games: Games, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        transitions, episodes = games.step(actions)
        after = self.flatten(transitions.next_observations)
        transitions = transitions._replace(observations=self.observations, next_observations=after)
        self.observations = self.flatten(games.observations)
        return transitions, episodes

    def step_and_restart(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        batch, rewards, terminated, truncated, info = self.advance(actions)
        require(all_finite(rewards), "The env gave a reward that is not finite.")
        self.tally.add(np.array(info["plainrl_own_reward"]) if self.args.env_wrappers else rewards, info)
        if self.max_steps < math.inf:
            truncated = truncated | (self.tally.lengths >= self.max_steps)
        after = self.flatten_outcomes(batch, terminated)
        transitions = Transitions(self.observations, actions, rewards.astype(np.float32), after, terminated, truncated)
        ended = terminated | truncated
        indices = ended.nonzero()[0].tolist()
        self.observations = after.copy()
        if indices:
            self.observations[ended], notes = self.restart(ended)
            # A wrapper may end an episode, as at a lost life, and let the env's own go on.
            going_on = itertools.compress(indices, notes["goes_on"])
            unfinished = {index for index in going_on if self.tally.lengths[index] < self.max_steps}
            indices = [index for index in indices if index not in unfinished]
        return transitions, {index: self.tally.close(index) for index in indices}


class Envs(FlatEnvs):
    action_kinds = ACTION_KINDS
