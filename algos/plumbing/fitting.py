"""Whether a saved agent fits another env or script, beyond the sizes of its networks."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import notice, require
from .protocols import Args
from .script import Script


def seen_parts(record: list[Any], args: Args, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """The parts of a recorded observation space that the networks read, in their order."""
    kind, *arguments = record
    if kind not in ("Dict", "Tuple"):
        return {path: record}
    parts: dict[tuple[Any, ...], Any] = {}
    for key, member in arguments[0] if kind == "Dict" else enumerate(arguments[0]):
        chosen = key in (getattr(args, "obs_keys", ()) or [key])
        is_mask = key == "action_mask" and getattr(args, "action_mask", False)
        if path or (chosen and not is_mask):
            parts |= seen_parts(member, args, (*path, key))
    return parts


def compare_records(folder: Path, config: dict[str, Any], saved: Args, args: Args, records: list[Any]) -> None:
    """Spaces of equal sizes may still differ. Other parts are refused, but other bounds may be meant."""
    recorded = (config.get("spaces") or {}).get("records")
    if not recorded:
        return
    old_observations, old_actions = json.loads(recorded)
    new_observations, new_actions = json.loads(json.dumps(records))
    old = seen_parts(old_observations, saved)
    new = seen_parts(new_observations, args)
    # A mask from the info makes a lone part into an entry named "observation".
    names = [["/".join(map(str, path)) or "observation" for path in parts] for parts in (old, new)]
    names = [[name.removeprefix("observation/") for name in listed] for listed in names]
    fault = f"{folder} was trained on the observation's parts {names[0]}, in that order, but this env has {names[1]}."
    require(names[0] == names[1], fault, "env_id", "obs_keys")
    for what, before, now in ("observations", [*old.values()], [*new.values()]), ("actions", old_actions, new_actions):
        if before != now:
            notice(f"{folder} was trained on the {what} {before!s:.200}, not {now!s:.200}. Is a wrapper missing?")


def point_out_other_script(script: Script, folder: Path, config: dict[str, Any]) -> None:
    """An edited copy may have the same weights, and use them otherwise."""
    trainer = config.get("script", {}).get("file")
    if trainer != script.path.name and config.get("script_hash") != script.hash():
        notice(
            f"{folder} was trained by {trainer or 'another file'}, whose networks may differ from {script.path.name}'s."
        )
