"""--encoder, for scripts whose whole loop is compiled."""

from __future__ import annotations

import math

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from .spaces import Spaces


class Encoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size). With no image it has no weights.

    An image goes through MinAtar's network (Young and Tian 2019): 16 filters of 3 x 3, and then 128 units.
    `layer_norm` normalises each of the two before its ReLU.
    """

    spaces: Spaces
    layer_norm: bool = False

    @nn.compact
    def __call__(self, observations: Array) -> Array:
        def layer(inputs: Array, size: int) -> Array:
            outputs = nn.Dense(size, kernel_init=nn.initializers.orthogonal(math.sqrt(2)))(inputs)
            return nn.relu(nn.LayerNorm(epsilon=1e-5)(outputs) if self.layer_norm else outputs)

        if not self.spaces.images:
            return observations
        (channels, height, width), brightest, _ = self.spaces.images[0]
        pixels = observations.reshape(-1, height, width, channels)
        # A dense layer on each patch is the convolution. Inside a loop on a CPU, nn.Conv's gradient is far slower.
        shifts = [(down, right) for down in range(3) for right in range(3)]
        windows = [pixels[:, down : height - 2 + down, right : width - 2 + right] for down, right in shifts]
        patches = jnp.concatenate(windows, -1).reshape(-1, 9 * channels) / brightest
        return layer(layer(patches, 16).reshape(*observations.shape[:-1], -1), 128)
