"""A command line written for CleanRL runs here, and each of its values arrives."""

import json
from pathlib import Path

from harness import for_scripts

SHARED = (
    "--exp-name old --seed 3 --total-timesteps 32 --no-track --wandb-project-name cleanRL --wandb-entity team"
    " --no-capture-video --no-cuda --torch-deterministic --save-model --gamma 0.9 --num-envs 2"
)
REPLAY = "--buffer-size 100 --batch-size 4 --learning-starts 24"
Q_LEARNING = (
    f"{REPLAY} --learning-rate 0.00025 --target-network-frequency 500 --start-e 0.9 --end-e 0.05"
    " --exploration-fraction 0.5 --train-frequency 4"
)
ACTOR_CRITIC = f"{REPLAY} --tau 0.01 --policy-frequency 2"
OWN = {
    "ppo": "--learning-rate 0.00025 --num-steps 16 --num-minibatches 2 --update-epochs 1 --clip-coef 0.1"
    " --ent-coef 0.01 --gae-lambda 0.9 --vf-coef 0.4 --max-grad-norm 0.6"
    " --anneal-lr --no-norm-adv --clip-vloss --target-kl 0.02",
    "dqn": f"{Q_LEARNING} --tau 0.5",
    "c51": f"{Q_LEARNING} --n-atoms 101 --v-min -20.0 --v-max 20.0",
    "ddpg": f"{ACTOR_CRITIC} --learning-rate 0.0003 --exploration-noise 0.2",
    "td3": f"{ACTOR_CRITIC} --learning-rate 0.0003 --exploration-noise 0.2 --policy-noise 0.3 --noise-clip 0.4",
    "sac": f"{ACTOR_CRITIC} --policy-lr 0.0003 --q-lr 0.002 --target-network-frequency 2 --alpha 0.3 --no-autotune",
}


@for_scripts(lambda script: not script.jax and script.algorithm in OWN)  # A test holds the twins to the same flags.
def test_every_flag_of_cleanrl(script):
    script.args()  # Skips an Atari script without EnvPool's libraries.
    env_id = "BreakoutNoFrameskip-v4" if script.atari else "Pendulum-v1" if script.continuous else "CartPole-v1"
    line = f"--env-id {env_id} {SHARED} {OWN[script.algorithm]}"
    script.main([*line.split(), "--eval-episodes", "0", "--torch-threads", "1"])

    (folder,) = Path("runs").glob(f"{env_id}__old__3__*")
    assert json.loads((folder / "result.json").read_text())["updates"] > 0
    args = json.loads((folder / "config.json").read_text())["args"]
    for flag, *value in map(str.split, line.replace("--", "\n").strip().splitlines()):
        expected = value[0] if value else str(not flag.startswith("no-"))
        assert str(args[flag.removeprefix("no-").replace("-", "_")]) == expected, flag
