"""Replay of flat observations."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from .memory import require_memory
from .protocols import Args
from .spaces import Spaces, Transitions
from .streams import derive_seeds


def move_rows(source: Any, target: np.ndarray) -> None:
    """Copy, and free a large source on the way: a replay that fits in memory once must be able to resume."""
    piece_bytes = 2**24
    if not isinstance(source, np.ndarray) or not source.flags.owndata or source.nbytes <= piece_bytes:
        target[:] = source
        return
    rows = max(1, piece_bytes // source[0].nbytes)
    for start in reversed(range(0, len(source), rows)):
        target[start : start + rows] = source[start:]
        source.resize((start, *source.shape[1:]), refcheck=False)


class ReplayBuffer:
    """The latest --buffer-size transitions, in a ring that is allocated once."""

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.capacity = args.buffer_size
        self.batch_size = args.batch_size
        self.added = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "replay"))
        observation, other_bytes = self.observation_layout(args, spaces)
        action = np.dtype(np.int64 if spaces.action_kind == "discrete" else (np.float32, (spaces.action_size,)))
        layout = Transitions(observation, action, np.dtype(np.float32), observation, np.dtype(bool), np.dtype(bool))
        require_memory(self.capacity * sum(dtype.itemsize for dtype in layout) + other_bytes)
        self.fields = [np.zeros(self.capacity, dtype) for dtype in layout]

    def observation_layout(self, args: Args, spaces: Spaces) -> tuple[np.dtype, int]:
        """How a slot holds an observation, and the bytes that all of them need outside their slots."""
        return np.dtype((spaces.dtype, (spaces.observation_size,))), 0

    def add(self, transitions: Transitions) -> None:
        start = self.added % self.capacity
        end = start + len(transitions.rewards)
        # A slice is several times as fast as a list of slots, but can't wrap around.
        slots = slice(start, end) if end <= self.capacity else np.arange(start, end) % self.capacity
        for field, values in zip(self.fields, transitions):
            field[slots] = values
        self.added += end - start

    def sample(self, batch_count: int) -> Transitions:
        """Independent batches, drawn with replacement. Each field is (batch_count, batch_size, ...)."""
        slots = self.generator.integers(min(self.added, self.capacity), size=(batch_count, self.batch_size))
        return self.gather(slots)

    def gather(self, slots: np.ndarray) -> Transitions:
        return Transitions(*(field.take(slots, axis=0) for field in self.fields))

    def state(self) -> dict[str, Any]:
        filled = [field[: self.added] for field in self.fields]
        return {"fields": filled, "added": self.added, "generator": self.generator.bit_generator.state}

    def load(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.generator.bit_generator.state = state["generator"]
        for field, filled in zip(self.fields, state["fields"]):
            move_rows(filled, field[: self.added])


def sample_in_groups(replay: Any, batch_count: int) -> Iterator[Any]:
    """With many envs, hundreds of batches are due at once. A few at a time take little memory."""
    for first in range(0, batch_count, 16):
        yield replay.sample(min(16, batch_count - first))
