"""How the plumbing gets at the parts of a script, and tells its runs from those of other scripts."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_type_hints

from .checkpoints import load_checkpoint
from .errors import OtherRunError, RunError, explaining
from .protocols import Args

# A run of version 0.1.0 has only the hash of its script. This is how those of the unedited scripts begin.
FIRST_RELEASE = """
a1c141=c51 7ba96f=c51_atari c36e4e=c51_atari_jax e1ae94=c51_jax b96cd2=ddpg 2695f9=ddpg_jax 75ccdc=dqn f787b5=dqn_atari
4c8fbf=dqn_atari_jax b64a81=dqn_jax 2ce8c4=ppo 2a7bf4=ppo_atari dfd6e6=ppo_atari_jax 18efc8=ppo_atari_xla_jax
e0c8a0=ppo_jax 7a29af=ppo_xla_jax b70a85=sac 7bdd7b=sac_jax 4f6f44=sarsa ede675=sarsa_jax 5448fb=td3 c6e173=td3_jax
"""


class Script(NamedTuple):
    name: str | None  # Its SCRIPT_NAME, which a copy keeps. Scripts from version 0.1.0 have none.
    path: Path
    args_class: type
    agent_class: type
    envs_class: Any
    env_options: Callable[..., dict[str, Any]]
    train: Callable[..., dict[str, Any]]
    evaluate: Callable[..., list[float]]
    space_records: Callable[..., list[Any]]
    former_defaults: dict[str, Any]

    def hash(self) -> str:
        return hashlib.sha256(self.path.read_bytes()).hexdigest()

    def open_run(self, folder: Path) -> tuple[Args, dict[str, Any]]:
        """A run's flags, and all of its config.json. A flag that is newer than the run takes its default."""
        hints = get_type_hints(self.args_class)
        fault = f"{folder} holds no run of this script. Check the path and the script."
        with explaining(fault, OSError, ValueError, LookupError, TypeError, AttributeError):
            config = json.loads((folder / "config.json").read_bytes())
            config["id"] = str(config["id"])
            self.require_own(folder, config)
            flags = {name: from_json(value, hints.get(name)) for name, value in config["args"].items()}
            return self.args_class(**flags), config

    def load_run(self, folder: Path, config: dict[str, Any], **parts: Any) -> None:
        try:
            load_checkpoint(folder, **parts)
        except RunError as error:
            if config:
                error.add_note(f"The run was started by {started_by(config)}.")
            raise

    def require_own(self, folder: Path, config: dict[str, Any]) -> None:
        flags = config["args"]
        names = dict(pair.split("=") for pair in FIRST_RELEASE.split())
        if released := names.get(config.get("script_hash", "")[:6]):
            config.setdefault("script", {"name": released, "file": f"{released}.py"})
        their_name = config.get("script", {}).get("name")
        ours = [field.name for field in dataclasses.fields(self.args_class)]
        if their_name and self.name:
            other = their_name != self.name
        else:  # A copy from version 0.1.0 has no name. But a run is named after it by default, and has all its flags.
            renamed = flags["exp_name"] not in (self.name, self.path.stem)
            first_flags = set(ours[: ours.index("seed")]) | ({"cuda"} & set(ours))
            other = renamed and not first_flags <= set(flags) and not (folder / "checkpoint.npz").exists()
        unknown = [name for name in flags if name not in ours]
        if other or unknown:
            detail = "" if other else f", which had the flag {unknown[0]}"
            cause = f"{folder} was started by {started_by(config)}{detail}, not by this {self.path.name}."
            raise OtherRunError(cause, "Use that script, or a new --run-dir.")


def started_by(config: dict[str, Any]) -> str:
    script = config.get("script", {"name": None, "file": f"{config['args']['exp_name']}.py"})
    is_copy = script["name"] not in (None, Path(script["file"]).stem)
    return script["file"] + (f" (a copy of {script['name']}.py)" if is_copy else "")


def from_json(value: Any, hint: Any) -> Any:
    """JSON has neither tuples nor paths."""
    if isinstance(value, list):
        return tuple(value)
    options = get_args(hint) or (hint,)
    if isinstance(value, str) and options[0] is Path:
        return Path(value)
    return value
