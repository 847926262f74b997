"""Replay of observations that hold images."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from .protocols import Args
from .replay import ReplayBuffer
from .spaces import Spaces, Transitions


class PackedPieces:
    """Rows of pieces as bytes for a checkpoint: a count, each row's indices, and each distinct piece with its length.

    They are packed only when asked for, so that saving never holds the replay twice.
    """

    def __init__(self, fields: list[np.ndarray]) -> None:
        self.fields = fields

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        numbers: dict[bytes, int] = {}
        indices = [numbers.setdefault(piece, len(numbers)) for piece in np.stack(self.fields, 1).flat]
        table = np.array([len(numbers), *map(len, numbers), *indices], "<i4")
        return np.frombuffer(b"".join([table.tobytes(), *numbers]), np.uint8)

    def fill(self, packed: Any) -> None:
        content = np.asarray(packed).tobytes()
        count = int(np.frombuffer(content, "<i4", 1)[0])
        table = np.frombuffer(content, "<i4", 1 + count + sum(field.size for field in self.fields))
        ends = table.nbytes + np.cumsum([0, *table[1 : 1 + count]], dtype=np.int64)
        pieces = np.array([content[start:end] for start, end in itertools.pairwise(ends)], object)
        rows = pieces[table[1 + count :]].reshape(len(self.fields[0]), len(self.fields), -1)
        for index, field in enumerate(self.fields):
            field[:] = rows[:, index]


class ImageReplay(ReplayBuffer):
    """An observation is kept as pieces: its floats, and each channel of each image.

    A piece that the step before had too is that same object. So an image is held once, however often it appears as
    an observation, as a next observation or in a stack, and it is freed with the last transition that shows it.
    """

    def observation_layout(self, args: Args, spaces: Spaces) -> tuple[np.dtype, int]:
        planes = [image.shape[1] * image.shape[2] for image in spaces.images for _ in range(image.shape[0])]
        float_bytes = 4 * (spaces.vector_size + spaces.masked * spaces.action_size)
        starts = sorted({0, *np.cumsum([float_bytes, *planes[:-1]]).tolist()})
        self.cuts = list(itertools.pairwise([*starts, spaces.observation_size]))
        self.recent: dict[bytes, bytes] = {}
        # Memory is taken as the steps come. Each brings one new frame of each image.
        fresh = float_bytes + sum(int(np.prod(image.shape)) // image.frames for image in spaces.images)
        steps = min(args.buffer_size, args.total_timesteps + args.num_envs)
        self.block_size = max(1, 2**25 // fresh)
        return np.dtype((object, (len(self.cuts),))), steps * (fresh + 48 * len(self.cuts))

    def add(self, transitions: Transitions) -> None:
        seen: dict[bytes, bytes] = {}

        def pieces(observations: np.ndarray) -> np.ndarray:
            cut = [row[start:end] for row in map(np.ndarray.tobytes, observations) for start, end in self.cuts]
            shared = [seen.setdefault(piece, self.recent.get(piece, piece)) for piece in cut]
            return np.array(shared, object).reshape(len(observations), -1)

        before = pieces(transitions.observations)
        after = pieces(transitions.next_observations)
        self.recent = seen
        super().add(transitions._replace(observations=before, next_observations=after))

    def gather(self, slots: np.ndarray) -> Transitions:
        def joined(pieces: np.ndarray) -> np.ndarray:
            return np.frombuffer(bytearray().join(pieces.ravel().tolist()), np.uint8).reshape(*slots.shape, -1)

        batch = super().gather(slots)
        return batch._replace(
            observations=joined(batch.observations), next_observations=joined(batch.next_observations)
        )

    def blocks(self) -> list[PackedPieces]:
        """Runs of slots. One that no new step has touched packs to the same bytes, and isn't written again."""
        stored = Transitions(*(field[: self.added] for field in self.fields))
        spans = [slice(start, start + self.block_size) for start in range(0, len(stored.rewards), self.block_size)]
        return [PackedPieces([stored.observations[span], stored.next_observations[span]]) for span in spans]

    def state(self) -> dict[str, Any]:
        state = super().state()
        return state | {
            "fields": [None if field.dtype == object else field for field in state["fields"]],
            "blocks": self.blocks(),
        }

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        for block in self.blocks():
            block.fill(state["blocks"].pop(0))


def make_replay(args: Args, spaces: Spaces) -> ReplayBuffer:
    return ImageReplay(args, spaces) if spaces.images else ReplayBuffer(args, spaces)
