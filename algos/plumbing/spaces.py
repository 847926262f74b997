"""What an agent knows of its envs, and what it gets from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .errors import refusal, require


class ImagePart(NamedTuple):
    shape: tuple[int, int, int]  # (channels, height, width). Stacked frames count as channels.
    brightest: int  # The value that the encoder scales to 1.
    frames: int  # How many steps it seems to span.


class SpaceSizes(NamedTuple):
    observation_size: int  # The length of a row.
    action_size: int  # Choices of a discrete action, over all its parts, or dimensions of a continuous one.
    action_kind: str  # discrete, multi_discrete, bounded or unbounded


class Spaces(SpaceSizes):
    """An observation is one flat row of float32: its vector, and then with --action-mask, a 0 or 1 for each action.

    With images the row is uint8: the bytes of those floats, then each image, then padding to a multiple of 4.
    """

    # Programs unpack the three sizes, so these are no fields of the tuple.
    choices: tuple[int, ...] = ()  # Of each part of a multi_discrete action. Each is padded to the longest.
    masked: bool = False
    images: tuple[ImagePart, ...] = ()
    encoder: str = "mlp"

    @property
    def details(self) -> tuple[Any, ...]:
        return self.choices, self.masked, self.images, self.encoder

    def with_details(
        self, choices: tuple[int, ...], masked: bool, images: tuple[ImagePart, ...], encoder: str
    ) -> Spaces:
        """They go in a class of their own, since flax rebuilds a tuple from its class and its fields alone."""
        details = {"choices": choices, "masked": masked, "images": images, "encoder": encoder}
        return type("Spaces", (Spaces,), details)(*self)

    def __reduce__(self) -> tuple[Any, ...]:
        return (Spaces.with_details, (tuple(self), *self.details))

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and getattr(other, "details", self.details) == self.details

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()

    @property
    def dtype(self) -> type:
        return np.uint8 if self.images else np.float32

    @property
    def vector_size(self) -> int:
        pixels = sum(math.prod(image.shape) for image in self.images)
        floats = (self.observation_size - pixels) // 4 if self.images else self.observation_size
        return floats - self.masked * self.action_size

    def floats(self, observations: np.ndarray) -> np.ndarray:
        """A view of the vector and the mask."""
        if not self.images:
            return observations
        return observations[..., : 4 * (self.vector_size + self.masked * self.action_size)].view(np.float32)

    def vector(self, observations: np.ndarray) -> np.ndarray:
        return self.floats(observations)[..., : self.vector_size] if self.images or self.masked else observations

    def with_vector(self, observations: np.ndarray, vector: np.ndarray) -> np.ndarray:
        if not (self.images or self.masked):
            return vector
        observations = observations.copy()
        self.vector(observations)[:] = vector
        return observations

    def mask(self, observations: np.ndarray) -> np.ndarray:
        return self.floats(observations)[..., self.vector_size :] > 0

    def real_choices(self) -> np.ndarray:
        """Which outputs of a multi_discrete policy aren't padding. (action_size,)."""
        return np.ravel(np.arange(max(self.choices)) < np.array(self.choices)[:, None])

    def checked(self, observations: Any, batched: bool = False) -> np.ndarray:
        """Observations as the networks take them: (envs, observation_size)."""
        array: np.ndarray = np.asarray(observations, self.dtype)
        if array.shape[-1:] != (self.observation_size,) or (batched and array.ndim != 2):
            raise refusal(f"The agent takes observations of shape (envs, {self.observation_size}), not {array.shape}.")
        return array


def require_few_choices(count: int, what: str) -> None:
    fault = f"{what} has {count:,} choices, and the limit is 500,000: each is a unit of the network. Wrap the env."
    require(count <= 500_000, fault, "env_id")


class Transitions(NamedTuple):
    observations: Any
    actions: Any  # As the agent gave them: neither clipped nor rescaled.
    rewards: Any
    next_observations: Any  # At an episode's end, its final observation and never the next one's first.
    terminated: Any
    truncated: Any


def stack_steps(steps: Sequence[Any]) -> Any:
    """Named tuples of arrays (envs, ...) -> one such tuple, of arrays (steps, envs, ...)."""
    return type(steps[0])(*map(np.array, zip(*steps)))
