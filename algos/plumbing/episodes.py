"""Counts what is logged for each episode."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from .errors import explaining


class Tally:
    """The raw return, the length and the --log-info values of each env's episode so far."""

    def __init__(self, count: int, keys: Sequence[str]) -> None:
        self.keys = keys
        self.returns = np.zeros(count)
        self.lengths = np.zeros(count, int)
        self.values: dict[tuple[int, str], list[float]] = collections.defaultdict(list)  # By env index and key.

    def add(self, rewards: np.ndarray, info: dict[str, Any]) -> None:
        """Count in a step of every env. Each entry of `info` has a value, or None, for each env."""
        self.returns += rewards
        self.lengths += 1
        for key in self.keys:
            with explaining(f"--log-info {key} must be a number or a boolean.", TypeError, ValueError):
                for index, value in enumerate(info.get(key, [])):
                    if value is not None:
                        self.values[index, key].append(float(value))

    def close(self, index: int) -> dict[str, float]:
        """The scalars of this env's episode, by tag. Its next episode starts from 0."""
        scalars = {
            "charts/episodic_return": self.returns.item(index),
            "charts/episodic_length": self.lengths.item(index),
        }
        self.returns[index] = 0
        self.lengths[index] = 0
        for key in self.keys:
            values = self.values.pop((index, key), None)
            if values:
                scalars[f"info/{key}"] = fmean(values)
                scalars[f"info_last/{key}"] = values[-1]
            else:
                warnings.warn(f"--log-info {key}: an episode ended without this key in any step.", stacklevel=1)
        return scalars
