"""What the plumbing expects of a script. The script's own definitions take the place of these."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

# The flags of the marked block are listed in run_flags.py. The plumbing also reads `env_id`, `total_timesteps` and
# `num_envs`, and replay reads `buffer_size` and `batch_size`. Each script's own `Args` is checked against those uses.
Args = Any

SCRIPT_NAME: str | None = None  # Without one, run folders are told apart by their flags alone.
ACTION_KINDS: tuple[str, ...] = ("discrete", "multi_discrete", "bounded", "unbounded")
FORMER_DEFAULTS: dict[str, Any] = {}  # For a script that has changed some. Its `train` must take `run.args`.


class Agent(Protocol):
    """One that remembers what it has seen also has `start_episodes()`, which makes it forget.

    Evaluation plays a shallow copy, so that method and `act` must replace the memory, and not write into it.
    """

    generator: np.random.Generator
    updates: int

    def act(self, observations: np.ndarray) -> np.ndarray:
        """The actions that evaluation plays."""

    def state(self) -> dict[str, Any]:
        """All that a checkpoint must hold, as JSON values and NumPy arrays."""

    def load(self, state: dict[str, Any]) -> None: ...


def train(args: Args) -> dict[str, Any]:
    raise NotImplementedError("Each script has its own.")
