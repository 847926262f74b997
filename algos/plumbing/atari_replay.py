"""Replay of stacked Atari frames."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .atari import Spaces
from .memory import require_memory
from .protocols import Args
from .spaces import Transitions
from .streams import derive_seeds


class ReplayBuffer:
    """The latest --buffer-size transitions. Each frame is stored once, and a transition holds its frames' numbers.

    A life's first frame belongs to no step, and there is room for one such frame in 20 transitions. Where lives are
    shorter than that, the oldest transitions lose their frames early and are no longer drawn.
    """

    def __init__(self, args: Args, spaces: Spaces) -> None:
        self.capacity = args.buffer_size
        self.batch_size = args.batch_size
        self.added = 0
        self.frames_added = 0
        self.generator = np.random.default_rng(derive_seeds(args.seed, "replay"))
        stack, *sides = spaces.observation_shape
        room = self.capacity + self.capacity // 20 + 2 * (stack + 1) * args.num_envs
        # Frame numbers (an observation's, then the next one's newest), action, reward, terminated and truncated.
        layout = [np.dtype((np.int64, (stack + 1,))), *map(np.dtype, (np.int64, np.float32, bool, bool))]
        require_memory(room * math.prod(sides) + self.capacity * sum(dtype.itemsize for dtype in layout))
        self.frames = np.zeros((room, *sides), np.uint8)
        self.fields = [np.zeros(self.capacity, dtype) for dtype in layout]
        self.stacks = np.zeros((args.num_envs, stack), np.int64)  # The frame numbers of what each env shows now.
        self.was_reset = np.ones(args.num_envs, bool)

    def store(self, frames: np.ndarray) -> np.ndarray:
        """Returns the frames' numbers. They only grow, so that an overwritten frame can be told by its number."""
        numbers = np.arange(self.frames_added, self.frames_added + len(frames))
        self.frames[numbers % len(self.frames)] = frames
        self.frames_added += len(frames)
        return numbers

    def add(self, transitions: Transitions) -> None:
        observations, actions, rewards, next_observations, terminated, truncated = transitions
        for env in self.was_reset.nonzero()[0]:  # A new game repeats its first frame; a new life adds one.
            first = self.store(observations[env, -1:])
            new_game = (observations[env] == observations[env, -1]).all()
            self.stacks[env] = first if new_game else np.append(self.stacks[env, 1:], first)
        numbers = np.column_stack([self.stacks, self.store(next_observations[:, -1])])
        self.stacks = numbers[:, 1:]
        self.was_reset = terminated | truncated
        slots = np.arange(self.added, self.added + len(numbers)) % self.capacity
        for field, values in zip(self.fields, (numbers, actions, rewards, terminated, truncated)):
            field[slots] = values
        self.added += len(slots)

    def sample(self, batch_count: int) -> Transitions:
        """Independent batches, drawn with replacement. Each field is (batch_count, batch_size, ...)."""
        filled = min(self.added, self.capacity)
        oldest_frame = self.frames_added - len(self.frames)
        slots = self.generator.integers(filled, size=(batch_count, self.batch_size))
        while True:
            lost = self.fields[0][slots, 0] < oldest_frame
            if not lost.any():
                break
            slots[lost] = self.generator.integers(filled, size=lost.sum())
        numbers, actions, rewards, terminated, truncated = (field[slots] for field in self.fields)
        frames = self.frames[numbers % len(self.frames)]
        return Transitions(frames[:, :, :-1], actions, rewards, frames[:, :, 1:], terminated, truncated)

    def frame_chunks(self) -> list[np.ndarray]:
        """Views of the stored frames. Loading frees each chunk as it goes in, so no frame is in memory twice."""
        stored = self.frames[: self.frames_added]
        return np.split(stored, range(8192, len(stored), 8192))

    def state(self) -> dict[str, Any]:
        return {
            "fields": [field[: self.added] for field in self.fields],
            "frames": self.frame_chunks(),
            "added": [self.added, self.frames_added],
            "generator": self.generator.bit_generator.state,
        }

    def load(self, state: dict[str, Any]) -> None:
        self.added, self.frames_added = state["added"]
        self.generator.bit_generator.state = state["generator"]
        for field, filled in zip(self.fields, state["fields"]):
            field[: self.added] = filled
        for chunk in self.frame_chunks():
            chunk[:] = state["frames"].pop(0)
