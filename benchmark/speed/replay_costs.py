"""Print what replay costs: the time of a prioritised batch as the buffer grows, and the memory of 100,000 images.

python benchmark/speed/replay_costs.py
"""

import timeit
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil

from plainrl import rainbow
from plainrl.extras.images import ImageSpaces, image_replay, image_spaces
from plainrl.plumbing.spaces import Spaces
from plainrl.plumbing.transitions import Transitions


def batch_microseconds(size: int, batch_size: int = 64) -> float:
    """To draw a batch from a full tree, and give it new priorities."""
    generator = np.random.default_rng(0)
    tree = rainbow.SumTree(size)
    for slots in np.array_split(np.arange(size), 1 + size // 2**14):
        tree.set(slots, generator.random(len(slots)))

    def draw_and_set() -> None:
        tree.set(tree.find(generator.random(batch_size)), generator.random(batch_size))

    return 1e6 * min(timeit.repeat(draw_and_set, number=1000, repeat=5)) / 1000


def image_gigabytes(steps: int, shape: tuple[int, int, int]) -> float:
    """How much the process grows while a replay fills with images of noise, no two of which are alike."""
    generator = np.random.default_rng(0)
    env = SimpleNamespace(
        observation_space=gym.spaces.Box(0, 255, shape, np.uint8), action_space=gym.spaces.Discrete(2)
    )
    args = rainbow.Args(buffer_size=steps, total_timesteps=steps)
    spaces = image_spaces(args, Spaces(env))
    assert isinstance(spaces, ImageSpaces)
    before = psutil.Process().memory_info().rss
    replay = image_replay(args, spaces)
    zero = np.zeros(1, bool)
    observation = generator.integers(256, size=(1, spaces.observation_size), dtype=np.uint8)
    for _ in range(steps):
        following = generator.integers(256, size=observation.shape, dtype=np.uint8)
        replay.add(Transitions(observation, zero, zero, following, zero, zero))
        observation = following
    return (psutil.Process().memory_info().rss - before) / 1e9


if __name__ == "__main__":
    print(f"100,000 steps of 96 x 96 x 3: {image_gigabytes(100_000, (3, 96, 96)):.2f} GB")
    for power in range(3, 8):
        print(f"A batch of 64 from {10**power:,}: {batch_microseconds(10**power):.0f} microseconds")
