"""Refuses what would not fit in memory, before it is allocated."""

from __future__ import annotations

import contextlib
from pathlib import Path

import numpy as np
import psutil

from .errors import require
from .flags import as_flag
from .protocols import Args
from .spaces import Spaces


def cgroup_limits(root: Path = Path("/")) -> list[int]:
    """The memory limits of this process's control groups and their parents, as a container or Slurm sets them."""
    limits = []
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for place in (group, *group.parents):  # Version 1 names its controller, and version 2 doesn't.
            file = f"memory/{place}/memory.limit_in_bytes" if controllers else f"{place}/memory.max"
            with contextlib.suppress(OSError, ValueError):  # It may be hidden, or say "max".
                limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return limits


def require_memory(size: int, what: str = "Replay", flag: str = "buffer_size") -> None:
    used = psutil.Process().memory_info().rss
    free = min([psutil.virtual_memory().available, *(limit - used for limit in cgroup_limits())])
    fault = f"{what} needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB is free. Lower {as_flag(flag)}."
    require(size <= free, fault, flag)


def require_rollout_memory(args: Args, spaces: Spaces) -> None:
    """At the peak of an update, each observation is held about ten times over, and each output four times."""
    step_bytes = 10 * spaces.observation_size * np.dtype(spaces.dtype).itemsize + 4 * spaces.action_size * 4
    require_memory(step_bytes * args.num_envs * args.num_steps, "A rollout", "num_steps")
