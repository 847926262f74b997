"""Where a run's random numbers come from, and when its periodic work is due."""

from __future__ import annotations

import numpy as np


def derive_seeds(seed: int, stream: str, count: int = 1) -> list[int]:
    """Independent seeds for each named stream. They have 31 bits, which is all that EnvPool takes."""
    sequence = np.random.SeedSequence(seed, spawn_key=tuple(stream.encode()))
    return (sequence.generate_state(count) >> 1).tolist()


def times_due(frequency: int | None, previous_step: int, global_step: int) -> int:
    """The multiples of `frequency` crossed, so that work per transition doesn't depend on --num-envs."""
    if not frequency:
        return 0
    return max(0, global_step // frequency - previous_step // frequency)
