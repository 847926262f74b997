"""How much of the machine a run takes."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from .protocols import Args


def usable_cores() -> int:
    """A job on a cluster, or a run in a sweep, may have only some of the machine's."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def limit_jax_threads(args: Args, env_options: dict[str, Any]) -> None:
    """Handing a small layer's work to other threads costs more than it saves. JAX reads this once, as it starts."""
    if "jax" not in sys.modules or "NPROC" in os.environ:
        return
    convolves = getattr(args, "encoder", "mlp") != "mlp" or "episodic_life" in env_options  # Games have that option.
    rollout_size = args.num_envs * getattr(args, "num_steps", 1)
    batch_size = getattr(args, "batch_size", None) or rollout_size // getattr(args, "num_minibatches", 1)
    width = int(np.max(getattr(args, "hidden_sizes", None) or 1))
    products = batch_size * width**2
    if not convolves and args.env_backend != "playground" and products <= 256**3:
        second_pays = products >= 256 * 128**2 and getattr(args, "num_seeds", 1) == 1  # Seeds take a core each.
        os.environ.setdefault("PJRT_NPROC", str(min(2, usable_cores()) if second_pays else 1))
