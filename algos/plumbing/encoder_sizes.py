"""The sizes of the image networks, which are the same in torch and JAX."""

from __future__ import annotations

from .spaces import Spaces

IMPALA_CHANNELS = (16, 32, 32)


def convolution_sizes(shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """(channels, kernel, stride) for each layer of --encoder cnn, on an image of (channels, height, width)."""
    side = min(shape[1:])
    if side >= 36:  # Mnih et al. 2015
        return [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    if side >= 16:
        return [(16, 4, 2), (32, 3, 2)]
    return [(16, 3, 1)]  # Young and Tian 2019, for MinAtar


def image_width(encoder: str, shape: tuple[int, ...]) -> int:
    """The units of the dense layer after the convolutions."""
    if encoder == "impala":
        return 256
    return 512 if min(shape[1:]) >= 36 else 128


def encoded_size(spaces: Spaces) -> int:
    return spaces.vector_size + sum(image_width(spaces.encoder, image.shape) for image in spaces.images)
