"""Writes and reads checkpoint.npz, and the chunks that hold a large replay."""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from .errors import all_finite, refusal, require

CHUNK_BYTES = 2**21


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[IO[bytes]]:
    """Write beside `path`, then rename: a kill at any moment leaves the old file or the new one.

    So does a power cut, if `durable`.
    """
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_names(folder: Path) -> None:
    """Have the renames in this folder reach the disk before anything that counts on them."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Many network and FUSE mounts can't sync a folder.
                raise
        finally:
            os.close(descriptor)


def require_finite(array: np.ndarray) -> None:
    require(array.dtype.kind != "f" or all_finite(array), "A weight is not finite. Try a lower learning rate.")


def write_chunk(folder: Path, values: np.ndarray) -> str:
    """A chunk is named by its hash, so one that an earlier checkpoint wrote isn't written again."""
    name = hashlib.sha256(values.data).hexdigest()
    path = folder / "chunks" / name
    if not path.exists():
        require_finite(values)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(values.data)
    return name


def save_checkpoint(folder: Path, states: dict[str, Any]) -> None:
    """Each state is stored as JSON, in which an array is the name of an entry of its own.

    The file is written anew each time, so it takes the agent and only a chunk's worth of other arrays. The rest are
    stored as chunks, and their entries are empty and give the dtype.
    """
    entries: dict[str, Any] = {"format": 1}
    in_use: set[str] = set()
    room = CHUNK_BYTES

    def store(value: Any, chunked: bool) -> dict[str, Any]:
        nonlocal room
        array = np.asarray(value)
        key = f"array_{len(entries)}"
        node: dict[str, Any] = {"$array": key}
        if chunked and array.nbytes > room:
            length = CHUNK_BYTES // array.itemsize
            chunks = np.split(array.ravel(), range(length, array.size, length))
            node |= {"shape": array.shape, "chunks": [write_chunk(folder, chunk) for chunk in chunks]}
            in_use.update(node["chunks"])
            entries["format"] = 2
            array = np.empty(0, array.dtype)
        room -= array.nbytes if chunked else 0
        require_finite(array)
        entries[key] = array
        return node

    texts = {}
    for name, state in states.items():
        texts[name] = json.dumps(state, default=functools.partial(store, chunked=name != "agent"))
        json.loads(texts[name], parse_constant=lambda word: require(word != "NaN", "A number to be saved is NaN."))
    if in_use:
        sync_names(folder / "chunks")
    with replacing(folder / "checkpoint.npz") as file:
        np.savez(file, allow_pickle=False, **entries, **texts)
    sync_names(folder)
    for path in folder.glob("chunks/*"):
        if re.fullmatch(r"[0-9a-f]{64}(\.partial)?", path.name) and path.name not in in_use:
            path.unlink()


def read_chunks(folder: Path, node: dict[str, Any], dtype: np.dtype) -> np.ndarray:
    array = np.empty(node["shape"], dtype)
    start = 0
    for name in node["chunks"]:
        content = (folder / "chunks" / name).read_bytes()
        require(hashlib.sha256(content).hexdigest() == name, f"chunks/{name} has changed")
        values = np.frombuffer(content, dtype)
        array.reshape(-1)[start : start + len(values)] = values
        start += len(values)
    return array


@contextlib.contextmanager
def explaining_checkpoint(path: Path) -> Iterator[None]:
    """A user who is told of damage may delete the run, so faults of the machine get other words."""
    try:
        yield
    except Exception as error:
        fault = f"{path} is damaged or another script's. Restore a backup, or start afresh in a new --run-dir."
        if isinstance(error, PermissionError):
            fault = f"There is no permission to read all of {path.parent}."
        elif isinstance(error, MemoryError) or "out of memory" in str(error).lower():  # So say torch and JAX of a GPU.
            fault = f"There is too little free memory to load {path}."
        raise refusal(f"{fault} ({type(error).__name__}: {error!s:.400})") from error


def load_checkpoint(folder: Path, **parts: Any) -> dict[str, Any]:
    """Load each part's state into it, and return the run's progress."""
    path = folder / "checkpoint.npz"
    require(path.exists(), f"{folder} has no checkpoint. Train in a new --run-dir, with --save-model.")
    with explaining_checkpoint(path), path.open("rb") as stream, np.load(stream) as file:
        require(file["format"] in (1, 2), f"format {file['format']} needs a newer script")

        def restore(node: dict[str, Any]) -> Any:
            if "$array" not in node:
                return node
            array = file[node["$array"]]
            return read_chunks(folder, node, array.dtype) if "chunks" in node else array

        for name, part in parts.items():
            part.load(json.loads(file[name].item(), object_hook=restore))
        return json.loads(file["progress"].item(), object_hook=restore)
