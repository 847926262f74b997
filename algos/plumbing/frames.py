"""Takes the newest frame of each image out of an observation."""

from __future__ import annotations

import math

import numpy as np

from .spaces import Spaces


def frame_shapes(spaces: Spaces) -> list[tuple[int, int, int]]:
    """(channels, height, width) of one frame of each image. An image that is no stack is a single frame."""
    return [(image.shape[0] // image.frames, image.shape[1], image.shape[2]) for image in spaces.images]


def vector_and_newest_frames(spaces: Spaces, observations: np.ndarray) -> np.ndarray:
    """(..., observation_size) -> float32 rows with the vector, and then each frame. The mask is left out."""
    parts = [spaces.vector(observations)]
    end = 4 * spaces.floats(observations).shape[-1]
    for image, shape in zip(spaces.images, frame_shapes(spaces)):
        end += math.prod(image.shape)
        parts.append(observations[..., end - math.prod(shape) : end])
    return np.concatenate(parts, -1, dtype=np.float32)
