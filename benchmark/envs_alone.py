"""Step envs with random actions and no agent, and print their steps/s: the ceiling for speed.py's entrants.

python benchmark/envs_alone.py envpool '{"env_id": "CartPole-v1", "num_envs": 4}'
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


def compiled_player(envs: Any) -> Callable[[np.ndarray], Any]:
    """EnvPool stepped from Python spends longer in its wrapper than a small env does in its step."""
    import jax

    jax.config.update("jax_enable_x64", True)  # MuJoCo is float64.
    handle, _, _, step = envs.xla()
    play = jax.jit(
        lambda handle, plan: jax.lax.scan(lambda token, actions: (step(token, actions)[0], None), handle, plan)
    )
    return lambda plan: jax.block_until_ready(play(handle, plan))


def main() -> None:
    backend, flags = sys.argv[1], json.loads(sys.argv[2])
    count = flags["num_envs"]
    envs: Any
    if backend == "envpool":
        import envpool

        envs = envpool.make_gymnasium(flags["env_id"], num_envs=count, num_threads=1)
    else:
        envs = gym.make_vec(flags["env_id"], count, "sync")
    space = gym.vector.utils.batch_space(envs.single_action_space, count)
    plan = np.array([space.sample() for _ in range(128)])
    play = compiled_player(envs) if backend == "envpool" else lambda plan: list(map(envs.step, plan))
    envs.reset()
    play(plan := plan.astype(np.int32) if plan.dtype.kind == "i" else plan)
    steps, started = 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < 1.5:
        play(plan)
        steps += len(plan) * count
    print(json.dumps({"global_step": steps + flags.get("learning_starts", 0), "sps": steps / seconds}))


if __name__ == "__main__":
    main()
