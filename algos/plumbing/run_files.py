"""The files in a run's folder. It may hold others, which are never touched."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from .checkpoints import replacing

RUN_FILES = ("config.json", "checkpoint.npz", "result.json")


def event_files(folder: Path) -> list[Path]:
    """Ours alone. Other writers end a name with their host."""
    paths = folder.glob("events.out.tfevents.*")
    return [path for path in paths if re.fullmatch(r"events\.out\.tfevents\.\d{19}", path.name)]


def holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in RUN_FILES) or bool(event_files(folder))


def cut_curves(folder: Path, sizes: dict[str, int]) -> None:
    """Take the event files back to these sizes, because the later steps will be taken and logged again."""
    for path in event_files(folder):
        if path.name not in sizes:  # TensorBoard doesn't read it under this name.
            path.replace(folder / f"set-aside-events{path.suffix}")
        elif sizes[path.name] < path.stat().st_size:
            os.truncate(path, sizes[path.name])


def write_json_file(path: Path, content: dict[str, Any], durable: bool = True) -> None:
    with replacing(path, durable) as file:
        file.write(json.dumps(content, indent=2, default=os.fspath).encode())
