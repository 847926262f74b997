"""Lets a run go on with the defaults that it was started with, after the script's have changed."""

from __future__ import annotations

import dataclasses
from typing import Any

from .protocols import Args
from .script import Script, from_json


def first_defaults(script: Script, config: dict[str, Any]) -> dict[str, Any]:
    """Of the flags whose default has changed, as they were when the run was started."""
    if config:
        recorded = {name: from_json(value, None) for name, value in config.get("defaults", {}).items()}
        return script.former_defaults | recorded
    return {name: getattr(script.args_class, name) for name in script.former_defaults}


def with_first_defaults(script: Script, args: Args, saved: Args, config: dict[str, Any]) -> Args:
    """A flag that was at its default then, and is at its default now, keeps its saved value."""
    kept = {}
    for name, default in first_defaults(script, config).items():
        if getattr(saved, name) == default and getattr(args, name) == getattr(script.args_class, name):
            kept[name] = default
    return dataclasses.replace(args, **kept) if kept else args
