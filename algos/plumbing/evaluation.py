"""Plays an agent without training it."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import inspect
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from .errors import RunError, require
from .protocols import Agent, Args
from .script import Script
from .signals import raise_if_stopped
from .streams import derive_seeds


def clear_memory(player: Agent, step: Any = None) -> None:
    """A recurrent agent forgets at the start, and after a step that ends an episode or a life, as in training."""
    if hasattr(player, "start_episodes") and (step is None or step.terminated[0] or step.truncated[0]):
        player.start_episodes()


def acting_options(args: Args, agent: Agent) -> dict[str, Any]:
    """For `act`. With --eval-stochastic, they are those of the last step of training."""
    if not args.eval_stochastic:
        return {}
    epsilon = 0.0 if getattr(args, "noisy", False) else getattr(args, "end_e", 0.0)  # Noisy weights take its place.
    options = {"explore": True, "epsilon": epsilon}
    return {name: value for name, value in options.items() if name in inspect.signature(agent.act).parameters}


def play_episode(envs: Any, player: Agent, videos: Path | None, **options: Any) -> float:
    """The return of the single env's next episode."""
    with contextlib.ExitStack() as stack:
        if videos:
            import imageio.v2 as imageio

            videos.mkdir(exist_ok=True)
            rate = envs.vector.metadata.get("render_fps", 30)
            video = imageio.get_writer(videos / f"{time.time_ns()}.mp4", fps=rate, macro_block_size=2)
            stack.callback(video.close)
        while True:
            raise_if_stopped()
            if videos:
                video.append_data(envs.vector.render()[0])
            transitions, episodes = envs.step(player.act(envs.observations, **options))
            clear_memory(player, transitions)
            if episodes:
                return episodes[0]["charts/episodic_return"]


def evaluation_args(args: Args) -> Args:
    options = json.loads(args.env_kwargs) | json.loads(args.eval_env_kwargs)
    return dataclasses.replace(args, env_kwargs=json.dumps(options))


def play_episodes(script: Script, args: Args, agent: Agent, videos: Path | None) -> list[float]:
    """Episodes are played one after another in one env, so that short ones aren't favoured."""
    player = copy.copy(agent)
    player.generator = np.random.default_rng(derive_seeds(args.seed, "player"))  # Spares the training stream.
    clear_memory(player)
    with script.envs_class(evaluation_args(args), 1, "evaluation", args.eval_max_steps) as envs:
        fault = "The agent can't play the evaluation's env, which has other spaces than training's."
        require(envs.spaces == getattr(agent, "spaces", envs.spaces), fault, "eval_env_kwargs")
        options = acting_options(args, player)
        return [play_episode(envs, player, videos, **options) for _ in range(args.eval_episodes)]


def describe_spaces(envs: Any) -> dict[str, Any]:
    """What the agent's networks are built for, and the same in words."""
    observations = envs.vector.single_observation_space
    text = f"observations {observations!s:.200} and actions {envs.vector.single_action_space!s:.200}"
    sizes = [*envs.spaces, *getattr(envs.spaces, "details", ())]
    return {"sizes": json.dumps(sizes), "text": " ".join(text.split())}


def require_same_spaces(folder: Path, trained: dict[str, Any] | None, envs: Any) -> None:
    if trained and envs:
        given = describe_spaces(envs)
        fault = f"{folder} was trained on {trained['text']}, but this env has {given['text']}."
        require(trained["sizes"] == given["sizes"], fault, "env_id")


def open_trained_run(script: Script, folder: Path, args: Args | None = None) -> tuple[Args, dict[str, Any], Any]:
    """A single run's flags, its config.json, and its spaces if those are known or differ from the env's of `args`."""
    saved, config = script.open_run(folder)
    fault = f"{folder} holds several seeds. Name the folder of one, such as {folder / str(saved.seed)}."
    require(getattr(saved, "num_seeds", 1) == 1, fault)
    spaces = config.get("spaces")
    if args and not spaces and (saved.env_id, saved.env_kwargs) != (args.env_id, args.env_kwargs):
        # Version 0.1.0 recorded no spaces. Its env may be one that can't be made here.
        with contextlib.suppress(RunError), script.envs_class(saved, 1, "evaluation") as envs:
            spaces = describe_spaces(envs)
    return saved, config, spaces


def restore_agent(script: Script, folder: Path, args: Args | None) -> Any:
    has_config = (folder / "config.json").exists() or not args
    saved, config, trained = open_trained_run(script, folder, args) if has_config else (args, {}, None)
    args = args or saved
    with script.envs_class(args, 1, "evaluation") as envs:
        require_same_spaces(folder, trained, envs)
        agent = script.agent_class(args, envs.spaces)
    script.load_run(folder, config, agent=agent)
    return agent
