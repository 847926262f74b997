"""Atari games on EnvPool."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from .episodes import Tally
from .errors import require
from .pools import env_options, game_id, is_game, make_pool
from .protocols import Args
from .spaces import Transitions


def check_game_options(options: dict[str, Any]) -> None:
    """EnvPool checks none of these, and crashes the process or plays nonsense."""
    for name, least, reason in [
        ("noop_max", 1, "At 1, every game starts alike."),
        ("stack_num", 1, "At 1, the agent sees the newest frame alone."),
        ("frame_skip", 1, "At 1, no frame is skipped."),
        ("img_height", 36, "The convolutions need frames of 36 x 36 or more."),
        ("img_width", 36, "The convolutions need frames of 36 x 36 or more."),
    ]:
        value = options.get(name, least)
        fault = f"{name} in --env-kwargs is {value!r}, but must be a whole number of {least} or more. {reason}"
        require(isinstance(value, int) and value >= least, fault, "env_kwargs")
    chance = options["repeat_action_probability"]
    fault = f"repeat_action_probability in --env-kwargs is {chance!r}, but must be from 0 to 1."
    require(isinstance(chance, int | float) and 0 <= chance <= 1, fault, "env_kwargs")
    require(options.get("gray_scale", True), "Games are played on grey frames only: drop gray_scale.", "env_kwargs")
    require("task" not in options, "--env-id chooses the game: drop task from --env-kwargs.", "env_kwargs")


def make_games(args: Args, seeds: list[int], max_steps: float) -> Any:
    options = env_options(args)
    if is_game(args.env_id):  # Any other id is refused in a moment.
        options["max_episode_steps"] = min(options["max_episode_steps"], max_steps)
        check_game_options(options)
    return make_pool(game_id(args.env_id), seeds, options, atari=True)


def began_new_game(lives_before: Any, lives: Any, frames: Any) -> Any:
    """Whether each env's game ended in the no-ops after a lost life. EnvPool then starts another, and sets no flag.

    More lives could be a bonus, but only a new game also fills the stack with its first frame.
    """
    return (lives > lives_before) & (frames == frames[:, -1:]).all((1, 2, 3))


class Games(contextlib.ExitStack):
    """Atari games. Transitions have clipped rewards and end with each life; episodes are whole games, raw."""

    def __init__(self, args: Args, seeds: list[int], max_steps: float) -> None:
        super().__init__()
        self.vector = make_games(args, seeds, max_steps)
        self.callback(self.vector.close)
        self.observations, _ = self.vector.reset()
        self.tally = Tally(len(seeds), args.log_info)

    def step(self, actions: np.ndarray) -> tuple[Transitions, dict[int, dict[str, float]]]:
        """Step every env, then reset those that ended. Also gives the finished games' scalars, by env index."""
        after, rewards, terminated, truncated, info = self.vector.step(actions)
        self.tally.add(info["reward"], info)
        transitions = Transitions(self.observations, actions, rewards, after, terminated, truncated)
        self.observations = after
        over = (info["terminated"] != 0) | truncated
        ended = (terminated | truncated).nonzero()[0].astype(np.int32)
        if len(ended):  # EnvPool spends an ended env's next step on the reset. `reset` would throw its lives away.
            frames, *_, restarted = self.vector.step(actions[ended], ended)
            self.observations = after.copy()
            order = restarted["env_id"]
            self.observations[order] = frames
            unflagged = order[began_new_game(info["lives"][order], restarted["lives"], frames) & ~over[order]]
            if len(unflagged):  # Such a new game has the old one's clock, and would time out early.
                frames, restarted = self.vector.reset(unflagged)
                self.observations[restarted["env_id"]] = frames
                over[unflagged] = True
        return transitions, {index: self.tally.close(index) for index in over.nonzero()[0].tolist()}
