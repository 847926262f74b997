"""The last lines of every script. They hand its own parts to the plumbing, and give what programs call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tyro

from .command import run_command
from .envs import Envs
from .evaluation import play_episodes, restore_agent
from .policy import SavedPolicy
from .pools import env_options
from .protocols import FORMER_DEFAULTS, SCRIPT_NAME, Agent, Args, train
from .run import ScriptRun
from .script import Script
from .space_records import space_records
from .streams import sparing_torch_settings
from .translators import Translator


def this_script() -> Script:
    parts = Args, Agent, Envs, env_options, train, evaluate, space_records, FORMER_DEFAULTS
    return Script(SCRIPT_NAME, Path(__file__), *parts)


class Run(ScriptRun):
    def __init__(self, args: Args) -> None:
        super().__init__(this_script(), args)


def read_config(folder: Path) -> tuple[Args, str]:
    """A run's flags and its id."""
    args, config = this_script().open_run(folder)
    return args, config["id"]


def load_agent(folder: str | Path, args: Args | None = None) -> Agent:
    """The agent that a run saved. It works in the networks' units: to play an env, use `load_policy`."""
    with sparing_torch_settings():
        return restore_agent(this_script(), Path(folder), args)


def load_policy(folder: str | Path, env: Any = None, **flags: Any) -> SavedPolicy:
    """`policy(observation)` gives an action for `env.step`, and `policy.reset()` starts an episode.

    Without `env`, the run's own is made once, for its spaces. `flags` are laid over the run's, as in `cuda=False`.
    """
    return SavedPolicy(this_script(), Translator, Path(folder), env, flags)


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
