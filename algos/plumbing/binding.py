"""The last lines of every script. They hand its own parts to the plumbing, and give what programs call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import tyro

from .command import run_command
from .envs import Envs
from .evaluation import play_episodes, restore_agent
from .pools import env_options
from .protocols import SCRIPT_NAME, Agent, Args, train
from .run import ScriptRun
from .script import Script
from .streams import sparing_torch_settings


def this_script() -> Script:
    return Script(SCRIPT_NAME, Path(__file__), Args, Agent, Envs, env_options, train, evaluate)


class Run(ScriptRun):
    def __init__(self, args: Args) -> None:
        super().__init__(this_script(), args)


def read_config(folder: Path) -> tuple[Args, str]:
    """A run's flags and its id."""
    args, config = this_script().open_run(folder)
    return args, config["id"]


def load_agent(folder: str | Path, args: Args | None = None) -> Agent:
    """The agent that a run saved. `agent.act(observations)` plays it."""
    with sparing_torch_settings():
        return restore_agent(this_script(), Path(folder), args)


def evaluate(args: Args, agent: Agent, videos: Path | None = None) -> list[float]:
    """The returns of --eval-episodes whole episodes."""
    return play_episodes(this_script(), args, agent, videos)


@dataclasses.dataclass(frozen=True)
class Command:
    training: tyro.conf.OmitArgPrefixes[Args]
    resume: Path | None = None  # Go on with the run in this folder, with its saved flags filled in
    evaluate: Path | None = None  # Play the agent saved in this folder, and train nothing


def main(argv: Sequence[str] | None = None) -> None:
    run_command(this_script(), Command, argv, __doc__)
