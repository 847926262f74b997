"""Atari games on EnvPool."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any, NamedTuple

import numpy as np

from .backends import make_pool
from .episodes import Tally
from .errors import refusal, require
from .protocols import Args
from .spaces import Transitions
from .streams import derive_seeds


class Spaces(NamedTuple):
    observation_shape: tuple[int, ...]  # (stack, height, width), in uint8.
    action_size: int

    def checked(self, observations: Any) -> np.ndarray:
        array = np.asarray(observations)
        if array.shape[1:] != self.observation_shape:
            raise refusal(f"The agent takes a batch of frames of shape {self.observation_shape}, not {array.shape}.")
        return array


def env_options(args: Args) -> dict[str, Any]:
    """EnvPool does the rest by default: 1 to 30 no-ops, fire on reset, skip 4, 84 x 84 grey, and 4 frames stacked."""
    options: dict[str, Any] = {
        "episodic_life": True,
        "reward_clip": True,
        "repeat_action_probability": 0.25 if args.env_id.startswith("ALE/") else 0.0,
        "max_episode_steps": 27_000,
    }
    options |= json.loads(args.env_kwargs)
    if args.capture_video:
        options["render_mode"] = "rgb_array"
    return options


def make_games(args: Args, seeds: list[int], max_steps: float) -> Any:
    options = env_options(args)
    options["max_episode_steps"] = min(options["max_episode_steps"], max_steps)
    require(options.get("gray_scale", True), "The Atari scripts take grey frames only: drop gray_scale.", "env_kwargs")
    game = args.env_id.removeprefix("ALE/").replace("NoFrameskip-v4", "-v5")
    pool = make_pool(game, seeds, options, atari=True)
    _, *sides = pool.single_observation_space.shape
    require(min(sides) >= 36, "The convolutions need frames of 36 x 36 or more.", "env_kwargs")
    return pool


class Envs(contextlib.ExitStack):
    """Atari games. Transitions have clipped rewards and end with each life; episodes are whole games, raw."""

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        self.vector = make_games(args, derive_seeds(args.seed, stream, count), max_steps)
        self.callback(self.vector.close)
        self.spaces = Spaces(self.vector.single_observation_space.shape, int(self.vector.single_action_space.n))
        self.observations, _ = self.vector.reset()
        self.tally = Tally(count, args.log_info)

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives the finished games' scalars, by env index."""
        after, rewards, terminated, truncated, info = self.vector.step(actions)
        self.tally.add(info["reward"], info)
        transitions = Transitions(self.observations, actions, rewards, after, terminated, truncated)
        self.observations = after
        ended = (terminated | truncated).nonzero()[0].astype(np.int32)
        if len(ended):  # EnvPool spends an ended env's next step on the reset. `reset` would throw its lives away.
            frames, *_, restarted = self.vector.step(actions[ended], ended)
            self.observations = after.copy()
            self.observations[restarted["env_id"]] = frames
        over = (info["terminated"] | truncated).nonzero()[0]
        return transitions, {index: self.tally.close(index) for index in over.tolist()}
