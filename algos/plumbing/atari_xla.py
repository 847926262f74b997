"""Atari games inside a compiled program."""

from __future__ import annotations

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .atari import Spaces, make_games
from .compiled_rollouts import PoolState, Report, tally_rollout
from .episodes import Tally
from .errors import explaining
from .jax_support import dispatch_directly
from .protocols import Args
from .spaces import Transitions
from .streams import derive_seeds


class Envs(contextlib.ExitStack):
    """Atari inside a compiled program. Transitions have clipped rewards and end with each life; episodes are games."""

    def __init__(self, args: Args, count: int, stream: str, max_steps: float = math.inf) -> None:
        super().__init__()
        dispatch_directly()
        self.args = args
        self.vector = make_games(args, derive_seeds(args.seed, stream, count), max_steps)
        self.callback(self.vector.close)
        with explaining("EnvPool has no XLA on this system. Use ppo_atari_jax.py.", RuntimeError):
            handle, _, _, self.pool_step = self.vector.xla()
        self.spaces = Spaces(self.vector.single_observation_space.shape, int(self.vector.single_action_space.n))
        self.state = jax.device_put(PoolState(handle, self.vector.reset()[0], jnp.zeros(count, bool)))
        self.tally = Tally(count, args.log_info)
        self.advance_alone = jax.jit(self.advance)

    @property
    def observations(self) -> np.ndarray:
        return np.asarray(self.state.observations)

    def advance(self, state: PoolState, actions: Array) -> tuple[PoolState, Transitions, Report]:
        handle, (observations, rewards, terminated, truncated, info) = self.pool_step(state.handle, actions)
        transitions = Transitions(state.observations, actions, rewards, observations, terminated, truncated)
        selected = {key: info[key] for key in self.args.log_info if key in info}
        over = (info["terminated"] != 0) | truncated
        report = Report(~state.ended, info["reward"], over, selected)
        return PoolState(handle, observations, terminated | truncated), transitions, report

    def episodes(self, report: Report) -> dict[int, dict[str, float]]:
        return tally_rollout(self.tally, report)

    def step(self, actions: np.ndarray) -> tuple[Report, dict[int, dict[str, float]]]:
        """A step of a single env, called from Python. Evaluation plays through this."""
        self.state, transitions, report = self.advance_alone(self.state, actions)
        if transitions.terminated[0] or transitions.truncated[0]:
            # EnvPool spends a step on the reset. It must be over before the pool can be closed.
            self.state, *_ = jax.block_until_ready(self.advance_alone(self.state, actions))
        report = jax.tree.map(lambda array: np.asarray(array)[None], report)
        return report, self.episodes(report)
