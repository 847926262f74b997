"""TensorBoard, W&B and the progress bar."""

from __future__ import annotations

import collections
import contextlib
import importlib.util
import json
import math
import os
import struct
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import google_crc32c
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.plugins.text.summary_v2 import text_pb
from tqdm import tqdm

from .errors import require
from .protocols import Args


class ProgressBar(tqdm):
    """A bar that can't be drawn, as when the pipe's reader has gone, doesn't end the run."""

    def display(self, *arguments: Any, **options: Any) -> None:
        with contextlib.suppress(OSError):
            super().display(*arguments, **options)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


def require_tracker(args: Args) -> None:
    require(not args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")


def record_checksum(content: bytes) -> bytes:
    """CRC-32C, rotated and shifted as the TFRecord format asks."""
    checksum = google_crc32c.value(content)
    return struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)


class Logger(contextlib.ExitStack):
    """TensorBoard, W&B and the progress bar."""

    def __init__(
        self, args: Args, folder: Path, run_id: str, first_step: int, returns: list[float], bar: bool = True
    ) -> None:
        super().__init__()
        self.returns = collections.deque(returns, maxlen=100)
        self.sps: float | None = None
        self.clock_step = 0  # Speed is measured from this step, and this time.
        self.clock_time = 0.0
        self.steps_taken = 0  # For a loop that logs its steps after it has taken later ones.
        self.after_metrics: Callable[[int], None] = lambda step: None  # The run puts its own work here.
        self.wandb: Any = None
        if args.track:
            import wandb

            place = args.wandb_entity, args.wandb_project_name, folder, run_id, folder.name
            reinit: Any = "default" if bar else "create_new"  # A run with no bar is one of several in this process.
            self.wandb = self.enter_context(wandb.init(*place, config=dict(vars(args)), resume="allow", reinit=reinit))
            self.wandb.define_metric("*", step_metric="global_step")
        self.file = self.enter_context((folder / f"events.out.tfevents.{time.time_ns()}").open("wb"))
        self.events = 0
        self.write(file_version="brain.Event:2")
        # A TensorBoard that is running forgets what it has read from this step on. The metrics of `first_step` stand.
        self.write(step=first_step + 1 if first_step else 0, session_log={"status": SessionLog.START})
        # An indented block is shown as it is, whatever Markdown a user's text holds.
        flags = json.dumps(vars(args), indent=4, default=os.fspath).strip("{}")
        self.write(step=first_step, summary=text_pb("hyperparameters", flags))
        interval = 0.2 if sys.stderr.isatty() else 30  # A log file keeps every redrawing.
        self.bar = ProgressBar(
            total=args.total_timesteps,
            initial=first_step,
            unit="step",
            mininterval=interval,
            miniters=0,
            disable=not bar,
        )
        self.callback(self.bar.close)

    def write(self, **fields: Any) -> None:
        """TensorBoard's own writer works the checksums out in Python, which takes most of an event's time."""
        event = Event(wall_time=time.time(), **fields).SerializeToString()
        length = struct.pack("<Q", len(event))
        self.file.write(length + record_checksum(length) + event + record_checksum(event))
        self.events += 1

    def log(self, scalars: dict[str, float], step: int) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in scalars.items()]
        self.write(step=step, summary={"value": values})
        if self.wandb:
            self.wandb.log(scalars | {"global_step": step})

    def log_episode(self, scalars: dict[str, float], step: int) -> None:
        self.returns.append(scalars["charts/episodic_return"])
        self.log(scalars, step)

    def log_metrics(self, metrics: dict[str, Any], step: int) -> None:
        """Log losses and schedules, and with them the speed and the mean return."""
        scalars = {tag: float(value) for tag, value in metrics.items()}
        for tag, value in scalars.items():
            require(math.isfinite(value), f"{tag} is not finite at step {step}. Try a lower learning rate.")
        if self.clock_step:
            self.sps = (max(step, self.steps_taken) - self.clock_step) / (time.perf_counter() - self.clock_time)
            scalars["charts/SPS"] = self.sps
        elif any(tag.startswith("losses/") for tag in scalars):  # Start-up and compilation are over.
            self.clock_step = step
            self.clock_time = time.perf_counter()
        if self.returns:
            scalars["charts/avg_episodic_return"] = fmean(self.returns)
            self.bar.set_postfix_str(f"return={fmean(self.returns):.1f}", refresh=False)
        self.log(scalars, step)
        self.file.flush()
        self.bar.update(min(step, self.bar.total or step) - self.bar.n)
        self.after_metrics(step)
