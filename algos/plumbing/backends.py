"""Makes the vector env that --env-backend names."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import gymnasium as gym

from .errors import explaining, refusal, require
from .protocols import Args
from .single_envs import EnvRecipe, find_env_spec


def env_options(args: Args) -> dict[str, Any]:
    options = json.loads(args.env_kwargs)
    if args.capture_video:
        options["render_mode"] = "rgb_array"
    return options


def atari_hint(env_id: str) -> str:
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id or env_id.endswith("-v5"):
        return " For an Atari game, use ppo_atari.py, dqn_atari.py, c51_atari.py or one of their JAX twins."
    return ""


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any], atari: bool = False) -> Any:
    """EnvPool's envs, one for each seed. `atari` says whether the script is one for Atari games."""
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    threads = options.get("num_threads", 0)  # EnvPool would wait for ever on fewer than none.
    require(isinstance(threads, int) and threads >= 0, "num_threads in --env-kwargs must be 0 or more.", "env_kwargs")
    require("batch_size" not in options, "Every env steps each time: drop batch_size from --env-kwargs.", "env_kwargs")
    if sys.platform == "linux":  # EnvPool counts the machine's cores, not the job's, and a waiting thread spins.
        options = {"num_threads": min(len(seeds), len(os.sched_getaffinity(0)))} | options
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.

    hint = "" if atari else atari_hint(env_id)
    specs = envpool.registration.registry.specs
    require(env_id in specs, f"EnvPool has no {env_id}. Check --env-id.{hint}", "env_id")
    is_game = specs[env_id][0] == "envpool.atari"
    cure = " It is no Atari game: use the script without _atari in its name." if atari else hint
    require(is_game == atari, f"This script can't play {env_id}.{cure}", "env_id")
    fault = f"Can't make {env_id}: check --env-kwargs."
    with explaining(fault, TypeError, ValueError, RuntimeError, flags=("env_kwargs",)):
        pool = envpool.make_gymnasium(env_id, num_envs=len(seeds), seed=seeds, **options)
    players = pool.config["max_num_players"]
    require(players == 1, f"{env_id} has {players} players, and these agents play alone. Use another env.", "env_id")
    return pool


@contextlib.contextmanager
def holding_back_ctrl_c() -> Iterator[None]:
    """Workers that are started in the block can't be hit by Ctrl-C until they have a handler for it."""
    with contextlib.ExitStack() as stack:
        if os.name == "posix":
            resource_tracker.ensure_running()  # Starting this would let the signal through again.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def info_keys(args: Args) -> tuple[str, ...]:
    return (*args.log_info, "plainrl_own_reward") if args.env_wrappers else args.log_info


def make_envs(args: Args, seeds: list[int]) -> Any:
    """A vector env with one env for each seed. Gymnasium's never resets by itself."""
    options = env_options(args)
    if args.env_backend == "envpool":
        fault = "EnvPool's envs can't be wrapped. Use --env-backend gymnasium, or EnvPool's options in --env-kwargs."
        require(not args.env_wrappers, fault, "env_wrappers", "env_backend")
        return make_pool(args.env_id, seeds, options)
    if args.capture_video and sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Needs no display.
    if ":" in args.env_id or args.env_wrappers:
        sys.path.insert(0, str(Path.cwd()))
    try:
        spec = find_env_spec(args.env_id)
        masked = getattr(args, "action_mask", False)
        recipe = EnvRecipe(spec, options, args.env_wrappers, args.obs_keys, masked, info_keys(args))
        if args.env_backend == "gymnasium":
            makers = [functools.partial(recipe.make, seed) for seed in seeds]
            return gym.vector.SyncVectorEnv(makers, autoreset_mode="Disabled")
        makers = [functools.partial(recipe.make_for_worker, seed, os.getpid()) for seed in seeds]
        with holding_back_ctrl_c():  # Spawned, because a worker that is forked after JAX has started may deadlock.
            return gym.vector.AsyncVectorEnv(makers, autoreset_mode="Disabled", context="spawn")
    except (gym.error.Error, ModuleNotFoundError, TypeError) as error:
        if isinstance(error, TypeError) and not any(f"argument '{key}'" in str(error) for key in options):
            raise  # The env's own bug, not a misspelt option.
        hint = "" if args.env_id in gym.registry else atari_hint(args.env_id)
        fault = f"Can't make {args.env_id}: check --env-id and --env-kwargs. {error}{hint}"
        raise refusal(fault, "env_id", "env_kwargs") from error
