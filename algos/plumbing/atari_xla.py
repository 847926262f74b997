"""Atari games inside a compiled program."""

from __future__ import annotations

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .atari import Spaces
from .compiled_rollouts import PoolState, Report, tally_rollout
from .episodes import Tally
from .errors import explaining
from .games import began_new_game, make_games
from .jax_support import configure_jax
from .protocols import Args
from .spaces import Transitions
from .streams import derive_seeds


class Envs(contextlib.ExitStack):
    """Atari inside a compiled program. Transitions have clipped rewards and end with each life; episodes are games."""

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        configure_jax()
        self.args = args
        self.vector = make_games(args, derive_seeds(args.seed, stream, count), max_steps)
        self.callback(self.vector.close)
        with explaining("EnvPool has no XLA on this system. Use ppo_atari_jax.py.", RuntimeError):
            self.handle, _, _, self.pool_step = self.vector.xla()
        self.spaces = Spaces(self.vector.single_observation_space.shape, int(self.vector.single_action_space.n))
        self.tally = Tally(count, args.log_info)
        self.unlogged: list[dict[str, float]] = []  # Games whose last transition was in an earlier rollout.
        self.advance_alone = jax.jit(self.advance)
        self.reset()

    @property
    def observations(self) -> np.ndarray:
        return np.asarray(self.state.observations)

    def reset(self) -> None:
        frames, _ = self.vector.reset()
        lives = np.full(len(frames), np.inf, np.float32)
        self.state = jax.device_put(PoolState((self.handle, lives), frames, jnp.zeros(len(frames), bool)))

    def advance(self, state: PoolState, actions: Array) -> tuple[PoolState, Transitions, Report]:
        """A reset step is reported as `over` if the game before it ended in its no-ops."""
        handle, lives_before = state.handle
        handle, (observations, rewards, terminated, truncated, info) = self.pool_step(handle, actions)
        transitions = Transitions(state.observations, actions, rewards, observations, terminated, truncated)
        selected = {key: info[key] for key in self.args.log_info if key in info}
        unflagged = began_new_game(lives_before, info["lives"], observations)
        over = jnp.where(state.ended, unflagged, (info["terminated"] != 0) | truncated)
        lives = jnp.where(over, np.inf, info["lives"].astype(np.float32))  # So that no game is closed twice.
        report = Report(~state.ended, info["reward"], over, selected)
        return PoolState((handle, lives), observations, terminated | truncated), transitions, report

    def episodes(self, report: Report) -> dict[int, dict[str, float]]:
        """As `tally_rollout`. A game that ended in a reset step ends at the transition before that step."""
        unflagged = report.over & ~report.real
        self.unlogged += [self.tally.close(env) for env in unflagged[0].nonzero()[0].tolist()]
        over = report.over.copy()
        over[:-1] |= unflagged[1:]
        episodes = tally_rollout(self.tally, report._replace(over=over))
        # A curve can't go back to an earlier rollout's step, and keeps one point at a step.
        for index in range(report.real.sum()):
            if self.unlogged and index not in episodes:
                episodes[index] = self.unlogged.pop(0)
        return dict(sorted(episodes.items()))

    def step(self, actions: np.ndarray) -> tuple[Report, dict[int, dict[str, float]]]:
        """A step of a single env, called from Python. Evaluation plays through this."""
        self.state, transitions, report = self.advance_alone(self.state, actions)
        if transitions.terminated[0] or transitions.truncated[0]:
            # EnvPool spends a step on the reset. It must be over before the pool can be closed.
            self.state, _, restart = jax.block_until_ready(self.advance_alone(self.state, actions))
            if restart.over[0]:  # Such a new game has the old one's clock, and would time out early.
                self.reset()
                report = report._replace(over=restart.over)
        report = jax.tree.map(lambda array: np.asarray(array)[None], report)
        return report, self.episodes(report)
