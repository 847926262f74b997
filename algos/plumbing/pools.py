"""EnvPool"""

from __future__ import annotations

import ctypes
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from .cores import usable_cores
from .errors import explaining, require


def import_envpool() -> Any:
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    return envpool


def pool_id(env_id: str) -> str:
    """EnvPool knows each Atari game by one name."""
    return env_id.removeprefix("ALE/").replace("NoFrameskip-v4", "-v5")


def pool_family(env_id: str) -> str:
    specs = import_envpool().registration.registry.specs
    require(pool_id(env_id) in specs, f"EnvPool has no {env_id}. Check --env-id.", "env_id")
    return specs[pool_id(env_id)][0].removeprefix("envpool.")


def spare_step(env_id: str, options: dict[str, Any]) -> float:
    """The step that the pool allows past the env's limit, or infinity. `split_endings` cuts the episode before it.

    EnvPool takes an ending on its own last step for a time limit. In other families the limit is part of the rules.
    """
    only_cuts = pool_family(env_id).startswith(("classic_control", "toy_text", "box2d", "mujoco"))
    limit = (import_envpool().registration.registry.specs[pool_id(env_id)][2] | options).get("max_episode_steps")
    return limit + 1 if only_cuts and "AlohaHandOver" not in env_id and limit and limit < 2**31 - 1 else math.inf


def split_endings(pool: Any, rewards: Any, terminated: Any, truncated: Any, info: Any) -> tuple[Any, Any]:
    """A step's `terminated` and `truncated`, as Gymnasium has them: an ending on the last allowed step is both."""
    if pool.pays_at_endings:
        terminated = terminated | (truncated & (rewards != 0))
    return terminated, truncated | (info["elapsed_step"] + 1 >= pool.spare_step)


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any]) -> Any:
    # EnvPool counts the machine's cores, not the job's, and a waiting thread spins. The lightest envs need few.
    envs_per_thread = 256 if pool_family(env_id) in ("classic_control", "toy_text") else 1
    options = {"num_threads": min(math.ceil(len(seeds) / envs_per_thread), usable_cores())} | options
    threads = options["num_threads"]  # EnvPool would wait for ever on fewer than none.
    require(isinstance(threads, int) and threads >= 0, "num_threads in --env-kwargs must be 0 or more.", "env_kwargs")
    require("batch_size" not in options, "Every env steps each time: drop batch_size from --env-kwargs.", "env_kwargs")
    spare = spare_step(env_id, options)
    if spare < math.inf:
        options["max_episode_steps"] = spare
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.
    fault = f"Can't make {env_id}: check --env-kwargs, or use another env."
    lacking = explaining(f"{env_id} needs a library that won't load.", ImportError)
    with lacking, explaining(fault, TypeError, ValueError, RuntimeError, flags=("env_kwargs",)):
        pool = import_envpool().make_gymnasium(pool_id(env_id), num_envs=len(seeds), seed=seeds, **options)
    players = pool.config["max_num_players"]
    require(players == 1, f"{env_id} has {players} players, and these agents play alone. Use another env.", "env_id")
    pool.spare_step = spare
    pool.pays_at_endings = pool_family(env_id) == "minigrid"  # And at no other step.
    return pool


class PoolVector(gym.vector.VectorEnv):
    """A pool as a vector env that gives what the agent sees, and is reset by hand."""

    def __init__(self, pool: Any, rows: Callable[..., np.ndarray]) -> None:
        """`rows(observations, terminated)` gives a batch of the pool's as the agent sees them."""
        self.pool = pool
        self.rows = rows
        self.num_envs = pool.config["num_envs"]
        self.metadata = {"render_modes": ["rgb_array"], **pool.metadata}

    def replace_rows(self, batch: Any, indices: np.ndarray) -> np.ndarray:
        self.latest: np.ndarray = self.latest.copy()
        self.latest[indices] = self.rows(batch, np.zeros(len(indices), bool))
        return self.latest

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        if not options:
            return self.rows(self.pool.reset()[0], np.zeros(self.num_envs, bool)), {}
        batch, info = self.pool.reset(options["reset_mask"].nonzero()[0].astype(np.int32))
        return self.replace_rows(batch, info["env_id"]), {}

    def step(self, actions: Any) -> Any:
        batch, rewards, terminated, truncated, info = self.pool.step(actions)
        terminated, truncated = split_endings(self.pool, rewards, terminated, truncated, info)
        self.latest = self.rows(batch, terminated)
        return self.latest, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **options: Any) -> None:
        self.pool.close()
