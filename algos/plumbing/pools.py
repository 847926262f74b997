"""Makes EnvPool's envs, and gives Atari games their usual options."""

from __future__ import annotations

import ctypes
import json
import math
import sys
import warnings
from typing import Any

from .errors import explaining, require
from .protocols import Args
from .threads import usable_cores


def import_envpool() -> Any:
    with explaining("EnvPool needs pip install envpool, libegl1 and libopengl0.", ImportError, OSError):
        if sys.platform == "linux":  # Unless this comes first, EnvPool 1.2.5 aborts when MuJoCo renders.
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
        import envpool
    return envpool


def game_id(env_id: str) -> str:
    return env_id.removeprefix("ALE/").replace("NoFrameskip-v4", "-v5")


def env_family(env_id: str) -> str | None:
    return import_envpool().registration.registry.specs.get(env_id, [None])[0]


def is_game(env_id: str) -> bool:
    return env_family(game_id(env_id)) == "envpool.atari"


def env_options(args: Args) -> dict[str, Any]:
    """For a game, EnvPool does the rest: 1 to 30 no-ops, fire on reset, skip 4, 84 x 84 grey, and 4 frames stacked."""
    options: dict[str, Any] = {}
    if args.env_backend == "envpool" and is_game(args.env_id):
        options = {
            "episodic_life": True,
            "reward_clip": True,
            "repeat_action_probability": 0.25 if args.env_id.startswith("ALE/") else 0.0,
            "max_episode_steps": 27_000,
        }
    options |= json.loads(args.env_kwargs)
    if args.capture_video:
        options["render_mode"] = "rgb_array"
    return options


def atari_hint(env_id: str) -> str:
    if env_id.startswith("ALE/") or "NoFrameskip" in env_id or env_id.endswith("-v5"):
        return (
            " For Atari, use ppo_atari.py, dqn_atari.py, c51_atari.py, or ppo.py --env-backend envpool --encoder cnn."
        )
    return ""


def make_pool(env_id: str, seeds: list[int], options: dict[str, Any], atari: bool = False) -> Any:
    """EnvPool's envs, one for each seed. `atari` says whether the caller keeps track of lives and raw scores."""
    envpool = import_envpool()
    threads = options.get("num_threads", 0)  # EnvPool would wait for ever on fewer than none.
    require(isinstance(threads, int) and threads >= 0, "num_threads in --env-kwargs must be 0 or more.", "env_kwargs")
    require("batch_size" not in options, "Every env steps each time: drop batch_size from --env-kwargs.", "env_kwargs")
    # EnvPool counts the machine's cores, not the job's, and a waiting thread spins. The lightest envs need few.
    light = env_family(env_id) in ("envpool.classic_control", "envpool.toy_text")
    options = {"num_threads": min(math.ceil(len(seeds) / (256 if light else 1)), usable_cores())} | options
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")  # EnvPool's spaces set this off.

    require(atari or not is_game(env_id), f"This script can't play {env_id}.{atari_hint(env_id)}", "env_id")
    require(env_id in envpool.registration.registry.specs, f"EnvPool has no {env_id}. Check --env-id.", "env_id")
    fault = f"This script can't play {env_id}. It is no Atari game: use the script without _atari in its name."
    require(is_game(env_id) or not atari, fault, "env_id")
    fault = f"Can't make {env_id}: check --env-kwargs, or use another env."
    with explaining(fault, TypeError, ValueError, RuntimeError, flags=("env_kwargs",)):
        pool = envpool.make_gymnasium(env_id, num_envs=len(seeds), seed=seeds, **options)
    players = pool.config["max_num_players"]
    require(players == 1, f"{env_id} has {players} players, and these agents play alone. Use another env.", "env_id")
    return pool
