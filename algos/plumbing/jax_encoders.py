"""--encoder, for JAX."""

from __future__ import annotations

import functools
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from .encoder_sizes import IMPALA_CHANNELS, convolution_sizes, image_width
from .spaces import Spaces


class ImageNetwork(nn.Module):
    """Convolutions and one dense layer. Pixels within [0, 1], (batch, channels, height, width) -> (batch, width)."""

    encoder: str
    layer_norm: bool = False

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        def activate(inputs: Array) -> Array:
            return nn.relu(nn.LayerNorm(epsilon=1e-5)(inputs) if self.layer_norm else inputs)

        features = pixels.transpose(0, 2, 3, 1)
        if self.encoder == "impala":  # Espeholt et al. 2018
            initializer = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
            for outputs in IMPALA_CHANNELS:
                convolution = functools.partial(nn.Conv, outputs, (3, 3), kernel_init=initializer)
                # "SAME" would pad an even side at one end only.
                features = nn.max_pool(convolution()(features), (3, 3), (2, 2), ((1, 1), (1, 1)))
                for _ in range(2):
                    hidden = convolution()(nn.relu(features))
                    features = features + convolution()(nn.relu(hidden))
            features = nn.relu(features)
        else:
            initializer = nn.initializers.orthogonal(math.sqrt(2))
            for outputs, kernel, stride in convolution_sizes(pixels.shape[1:]):
                layer = nn.Conv(outputs, (kernel, kernel), stride, "VALID", kernel_init=initializer)
                features = activate(layer(features))
        dense = nn.Dense(image_width(self.encoder, pixels.shape[1:]), kernel_init=initializer)
        return activate(dense(features.reshape(len(pixels), -1)))


class Encoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size), and which actions are legal, or None if all are.

    The features are the vector, and then what each image's network makes of it. With no images it has no weights.
    `layer_norm` normalises the dense layer, and each convolution of --encoder cnn, before its ReLU.
    """

    spaces: Spaces | None
    layer_norm: bool = False

    @nn.compact
    def __call__(self, observations: Array) -> tuple[Array, Array | None]:
        spaces = self.spaces
        if spaces is None:
            return observations, None
        real_choices = jnp.asarray(spaces.real_choices()) if spaces.choices else None
        if not (spaces.images or spaces.masked):
            return observations, real_choices
        floats = observations
        features = []
        if spaces.images:
            leading = observations.shape[:-1]
            count = spaces.vector_size + spaces.masked * spaces.action_size
            floats = jax.lax.bitcast_convert_type(observations[..., : 4 * count].reshape(*leading, count, 4), "float32")
            pixels = observations[..., 4 * count :]
            for image in spaces.images:
                images = pixels[..., : math.prod(image.shape)].reshape(-1, *image.shape)
                network = ImageNetwork(spaces.encoder, self.layer_norm)
                features.append(network(images / image.brightest).reshape(*leading, -1))
                pixels = pixels[..., math.prod(image.shape) :]
        mask = floats[..., spaces.vector_size :] > 0 if spaces.masked else real_choices
        return jnp.concatenate([floats[..., : spaces.vector_size], *features], -1), mask
