"""EnvPool inside a compiled program"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array

from .envs import VectorEnvs
from .errors import explaining, require
from .jax_rows import compiled_rows
from .jax_support import configure_jax
from .pools import PoolVector, make_pool, pool_family, split_endings
from .spaces import Spaces
from .transitions import Transitions, pick_info
from .xla_rollouts import PoolState, Report, step_once, tally_rollout


def move_other_threads(cores: set[int]) -> None:
    threads = {int(task.name) for task in Path("/proc/self/task").iterdir()}
    for thread in threads - {threading.get_native_id()}:
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


class XlaEnvs(VectorEnvs):
    """Training calls `advance` inside its program, from `state`. Evaluation calls `step` from Python."""

    def __init__(self, args: Any, count: int, *options: Any, **keywords: Any) -> None:
        configure_jax()
        super().__init__(args, count, *options, **keywords)
        self.state = PoolState(jnp.asarray(self.handle), jnp.asarray(self.observations), jnp.zeros(count, bool))
        # One thread of XLA's and one of the pool's wake each other at every step, which is twice as slow across cores.
        limited = "PLAINRL_LIMITS_THREADS" in os.environ and os.environ.get("PJRT_NPROC") == "1"
        alone = limited and self.vector.pool.config["num_threads"] == 1
        self.threads_take_turns = alone and sys.platform == "linux" and jax.default_backend() == "cpu"
        if self.threads_take_turns:
            self.callback(move_other_threads, os.sched_getaffinity(0))

    @classmethod
    def read_spaces(cls, args: Any, env: Any) -> Spaces:
        spaces = Spaces(env)
        fault = f"This script can't take {args.env_id}'s actions, {env.action_space}. Use ppo_jax.py."
        require(spaces.action_kind in ("discrete", "bounded"), fault, "env_id")
        fault = f"This script has no convolutions for {args.env_id}'s image. Use ppo_jax.py, or add --encoder mlp."
        require(not spaces.needs_encoder(args.encoder), fault, "env_id", "encoder")
        return spaces

    def open(self, seeds: list[int]) -> tuple[Any, Any]:
        env_id = self.args.env_id
        require(pool_family(env_id) != "atari", f"This script can't play {env_id}. Use ppo_atari_xla_jax.py.", "env_id")
        pool = make_pool(env_id, seeds, self.options)
        masks = {"obs:action_mask", "info:legal_action_mask"} & pool.spec.state_array_spec.keys()
        fault = f"This script can't obey {env_id}'s action mask. Use ppo_jax.py, or add --no-action-mask."
        require(not (masks and self.args.action_mask), fault, "env_id", "action_mask")
        fault = f"EnvPool has no XLA for {env_id} on this system. Use ppo_jax.py."
        with explaining(fault, RuntimeError), jax.enable_x64(True):  # MuJoCo is float64.
            self.handle, _, _, self.pool_step = pool.xla()
        spaces = self.read_spaces(self.args, pool)
        flatten = jax.jit(functools.partial(compiled_rows, spaces))
        return PoolVector(pool, lambda batch, terminated: np.array(flatten(batch))), spaces

    def advance(self, state: PoolState, actions: Array) -> tuple[PoolState, Transitions, Report]:
        with jax.enable_x64(True):
            legal = self.spaces.env_actions(actions)
            legal = legal.astype(np.int32) if self.spaces.action_kind == "discrete" else legal
            handle, (batch, rewards, terminated, truncated, info) = step_once(self.pool_step, state.handle, legal)
            observations = compiled_rows(self.spaces, batch)
            rewards = rewards.astype(np.float32)
            selected = {key: info[key].astype(np.float32) for key in self.args.log_info if key in info}
            carried = pick_info(info, self.info_keys, len(actions))
        terminated, truncated = split_endings(self.vector.pool, rewards, terminated, truncated, info)
        transitions = Transitions(state.observations, actions, rewards, observations, terminated, truncated, carried)
        # An episode that was cut can't be reset from here. It takes its spare step, which is no more real than a reset.
        ended = terminated | truncated
        report = Report(~state.ended, rewards, ended, selected, info["elapsed_step"] > self.vector.pool.spare_step)
        return PoolState(handle, observations, ended), transitions, report

    def episodes(self, report: Report) -> dict[int, dict[str, float]]:
        if self.threads_take_turns:  # This thread stays free, so that Linux can lead them all to an idle core.
            move_other_threads({psutil.Process().cpu_num()})
        require(np.isfinite(report.scores).all(), "The env gave a reward that is not finite.")
        episodes = tally_rollout(self.tally, report)
        longest = max([self.tally.lengths.max(), *(scalars["charts/episodic_length"] for scalars in episodes.values())])
        fault = f"EnvPool ignores max_episode_steps in {self.args.env_id}. Use ppo_jax.py."
        require(longest <= self.max_steps and not np.any(report.overdue), fault)
        return episodes
