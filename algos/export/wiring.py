"""What lies around a network in an exported policy. It is written once, for torch's arrays and for JAX's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from plainrl.plumbing.actions import ActionMap
from plainrl.plumbing.observations import dict_keys, height_axis, observation_parts


class Features(NamedTuple):
    """An observation as the agent's `Encoder` takes it apart. Each array is (batch, ...)."""

    vector: Any  # Normalised.
    images: list[Any]  # Each is flat, with its channels first.
    mask: Any  # For each output of the policy, padding included. None if the agent was trained without.


def seen_space(policy: Any) -> gym.Space:
    """The part of the env's observations that the policy reads."""
    space = getattr(policy.translator, "seen", policy.translator.vector.single_observation_space)
    return space["observation"] if policy.needs_masks and dict_keys(space) == ["observation"] else space


class Wiring:
    """The inputs are `observations`, and then `masks` and `memory` if the policy has them."""

    def __init__(self, policy: Any, observation_space: gym.Space, action_space: gym.Space) -> None:
        self.agent = policy.agent
        self.spaces = policy.translator.spaces
        self.observation_space = observation_space
        self.actions = ActionMap(action_space)
        self.discrete = "discrete" in self.actions.kind
        self.size = gym.spaces.flatdim(observation_space)
        self.mask_size = (sum(self.actions.choices) or self.actions.size) if policy.needs_masks else 0
        self.memory_size = self.agent.recall(1).shape[1] if hasattr(self.agent, "recall") else 0
        self.input_names = ["observations", *["masks"][: self.mask_size], *["memory"][: self.memory_size]]
        self.output_names = ["actions", *["next_memory"][: self.memory_size]]
        flattener = getattr(policy.translator, "flattener", None)
        self.find_columns(has_images=bool(flattener and flattener.images))
        normalizer = getattr(self.agent, "normalizer", None)
        self.moments = normalizer.inputs if normalizer and policy.args.norm_obs else None

    def find_columns(self, has_images: bool) -> None:
        vectors = [np.zeros(0, int)]
        self.image_columns = []
        start = 0
        for part in observation_parts(self.observation_space):
            columns = start + np.arange(gym.spaces.flatdim(part.space))
            start += len(columns)
            axis = height_axis(part.space)
            if has_images and axis is not None and "action_mask" not in part.path:
                channels_first = np.moveaxis(columns.reshape(part.space.shape), (axis, axis + 1), (-2, -1))
                self.image_columns.append(channels_first.ravel())
            else:
                vectors.append(columns)
        self.vector_columns = np.concatenate(vectors)

    def blank_inputs(self, batch: int) -> list[np.ndarray]:
        blanks = {
            "observations": np.zeros((batch, self.size), np.float32),
            "masks": np.ones((batch, self.mask_size), bool),
            "memory": np.zeros((batch, self.memory_size), np.float32),
        }
        return [blanks[name] for name in self.input_names]

    def features(self, constant: Callable[[Any], Any], observations: Any, masks: Any) -> Features:
        """`constant` makes an array of the framework's from NumPy's."""
        vector = observations[:, constant(self.vector_columns)] if self.image_columns else observations
        if self.moments:
            # The script subtracts in float64. Two float32 terms keep a large mean's last digits too.
            mean = np.float32(self.moments.mean)
            centered = vector - constant(mean) - constant(np.float32(self.moments.mean - mean))
            vector = (centered / constant(np.float32(np.sqrt(self.moments.variance + 1e-8)))).clip(-10, 10)
        if masks is not None and self.actions.choices:
            real = self.spaces.real_choices()
            masks = masks[:, constant(real.cumsum() - 1)] & constant(real)
        return Features(vector, [observations[:, constant(columns)] for columns in self.image_columns], masks)

    def env_actions(self, constant: Callable[[np.ndarray], Any], actions: Any) -> Any:
        """As `ActionMap`. Choices are integers, and any other action is float32."""
        space = self.actions.space
        actions = actions.reshape(-1, *space.shape)
        if self.discrete:
            return actions + constant(np.array(self.actions.start, int))
        with np.errstate(over="ignore"):  # A float64 bound may pass float32's range, and is then no bound.
            terms = (self.actions.center, self.actions.scale, space.low, space.high)
            center, scale, low, high = (constant(np.array(term, np.float32)) for term in terms)
        return (center + scale * actions).clip(low, high)
