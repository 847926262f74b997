"""Turns an env's observations into the flat rows that agents see."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from .actions import ActionMap
from .errors import RunError, all_finite, refusal, require
from .spaces import ImagePart, Spaces, require_few_choices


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


def dict_keys(space: gym.Space) -> list[str]:
    return list(space) if isinstance(space, gym.spaces.Dict) else []


def chosen_keys(space: gym.Space, keys: Sequence[str]) -> list[str]:
    """--obs-keys in the space's own order, or all of its keys."""
    for key in keys:
        offered = " ".join(dict_keys(space)) or "no keys, because it is no Dict"
        require(key in dict_keys(space), f"--obs-keys has {key}, but the observation has {offered}.", "obs_keys")
    return [key for key in dict_keys(space) if key in keys or not keys]


def is_flattenable(space: gym.Space) -> bool:
    """Text could be flattened, but into the numbers of its letters, which no network here can read."""
    try:
        return space.is_np_flattenable and not isinstance(space, gym.spaces.Text)
    except NotImplementedError:
        return False


def require_usable(parts: list[ObservationPart], space: gym.Space) -> None:
    for part in parts:
        if not is_flattenable(part.space):
            unusable = {other.path[:1] for other in parts if not is_flattenable(other.space)}
            rest = dict.fromkeys(str(other.path[0]) for other in parts if other.path[:1] not in unusable)
            cure = f"Leave it out with --obs-keys {' '.join(rest)}" if rest and dict_keys(space) else "Wrap the env"
            kind = type(part.space).__name__
            raise refusal(f"Can't flatten {kind}, the space of the env's {part}. {cure}.", "env_id", "obs_keys")
        if isinstance(part.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            require_few_choices(gym.spaces.flatdim(part.space), f"The env's {part}")


def height_axis(space: gym.Space) -> int | None:
    """Where an image's height stands, with its width next. None for what is no image.

    Of the neighbouring axes that are both 5 or longer, an equal pair is taken first, and then the larger pair.
    """
    shape = space.shape or ()
    has_pixels = isinstance(space, gym.spaces.MultiBinary) or space.dtype in (np.uint8, np.bool_)
    if not has_pixels or isinstance(space, gym.spaces.MultiDiscrete) or len(shape) > 4:
        return None
    pairs = {axis: shape[axis : axis + 2] for axis in range(len(shape) - 1) if min(shape[axis : axis + 2]) >= 5}
    return max(pairs, key=lambda axis: (pairs[axis][0] == pairs[axis][1], min(pairs[axis])), default=None)


def describe_image(space: Any) -> ImagePart:
    axis = height_axis(space) or 0
    height, width = space.shape[axis : axis + 2]
    channels = math.prod(space.shape) // (height * width)
    is_stack = axis > 0 and (len(space.shape) == 4 or channels != 3)
    brightest = int(space.high.max()) if isinstance(space, gym.spaces.Box) else 1
    return ImagePart((channels, height, width), max(1, brightest), space.shape[0] if is_stack else 1)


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


def float_rows(part: ObservationPart, column: Any) -> np.ndarray:
    if isinstance(part.space, gym.spaces.Box | gym.spaces.MultiBinary):
        return np.array(column, np.float32).reshape(len(column), math.prod(part.space.shape))
    if isinstance(part.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return one_hot_rows(part, column)
    return np.array([gym.spaces.flatten(part.space, value) for value in column], np.float32)


def pixel_rows(part: ObservationPart, column: Any) -> np.ndarray:
    """Channels first, so that the frames of a stack lie apart."""
    images = np.asarray(column)
    if images.shape[1:] != part.space.shape or images.dtype.kind == "f":
        raise ValueError(f"it is {images.dtype}, of shape {images.shape[1:]}")
    axis = 1 + (height_axis(part.space) or 0)
    return np.moveaxis(images, (axis, axis + 1), (-2, -1)).astype(np.uint8, order="C").reshape(len(images), -1)


class Flattener:
    """Makes rows as `Spaces` describes them, and refuses a value that doesn't fit its space."""

    def __init__(
        self, space: gym.Space, actions: ActionMap, keys: Sequence[str] = (), masked: bool = False, encoder: str = "mlp"
    ) -> None:
        dropped = set(dict_keys(space)) - set(chosen_keys(space, keys)) | ({"action_mask"} if masked else set())
        parts = [part for part in observation_parts(space) if not dropped.intersection(part.path[:1])]
        require_usable(parts, space)
        self.pictures = [
            part for part in parts if height_axis(part.space) is not None and "action_mask" not in part.path
        ]
        self.images = self.pictures if encoder != "mlp" else []
        self.vectors = [part for part in parts if part.path not in [image.path for image in self.images]]
        fault = f"--encoder {encoder} needs an image: uint8 or boolean, with 2 to 4 axes, and at least 5 x 5."
        require(self.images or encoder == "mlp", f"{fault} The env has {space!s:.200}.", "encoder")
        self.masks = [part for part in observation_parts(space) if masked and part.path[:1] == ("action_mask",)]
        if masked:
            self.check_mask_size(actions)

        images = tuple(describe_image(part.space) for part in self.images)
        size = sum(gym.spaces.flatdim(part.space) for part in self.vectors) + masked * actions.size
        if images:
            size = 4 * (size + math.ceil(sum(math.prod(image.shape) for image in images) / 4))
        self.spaces = Spaces(size, actions.size, actions.kind).with_details(actions.choices, masked, images, encoder)

    def check_mask_size(self, actions: ActionMap) -> None:
        require("discrete" in actions.kind, "--action-mask needs discrete actions.", "action_mask")
        require(self.masks, "--action-mask is on, but the env's observation has no action_mask.", "action_mask")
        given = sum(math.prod(part.space.shape) for part in self.masks)
        needed = sum(actions.choices) or actions.size
        fault = (
            f"The action mask has {given} entries, but needs one for each choice of {actions.space!s:.200}: {needed}."
        )
        require(given == needed, fault, "action_mask")

    def read(self, part: ObservationPart, batch: Any, convert: Any) -> np.ndarray:
        try:
            return convert(part, part.column(batch))
        except (ValueError, TypeError, LookupError) as error:
            fault = f"The env's {part} doesn't fit {part.space!s:.200}. Correct the env or its space."
            raise refusal(f"{fault} ({type(error).__name__}: {error!s:.200})") from error

    def mask_rows(self, batch: Any, terminated: Any) -> np.ndarray:
        """After termination no action is taken, so there every one counts as legal."""
        given = np.concatenate([self.read(part, batch, float_rows) for part in self.masks], axis=1)
        masks = np.zeros((len(given), self.spaces.action_size), np.float32)
        real = self.spaces.real_choices() if self.spaces.choices else slice(None)
        masks[:, real] = (given != 0) | np.reshape(terminated, (-1, 1))
        by_part = masks.reshape(len(masks), len(self.spaces.choices) or 1, -1)
        fault = "The env's action mask allows nothing, though the episode has not terminated. End it, or allow a no-op."
        require(by_part.any(-1).all(), fault)
        return masks

    def __call__(self, batch: Any, terminated: Any = False) -> np.ndarray:
        """A list of observations, or a vector env's batch of them -> (envs, observation_size)."""
        pieces = [self.read(part, batch, float_rows) for part in self.vectors]
        if self.masks:
            pieces.append(self.mask_rows(batch, terminated))
        for piece in pieces:
            require(all_finite(piece), "The env gave an observation that is not finite.")
        if self.images:
            pieces = [piece.view(np.uint8) for piece in pieces]
            pieces += [self.read(part, batch, pixel_rows) for part in self.images]
            pieces.append(np.zeros((len(pieces[0]), -sum(piece.shape[1] for piece in pieces) % 4), np.uint8))
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis=1)

    def final(self, observation: Any) -> np.ndarray:
        """An observation after termination is never learned from, so zeros stand in for one that doesn't fit."""
        try:
            return self([observation], terminated=True)
        except RunError:
            return np.zeros((1, self.spaces.observation_size), self.spaces.dtype)
