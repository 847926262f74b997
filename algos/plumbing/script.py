"""How the plumbing gets at the parts of a script."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from .errors import explaining
from .protocols import Args


class Script(NamedTuple):
    path: Path
    args_class: type
    agent_class: type
    envs_class: type
    env_options: Callable[..., dict[str, Any]]
    train: Callable[..., dict[str, Any]]
    evaluate: Callable[..., list[float]]

    def read_config(self, folder: Path) -> tuple[Args, str]:
        """A run's flags and its id. A flag that is newer than the run takes its default."""
        hints = get_type_hints(self.args_class)
        with explaining(f"{folder} holds no run of this script. Check the path and the script.", Exception):
            config = json.loads((folder / "config.json").read_bytes())
            flags = {name: from_json(value, hints.get(name)) for name, value in config["args"].items()}
            return self.args_class(**flags), config["id"]


def from_json(value: Any, hint: Any) -> Any:
    """JSON has neither tuples nor paths."""
    if isinstance(value, list):
        return tuple(value)
    options = get_args(hint) or (hint,)
    if isinstance(value, str) and options[0] is Path:
        return Path(value)
    return value
