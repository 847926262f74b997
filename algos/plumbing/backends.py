"""Makes the vector env that --env-backend names."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import gymnasium as gym

from .errors import refusal
from .pools import atari_hint, env_options, make_pool
from .protocols import Args
from .single_envs import EnvRecipe, find_env_spec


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
