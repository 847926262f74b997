"""A run's folder, from its first step to its result."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
import time
import uuid
from pathlib import Path
from statistics import fmean
from typing import Any

import filelock
import numpy as np

from .checkpoints import load_checkpoint, replacing, save_checkpoint
from .errors import RunError, explaining, require
from .flags import as_flag
from .logger import Logger
from .protocols import Agent, Args
from .script import Script

# What may change when a run goes on.
FREE_FLAGS = {
    *("total_timesteps", "run_dir", "checkpoint_frequency"),
    *("cuda", "compile", "log_info", "log_frequency", "track"),
    *("eval_e", "eval_episodes", "eval_frequency", "eval_max_steps", "capture_video"),
}
FREE_PREFIXES = ("torch_", "wandb_")


class OtherRunError(RunError):
    """The folder is sound, but holds another run than the one asked for."""

    def __init__(self, cause: str, advice: str = "", *flags: str) -> None:
        super().__init__(f"{cause} {advice}".strip())
        self.cause = cause
        self.flags = flags


def library_versions() -> dict[str, str]:
    libraries = ("numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco")
    versions = {name: importlib.metadata.version(name) for name in libraries if name in sys.modules}
    return versions | {"python": sys.version.split()[0]}


class ScriptRun(contextlib.ExitStack):
    """A run's folder. Nothing is written before `start`, so a refused run leaves nothing behind."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__()
        self.script = script
        self.args = args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.id = uuid.uuid4().hex
        self.found = {path.name.split(".out.")[0] for path in self.folder.glob("*")}
        if self.found & {"config.json", "events", "checkpoint.npz", "result.json"}:
            saved, self.id = script.read_config(self.folder)
            self.require_same_flags(saved)
        self.finished = "result.json" in self.found and self.result()["global_step"] >= args.total_timesteps
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if self.found & {"checkpoint.npz", "result.json"} and not self.finished:
            self.progress = load_checkpoint(self.folder)
        self.first_step: int = self.progress["global_step"]

    def require_same_flags(self, saved: Args) -> None:
        for name, value in vars(saved).items():
            free = name in FREE_FLAGS or name.startswith(FREE_PREFIXES)
            if not free and not np.array_equal(value, getattr(self.args, name)):
                cause = f"{self.folder} has {as_flag(name)} {value}."
                raise OtherRunError(cause, "Keep that, or use a new --run-dir.", name)

    def start(self, agent: Agent, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        self.agent = agent
        self.parts = {"agent": agent, **parts}
        require(not self.args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")
        if self.first_step:
            load_checkpoint(self.folder, **self.parts)
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        if "result.json" not in self.found:
            self.cut_curves()
        self.write_json(
            "config.json",
            args=vars(self.args),
            env_options=self.script.env_options(self.args),
            versions=library_versions(),
            script_hash=hashlib.sha256(self.script.path.read_bytes()).hexdigest(),
            id=self.id,
        )
        self.logger = Logger(self.args, self.folder, self.id, self.first_step, self.progress["returns"])
        self.enter_context(self.logger)
        self.logger.after_metrics = self.note_progress
        self.push(self.note_ending)
        self.write_status("running", self.first_step)
        if "result.json" in self.found:  # A larger budget. Saving keeps the last evaluation's point on its curve.
            self.save(self.first_step)
            (self.folder / "result.json").unlink()
        return self.logger

    def cut_curves(self) -> None:
        """The steps after the checkpoint will be taken and logged again."""
        for path in self.folder.glob("events.out.*"):
            size = self.progress["event_sizes"].get(path.name)
            if size:
                os.truncate(path, size)
            else:
                path.unlink()

    def write_json(self, name: str, **content: Any) -> None:
        with replacing(self.folder / name) as file:
            file.write(json.dumps(content, indent=2, default=os.fspath).encode())

    def write_status(self, state: str, global_step: int, error: str | None = None) -> None:
        self.write_json("run-status.json", state=state, global_step=global_step, error=error)
        self.status_time = time.monotonic()

    def note_progress(self, global_step: int) -> None:
        self.global_step = global_step
        if time.monotonic() > self.status_time + 1:
            self.write_status("running", global_step)

    def note_ending(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        step = getattr(self, "global_step", self.first_step)
        if isinstance(error, Exception):
            self.write_status("failed", step, f"{kind.__name__}: {error}")
        else:
            self.write_status("stopped" if error else "finished", step)

    def save(self, global_step: int) -> None:
        self.logger.file.flush()
        if self.args.save_model:
            sizes = {path.name: path.stat().st_size for path in self.folder.glob("events.out.*")}
            progress = {"global_step": global_step, "returns": list(self.logger.returns), "event_sizes": sizes}
            states = {name: part.state() for name, part in self.parts.items()}
            save_checkpoint(self.folder, states | {"progress": progress})

    def evaluate(self, global_step: int, last: bool = False) -> list[float]:
        if not self.args.eval_episodes or (global_step >= self.args.total_timesteps and not last):
            return []
        started = time.perf_counter()
        videos = self.folder / "videos" if last and self.args.capture_video else None
        returns = self.script.evaluate(self.args, self.agent, videos)
        self.logger.log({"eval/episodic_return": fmean(returns)}, global_step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.save(global_step)
        eval_returns = self.evaluate(global_step, last=True)
        self.logger.close()
        self.write_json(
            "result.json",
            global_step=global_step,
            updates=self.agent.updates,
            sps=self.logger.sps,
            train_return=fmean(self.logger.returns) if self.logger.returns else None,
            eval_returns=eval_returns,
        )
        return self.result()

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        with explaining(f"{path} is damaged. Delete it to have it written again.", ValueError):
            return json.loads(path.read_bytes()) | {"run_dir": str(self.folder)}
