"""A script's command line."""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import tyro

from .errors import RunError, require
from .evaluation import restore_agent
from .script import Script


def parse_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> Any:
    """With --resume or --evaluate, the run's saved flags take the place of the defaults."""
    command: Any = tyro.cli(command_class, args=argv, description=description)
    places = [place for place in (command.resume, command.evaluate, command.training.run_dir) if place]
    require(len(places) < 2, "Give only one of --run-dir, --resume and --evaluate.")
    folder = command.resume or command.evaluate
    if not folder:
        return command
    saved = dataclasses.replace(script.read_config(folder)[0], run_dir=str(folder))
    if command.evaluate:
        saved = dataclasses.replace(saved, capture_video=False, eval_episodes=saved.eval_episodes or 10)
    return tyro.cli(command_class, args=argv, default=command_class(saved))


def run_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> None:
    try:
        command = parse_command(script, command_class, argv, description)
        args = command.training
        if command.evaluate:
            folder = command.evaluate
            videos = folder / "videos" if args.capture_video else None
            returns = script.evaluate(args, restore_agent(script, folder, args), videos)
        else:
            result = script.train(args)
            folder = result["run_dir"]
            returns = result["eval_returns"]
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. --resume with the run's folder goes on from its last checkpoint.")
    print(f"eval_return={fmean(returns) if returns else math.nan} run_dir={folder}")
