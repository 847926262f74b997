"""Atari inside a compiled program"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .errors import explaining
from .games import GameEnvs, began_new_game, lost
from .jax_support import configure_jax
from .transitions import Transitions, pick_info
from .xla_rollouts import PoolState, Report, step_once, tally_rollout


class XlaGames(GameEnvs):
    """Training calls `advance` inside its program, from `state`. Evaluation calls `step` from Python."""

    def __init__(self, args: Any, count: int, *options: Any, **keywords: Any) -> None:
        configure_jax()
        super().__init__(args, count, *options, **keywords)
        with explaining("EnvPool has no XLA on this system. Use ppo_atari_jax.py.", RuntimeError):
            handle, _, _, self.pool_step = self.vector.pool.xla()
        lives = np.full(count, np.inf, np.float32)
        self.state = jax.device_put(PoolState((handle, lives), self.observations, jnp.zeros(count, bool)))
        self.unlogged: list[dict[str, float]] = []  # Games whose last transition was in an earlier rollout.

    def advance(self, state: PoolState, actions: Array) -> tuple[PoolState, Transitions, Report]:
        """A reset step is reported as `over` if the game before it ended in its no-ops."""
        handle, lives_before = state.handle
        handle, (observations, rewards, terminated, truncated, info) = step_once(self.pool_step, handle, actions)
        terminated |= truncated & lost(self.vector.pool, lives_before, info)
        carried = pick_info(info, self.info_keys, len(actions))
        transitions = Transitions(state.observations, actions, rewards, observations, terminated, truncated, carried)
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
