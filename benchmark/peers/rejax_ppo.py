# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "gymnax==0.0.9",
#     "rejax==0.1.3",
# ]
# ///
"""Train Rejax's PPO on the work that plainrl's flags describe, and print its steps/s.

Its env is rewritten in JAX and it logs nothing, so it is a reference for what one compiled program can reach.

    uv run --script benchmark/peers/rejax_ppo.py rejax ppo '{"env_id": "CartPole-v1", ...}'
"""

import json
import sys
import time

import jax
import rejax


def main() -> None:
    flags = json.loads(sys.argv[3])
    steps = flags["total_timesteps"]
    learner = rejax.PPO.create(
        env=flags["env_id"],
        total_timesteps=steps,
        eval_freq=steps,
        num_epochs=flags["update_epochs"],
        agent_kwargs={"hidden_layer_sizes": flags["hidden_sizes"], "activation": "tanh"},
        num_envs=flags["num_envs"],
        num_steps=flags["num_steps"],
        num_minibatches=flags["num_minibatches"],
        learning_rate=flags["learning_rate"],
        ent_coef=flags["ent_coef"],
    )
    learner = learner.replace(eval_callback=lambda *_: ())  # Only training is timed.
    key = jax.random.PRNGKey(flags["seed"])
    train = jax.jit(learner.train).lower(key).compile()
    started = time.perf_counter()
    jax.block_until_ready(train(key))
    print(json.dumps({"global_step": steps, "sps": steps / (time.perf_counter() - started)}))


if __name__ == "__main__":
    main()
