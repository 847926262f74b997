"""Writes and reads checkpoint.npz."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from .errors import all_finite, explaining, require


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: a kill at any moment leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save_checkpoint(folder: Path, states: dict[str, Any]) -> None:
    """Each state is stored as JSON, in which an array is the name of an entry of its own."""
    entries: dict[str, Any] = {"format": 1}

    def store(value: Any) -> dict[str, str]:
        array = np.asarray(value)
        if array.dtype.kind == "f":  # Checking Atari's frames would take as much memory again as they do.
            require(all_finite(array), "A weight is not finite. Try a lower learning rate.")
        key = f"array_{len(entries)}"
        entries[key] = array
        return {"$array": key}

    texts = {name: json.dumps(state, default=store) for name, state in states.items()}
    with replacing(folder / "checkpoint.npz") as file:
        np.savez(file, allow_pickle=False, **entries, **texts)


def load_checkpoint(folder: Path, **parts: Any) -> dict[str, Any]:
    """Load each part's state into it, and return the run's progress."""
    path = folder / "checkpoint.npz"
    require(path.exists(), f"{folder} has no checkpoint. Train in a new --run-dir, with --save-model.")
    fault = f"{path} is damaged or another script's. Restore a backup, or start afresh in a new --run-dir."
    with explaining(fault, Exception), path.open("rb") as stream, np.load(stream) as file:
        require(file["format"] == 1, f"format {file['format']} needs a newer script")
        decoder = json.JSONDecoder(object_hook=lambda node: file[node["$array"]] if "$array" in node else node)
        for name, part in parts.items():
            part.load(decoder.decode(file[name].item()))
        return decoder.decode(file["progress"].item())
