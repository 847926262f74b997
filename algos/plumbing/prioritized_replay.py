"""Replay that is drawn by priority, in windows of several steps."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from .image_replay import make_replay
from .protocols import Args
from .spaces import Spaces, Transitions

TREE_WIDTH = 32  # Each level costs a few NumPy calls, so a wide tree is several times as fast as a binary one.


class SumTree:
    """Numbers of 0 or more, under levels of their sums. To set one or find one visits a row of each level."""

    def __init__(self, size: int) -> None:
        self.levels: list[np.ndarray] = []  # From the numbers themselves up to a single row.
        while not self.levels or size > 1:
            size = math.ceil(size / TREE_WIDTH)
            self.levels.append(np.zeros((size, TREE_WIDTH)))
        self.leaves = self.levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return self.levels[-1].sum()

    def set(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        """Sums are worked out afresh, so rounding errors don't build up."""
        for level in self.levels:
            level.reshape(-1)[slots] = values
            slots = slots // TREE_WIDTH
            values = level[slots].sum(-1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """With the numbers laid end to end, the slots that lie at these fractions of the way along."""
        distances = fractions[..., None] * self.total
        slots = np.zeros(fractions.shape, int)
        for level in reversed(self.levels):
            ends = level[slots].cumsum(-1)
            # Rounding must not carry a draw past a row's end, into slots that hold nothing.
            distances = np.minimum(distances, np.nextafter(ends[..., -1:], 0))
            passed = ends <= distances
            distances -= (ends * passed).max(-1, keepdims=True)
            slots = slots * TREE_WIDTH + passed.sum(-1)
        return slots


class Windows(NamedTuple):
    """Steps that followed each other in one episode. Each field is (batches, batch_size, ...)."""

    slots: np.ndarray
    probabilities: np.ndarray  # Of being drawn.
    observations: np.ndarray  # Of the first step.
    actions: np.ndarray  # Of the first step.
    rewards: np.ndarray  # Of each step, and zeros after the last.
    lengths: np.ndarray
    next_observations: np.ndarray  # Of the last step.
    terminated: np.ndarray  # Of the last step.


class PrioritizedReplay:
    """Every step starts a window of `span` steps, which its episode's end or the newest step may cut short.

    Windows are put together as they are drawn: an env's next step lies --num-envs slots further round the ring.
    """

    def __init__(self, args: Args, spaces: Spaces, span: int) -> None:
        self.ring = make_replay(args, spaces)
        self.stored = Transitions(*self.ring.fields)
        self.stride = args.num_envs
        self.span = span
        self.tree = SumTree(self.ring.capacity)
        self.top_priority = 1.0

    def newest_slots(self) -> np.ndarray:
        return np.arange(self.ring.added - self.stride, self.ring.added) % self.ring.capacity

    def add(self, transitions: Transitions) -> None:
        """A new step gets the highest priority so far, so that it is soon drawn."""
        self.ring.add(transitions)
        self.tree.set(self.newest_slots(), self.top_priority)

    def set_priorities(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        self.tree.set(slots, priorities)
        self.top_priority = max(self.top_priority, float(priorities.max()))

    def sample(self, batch_count: int) -> Windows:
        """In proportion to priority. A batch has one draw from each of --batch-size equal parts of the total."""
        ring = self.ring
        size = ring.batch_size
        firsts = self.tree.find((np.arange(size) + ring.generator.random((batch_count, size))) / size)
        steps = np.arange(self.span)
        slots = (firsts[..., None] + self.stride * steps) % ring.capacity
        later_steps = (ring.added - 1 - firsts) % ring.capacity // self.stride  # That each one's env has taken.
        ended = self.stored.terminated[slots] | self.stored.truncated[slots]
        is_last = ended | (steps >= np.minimum(later_steps, self.span - 1)[..., None])
        lengths = is_last.argmax(-1) + 1
        first = ring.gather(firsts)
        last = ring.gather((firsts + self.stride * (lengths - 1)) % ring.capacity)
        return Windows(
            slots=firsts,
            probabilities=self.tree.leaves[firsts] / self.tree.total,
            observations=first.observations,
            actions=first.actions,
            rewards=self.stored.rewards[slots] * (steps < lengths[..., None]),
            lengths=lengths,
            next_observations=last.next_observations,
            terminated=last.terminated,
        )

    def state(self) -> dict[str, Any]:
        priorities = self.tree.leaves[: min(self.ring.added, self.ring.capacity)]
        return self.ring.state() | {"priorities": priorities, "top_priority": self.top_priority}

    def load(self, state: dict[str, Any]) -> None:
        self.ring.load(state)
        self.top_priority = state["top_priority"]
        filled = np.arange(len(state["priorities"]))
        for slots in np.array_split(filled, 1 + len(filled) // 2**14):  # `set` takes a row's memory for each slot.
            self.tree.set(slots, state["priorities"][slots])
        # A run goes on with new episodes, so no window may reach across this point.
        newest = self.newest_slots()
        self.stored.truncated[newest] |= ~self.stored.terminated[newest]
