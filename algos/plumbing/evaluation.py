"""Plays an agent without training it."""

from __future__ import annotations

import contextlib
import copy
import time
from pathlib import Path
from typing import Any

import imageio.v2 as imageio
import numpy as np

from .checkpoints import load_checkpoint
from .protocols import Agent, Args
from .script import Script
from .streams import derive_seeds


def play_episode(envs: Any, player: Agent, videos: Path | None) -> float:
    """The return of the single env's next episode."""
    with contextlib.ExitStack() as stack:
        if videos:
            videos.mkdir(exist_ok=True)
            rate = envs.vector.metadata.get("render_fps", 30)
            video = imageio.get_writer(videos / f"{time.time_ns()}.mp4", fps=rate, macro_block_size=2)
            stack.callback(video.close)
        while True:
            if videos:
                video.append_data(envs.vector.render()[0])
            _, episodes = envs.step(player.act(envs.observations))
            if episodes:
                return episodes[0]["charts/episodic_return"]


def play_episodes(script: Script, args: Args, agent: Agent, videos: Path | None) -> list[float]:
    """Episodes are played one after another in one env, so that short ones aren't favoured."""
    player = copy.copy(agent)
    player.generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # Spares the training stream.
    with script.envs_class(args, 1, "evaluation", args.eval_max_steps) as envs:
        return [play_episode(envs, player, videos) for _ in range(args.eval_episodes)]


def restore_agent(script: Script, folder: Path, args: Args | None) -> Any:
    args = args or script.read_config(folder)[0]
    with script.envs_class(args, 1, "evaluation") as envs:
        agent = script.agent_class(args, envs.spaces)
    load_checkpoint(folder, agent=agent)
    return agent
