"""Turns an env's observations into the flat vectors that agents see."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .errors import RunError, all_finite, refusal, require
from .spaces import require_few_choices


class ObservationPart(NamedTuple):
    path: tuple[Any, ...]  # The keys and indices that lead to it, through Dicts and Tuples.
    space: Any

    def __str__(self) -> str:
        return "observation" + "".join(f"[{key!r}]" for key in self.path)

    def column(self, batch: Any) -> Any:
        """This part of a list of observations, or of a vector env's batch of them."""
        if self.path and isinstance(batch, list):
            return [functools.reduce(operator.getitem, self.path, row) for row in batch]
        return functools.reduce(operator.getitem, self.path, batch)


def observation_parts(space: gym.Space, path: tuple[Any, ...] = ()) -> Iterator[ObservationPart]:
    """In the order of gym.spaces.flatten."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        for key, member in space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space):
            yield from observation_parts(member, (*path, key))
    else:
        yield ObservationPart(path, space)


def one_hot_rows(part: ObservationPart, column: Any) -> np.ndarray:
    counts = np.ravel(part.space.n if isinstance(part.space, gym.spaces.Discrete) else part.space.nvec)
    values = np.reshape(column, (len(column), len(counts)))
    classes = values - np.ravel(part.space.start)
    outside = (classes < 0) | (classes >= counts)
    if outside.any():
        raise refusal(f"The env's {part} is {values[outside][0]}, outside {part.space}. Correct the env or its space.")
    rows = np.zeros((len(column), counts.sum()), np.float32)
    np.put_along_axis(rows, classes + (counts.cumsum() - counts), 1, axis=1)
    return rows


class Flattener:
    """As gym.spaces.flatten for a batch, but it refuses a value that doesn't fit the space."""

    def __init__(self, space: gym.Space) -> None:
        self.parts = list(observation_parts(space))
        for part in self.parts:
            fault = f"Can't flatten {part.space!s:.200}, the env's {part}. Wrap the env to make numbers of it."
            require(is_flattenable(part.space), fault)
            if isinstance(part.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
                require_few_choices(gym.spaces.flatdim(part.space), f"The env's {part}")
        self.sizes = [gym.spaces.flatdim(part.space) for part in self.parts]
        self.size = sum(self.sizes)

    def part_rows(self, part: ObservationPart, size: int, batch: Any) -> np.ndarray:
        try:
            column = part.column(batch)
            if isinstance(part.space, gym.spaces.Box | gym.spaces.MultiBinary):
                return np.array(column, np.float32).reshape(len(column), size)
            if isinstance(part.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
                return one_hot_rows(part, column)
            return np.array([gym.spaces.flatten(part.space, value) for value in column], np.float32)
        except (ValueError, TypeError, LookupError) as error:
            fault = f"The env's {part} doesn't fit {part.space!s:.200}. Correct the env or its space."
            raise refusal(f"{fault} ({type(error).__name__}: {error!s:.200})") from error

    def __call__(self, batch: Any) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, size)."""
        pieces = [self.part_rows(part, size, batch) for part, size in zip(self.parts, self.sizes)]
        rows = pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)
        require(all_finite(rows), "The env gave an observation that is not finite.")
        return rows

    def final(self, observation: Any) -> np.ndarray:
        """An observation after termination is never learned from, so zeros stand in for one that doesn't fit."""
        try:
            return self([observation])
        except RunError:
            return np.zeros((1, self.size), np.float32)


def is_flattenable(space: gym.Space) -> bool:
    """Text could be flattened, but into the numbers of its letters, which no network here can read."""
    try:
        return space.is_np_flattenable and not isinstance(space, gym.spaces.Text)
    except NotImplementedError:
        return False
