"""--encoder, for torch."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from .encoder_sizes import IMPALA_CHANNELS, convolution_sizes, encoded_size, image_width
from .spaces import Spaces


def initialized(layer: nn.Conv2d | nn.Linear, orthogonal: bool = False) -> nn.Module:
    """Zero biases. Weights are orthogonal, or else torch's own: uniform within 1 / sqrt(inputs)."""
    if orthogonal:
        nn.init.orthogonal_(layer.weight, math.sqrt(2))
    nn.init.zeros_(layer.get_parameter("bias"))
    return layer


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = initialized(nn.Conv2d(channels, channels, 3, padding=1))
        self.second = initialized(nn.Conv2d(channels, channels, 3, padding=1))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + self.second(self.first(inputs.relu()).relu())


class ChannelNorm(nn.Module):
    """Layer normalisation over each pixel's channels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels, eps=1e-5)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.norm(inputs.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ImageNetwork(nn.Module):
    """Convolutions and one dense layer. Pixels within [0, 1], (batch, channels, height, width) -> (batch, width)."""

    def __init__(self, encoder: str, shape: tuple[int, int, int], layer_norm: bool = False) -> None:
        super().__init__()
        inputs, *sides = shape
        self.convolutions = nn.Sequential()
        if encoder == "impala":  # Espeholt et al. 2018
            for outputs in IMPALA_CHANNELS:
                self.convolutions.extend([initialized(nn.Conv2d(inputs, outputs, 3, padding=1)), nn.MaxPool2d(3, 2, 1)])
                self.convolutions.extend([ResidualBlock(outputs), ResidualBlock(outputs)])
                inputs = outputs
                sides = [math.ceil(side / 2) for side in sides]
            self.convolutions.append(nn.ReLU())
        else:
            for outputs, kernel, stride in convolution_sizes(shape):
                layer = initialized(nn.Conv2d(inputs, outputs, kernel, stride), orthogonal=True)
                norms = [ChannelNorm(outputs)] if layer_norm else []
                self.convolutions.extend([layer, *norms, nn.ReLU(inplace=True)])
                inputs = outputs
                sides = [(side - kernel) // stride + 1 for side in sides]
        dense = nn.Linear(inputs * math.prod(sides), image_width(encoder, shape))
        self.dense = initialized(dense, orthogonal=encoder == "cnn")
        self.norm = nn.LayerNorm(dense.out_features, eps=1e-5) if layer_norm else nn.Identity()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.norm(self.dense(self.convolutions(pixels).permute(0, 2, 3, 1).flatten(1))).relu()


class Encoder(nn.Module):
    """Observations (..., observation_size) -> features (..., size), and which actions are legal, or None if all are.

    The features are the vector, and then what each image's network makes of it. With no images it has no weights.
    `layer_norm` normalises the dense layer, and each convolution of --encoder cnn, before its ReLU.
    """

    def __init__(self, spaces: Spaces, layer_norm: bool = False) -> None:
        super().__init__()
        self.spaces = spaces
        self.size = encoded_size(spaces)
        self.networks = nn.ModuleList(ImageNetwork(spaces.encoder, image.shape, layer_norm) for image in spaces.images)
        self.real_choices: Tensor | None
        real_choices = torch.from_numpy(spaces.real_choices()) if spaces.choices else None
        self.register_buffer("real_choices", real_choices, persistent=False)

    def forward(self, observations: Tensor) -> tuple[Tensor, Tensor | None]:
        spaces = self.spaces
        if not (spaces.images or spaces.masked):
            return observations, self.real_choices
        floats = observations
        features = []
        if spaces.images:
            float_bytes = 4 * (spaces.vector_size + spaces.masked * spaces.action_size)
            floats = observations[..., :float_bytes].view(torch.float32)
            features = self.image_features(observations[..., float_bytes:])
        mask = floats[..., spaces.vector_size :] > 0 if spaces.masked else self.real_choices
        return torch.cat([floats[..., : spaces.vector_size], *features], -1), mask

    def image_features(self, pixels: Tensor) -> list[Tensor]:
        features = []
        for network, image in zip(self.networks, self.spaces.images):
            images = pixels[..., : math.prod(image.shape)].reshape(-1, *image.shape)
            outputs = []
            for group in images.split(1024):  # A whole rollout's activations at once could fill the memory.
                # With the channels last in memory, the convolutions take a third less time on a CPU.
                outputs.append(network(group.to(torch.float32, memory_format=torch.channels_last) / image.brightest))
            features.append(torch.cat(outputs).reshape(*pixels.shape[:-1], -1))
            pixels = pixels[..., math.prod(image.shape) :]
        return features
