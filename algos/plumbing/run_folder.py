"""Reads a run's folder, locks it, and records how the run was started."""

from __future__ import annotations

import contextlib
import errno
import importlib.metadata
import importlib.util
import json
import re
import shlex
import sys
import time
import uuid
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from .checkpoints import load_checkpoint
from .errors import OtherRunError, explaining, notice, refusal, require
from .flags import as_flag
from .former_defaults import first_defaults, with_first_defaults
from .protocols import Args
from .run_files import holds_run, write_json_file
from .script import Script

EVALUATION_FLAGS = ("eval_e", "eval_episodes", "eval_max_steps", "eval_env_kwargs", "eval_stochastic", "capture_video")
# What may change when a run goes on.
FREE_FLAGS = {
    *("total_timesteps", "run_dir", "checkpoint_frequency", "eval_frequency", *EVALUATION_FLAGS),
    *("cuda", "compile", "log_info", "log_frequency", "track", "keep_best"),
}
FREE_PREFIXES = ("torch_", "wandb_")


def library_versions() -> dict[str, str]:
    libraries = ("numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco")
    versions = {name: importlib.metadata.version(name) for name in libraries if name in sys.modules}
    return versions | {"python": sys.version.split()[0]}


class RunFolder(contextlib.ExitStack):
    """What a folder holds of a run. Making one only reads. Entering it locks a run that is to go on."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__()
        self.script = script
        self.args = args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.lock = filelock.FileLock(self.folder / ".lock", blocking=False)
        self.read()

    def read(self) -> None:
        self.config: dict[str, Any] = {}
        self.changed: list[str] = []  # The flags that differ from the saved ones.
        if holds_run(self.folder):
            saved, self.config = self.script.open_run(self.folder)
            fault = f"{self.folder} holds an agent alone. To train it further, start a new run with --init-from."
            require("best_of_run" not in self.config, fault)
            self.args = with_first_defaults(self.script, self.args, saved, self.config)
            self.compare_flags(saved)
        self.id = self.config.get("id", uuid.uuid4().hex)
        self.result_step = self.result()["global_step"] if (self.folder / "result.json").exists() else 0
        self.finished = self.result_step >= self.args.total_timesteps
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if not self.finished and (self.result_step or (self.folder / "checkpoint.npz").exists()):
            self.progress = load_checkpoint(self.folder)
        self.first_step: int = self.progress["global_step"]

    def compare_flags(self, saved: Args) -> None:
        for name, value in vars(saved).items():
            if not np.array_equal(value, getattr(self.args, name)):
                self.changed.append(name)
                if name not in FREE_FLAGS and not name.startswith(FREE_PREFIXES):
                    cause = f"{self.folder} has {as_flag(name)} {value}."
                    raise OtherRunError(cause, "Keep that, or use a new --run-dir.", name)

    def take_folder(self) -> None:
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.lock.acquire()
        self.callback(self.lock.release)

    def __enter__(self) -> Any:
        if self.config and not self.finished:
            with contextlib.ExitStack() as undo:
                undo.callback(self.close)
                self.take_folder()
                self.read()  # Another process may have moved the run on since the first look.
                undo.pop_all()
        if self.finished and set(self.changed) & set(EVALUATION_FLAGS):
            notice(f"{self.folder} is finished, and its result stands. Use --evaluate to play it with other flags.")
        if self.finished and self.args.keep_best and "keep_best" in self.changed:
            notice(f"{self.folder} is finished, and has only its last agent. --keep-best needs a larger budget.")
        if not (self.finished or self.args.keep_best) and "keep_best" in self.changed:
            notice(f"Without --keep-best, {self.folder / 'best'} stays as it is, whatever the run goes on to score.")
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Any:
        try:
            super().__exit__(kind, error, traceback)
        except OSError as later:
            refuse_full_disk(later, self.folder)
            raise
        refuse_full_disk(error, self.folder)

    def write_config(self, spaces: dict[str, Any] | None, device: str) -> None:
        script_hash = self.script.hash()
        starts = self.config.get("starts", [])
        if self.config and not starts:  # Version 0.1.0 kept the latest hash alone.
            starts = [{"global_step": 0, "script_hash": self.config.get("script_hash")}]
        if starts and starts[-1]["script_hash"] != script_hash:
            notice(f"{self.script.path.name} differs from the script that last trained this run.")
        self.config = {
            "args": vars(self.args),
            "defaults": first_defaults(self.script, self.config),
            "env_options": self.script.env_options(self.args),
            "spaces": spaces,
            "device": device,
            "versions": library_versions(),
            "script": {"name": self.script.name, "file": self.script.path.name},
            "script_hash": script_hash,
            "starts": [*starts, {"global_step": self.first_step, "script_hash": script_hash}],
            "id": self.id,
        }
        self.write_json("config.json", **self.config)

    def resume_command(self) -> str:
        return shlex.join([sys.executable, str(self.script.path), "--resume", str(self.folder)])

    def write_json(self, name: str, **content: Any) -> None:
        write_json_file(self.folder / name, content)

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        saved = (self.folder / "checkpoint.npz").exists()
        cure = "Delete it to have it written again." if saved else "The curves are whole. Train in a new --run-dir."
        with explaining(f"{path} is damaged. {cure}", ValueError, LookupError, TypeError):
            result = json.loads(path.read_bytes())
            return result | {"global_step": int(result["global_step"]), "run_dir": str(self.folder)}


def refuse_full_disk(error: BaseException | None, folder: Path) -> None:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        cure = "Make room, and --resume goes on from its last checkpoint."
        raise refusal(f"Can't write to {folder}: {error.strerror}. {cure}") from error
