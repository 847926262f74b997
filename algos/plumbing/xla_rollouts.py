"""Compiled rollouts"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from .errors import require
from .tally import Tally


class PoolState(NamedTuple):
    """What a compiled program carries from one step of the envs to the next."""

    handle: Any  # EnvPool's token, with Atari's lives beside it. Passing it on keeps the steps in order.
    observations: Any
    ended: Array  # These envs' next steps count for nothing: EnvPool resets them, or they were cut.


class Report(NamedTuple):
    """What the host needs to count a compiled rollout's steps and log its episodes. Arrays are (steps, envs)."""

    real: Any  # False for a step that EnvPool spent on a reset, or took past the time limit.
    scores: Any  # Raw rewards.
    over: Any  # The step ended an episode.
    info: dict[str, Any]  # The --log-info values.
    overdue: Any = False  # The env has gone on past the limit that EnvPool was given.


def step_once(pool_step: Any, handle: Any, actions: Array) -> Any:
    """Without the barrier, XLA on a GPU may call EnvPool again for each use of the result, and get blank frames."""
    return jax.lax.optimization_barrier(pool_step(handle, actions))


def tally_rollout(tally: Tally, report: Report) -> dict[int, dict[str, float]]:
    """The scalars of each finished episode, by the index of its last transition among the rollout's real ones."""
    indices = report.real.cumsum().reshape(report.real.shape) - 1
    episodes = {}
    for env, real in enumerate(report.real.T):
        steps = real.nonzero()[0]
        episode_starts = report.over[steps, env].nonzero()[0] + 1
        for span in np.split(steps, episode_starts):
            tally.returns[env] += report.scores[span, env].sum(dtype=np.float64)
            tally.lengths[env] += len(span)
            for key, values in report.info.items():
                require(values.ndim == 2, f"--log-info {key} must be one number.")
                tally.values[env, key] += values[span, env].astype(float).tolist()
            if len(span) and report.over[span[-1], env]:
                episodes[indices.item(span[-1], env)] = tally.close(env)
    return dict(sorted(episodes.items()))
