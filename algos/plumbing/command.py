"""A script's command line."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, get_args, get_origin, get_type_hints

import tyro

from .errors import RunError, require
from .evaluation import restore_agent
from .flags import as_flag
from .former_defaults import with_first_defaults
from .script import Script
from .threads import limit_jax_threads


def respell(word: str, hint: Any) -> list[str]:
    """A flag's value as tyro takes it. People write a count as 1e6, and a W&B sweep writes a tuple as [64, 64]."""
    if get_origin(hint) is tuple:
        members = word.strip("[]").replace(",", " ").split() if word.startswith("[") else [word]
        return [spelling for member in members for spelling in respell(member.strip("'"), get_args(hint)[0])]
    with contextlib.suppress(ValueError):
        if hint in (int, int | None) and not word.isdigit() and float(word).is_integer():
            return [str(int(float(word)))]
    return [word]


def respell_flags(argv: Sequence[str], args_class: type) -> list[str]:
    hints = get_type_hints(args_class)
    words: list[str] = []
    name = ""  # Of the flag whose value is being read.
    for word in argv:
        value = word
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            name = flag[2:].replace("-", "_")
            words.append(flag)
            if not equals:
                continue
            if hints.get(name) is not bool and respell(value, hints.get(name)) == [value]:
                words[-1] = word  # After `=`, a value can't be taken for a flag.
                continue
        if hints.get(name) is bool and value.lower() in ("true", "false", "1", "0"):
            words[-1] = as_flag(name if value.lower() in ("true", "1") else f"no_{name}")
        else:
            words += respell(value, hints.get(name))
    return words


def require_no_new_default(script: Script, command_class: type, argv: list[str], args: Any) -> None:
    """A run keeps its former defaults. If the command itself gives the new value, that must not pass unheeded."""
    if not (script.former_defaults and args.run_dir and Path(args.run_dir, "config.json").exists()):
        return
    kept = with_first_defaults(script, args, *script.open_run(Path(args.run_dir)))
    given: Any = tyro.cli(command_class, args=argv, default=command_class(kept))
    for name in script.former_defaults:
        value = getattr(kept, name)
        fault = f"{args.run_dir} has {as_flag(name)} {value}. Keep that, or use a new --run-dir."
        require(getattr(given.training, name) == value, fault, name)


def parse_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> Any:
    """With --resume or --evaluate, the run's saved flags take the place of the defaults."""
    argv = respell_flags(sys.argv[1:] if argv is None else argv, script.args_class)
    command: Any = tyro.cli(command_class, args=argv, description=description)
    places = [place for place in (command.resume, command.evaluate, command.training.run_dir) if place]
    require(len(places) < 2, "Give only one of --run-dir, --resume and --evaluate.")
    folder = command.resume or command.evaluate
    if not folder:
        require_no_new_default(script, command_class, argv, command.training)
        return command
    saved = dataclasses.replace(script.open_run(folder)[0], run_dir=str(folder))
    if command.evaluate:
        saved = dataclasses.replace(saved, capture_video=False, eval_episodes=saved.eval_episodes or 10)
    return tyro.cli(command_class, args=argv, default=command_class(saved))


def run_command(script: Script, command_class: type, argv: Sequence[str] | None, description: str | None) -> None:
    try:
        command = parse_command(script, command_class, argv, description)
        args = command.training
        limit_jax_threads(args, script.env_options(args))  # Not in `train`: a user's own program may need them all.
        if command.evaluate:
            folder = command.evaluate
            videos = folder / "videos" if args.capture_video else None
            returns = script.evaluate(args, restore_agent(script, folder, args), videos)
        else:
            result = script.train(args)
            folder = result["run_dir"]
            returns = result["eval_returns"]
    except RunError as error:
        sys.exit(" ".join([f"error: {error}", *getattr(error, "__notes__", [])]))
    except KeyboardInterrupt:
        sys.exit(130)  # As a shell reports Ctrl-C. A run that had started has said how to go on.
    print(f"eval_return={fmean(returns) if returns else math.nan} run_dir={folder}")
