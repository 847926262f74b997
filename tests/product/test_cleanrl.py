"""A command line written for CleanRL runs here, and each of its values arrives."""

import json
from pathlib import Path

from harness import for_scripts

SHARED = (
    "--exp-name old --seed 3 --total-timesteps 32 --no-track --wandb-project-name cleanRL --wandb-entity team"
    " --no-capture-video --no-cuda --torch-deterministic --save-model --gamma 0.9 --num-envs 2"
)


# A test holds the twins to the same flags.
@for_scripts(lambda script: not script.jax and script.facts.algorithm.cleanrl_flags)
def test_every_flag_of_cleanrl(script):
    script.args()  # Skips an Atari script without EnvPool's libraries.
    env_id = "BreakoutNoFrameskip-v4" if script.atari else "Pendulum-v1" if script.continuous else "CartPole-v1"
    line = f"--env-id {env_id} {SHARED} {script.facts.algorithm.cleanrl_flags}"
    script.main([*line.split(), "--eval-episodes", "0", "--torch-threads", "1"])

    (folder,) = Path("runs").glob(f"{env_id}__old__3__*")
    assert json.loads((folder / "result.json").read_text())["updates"] > 0
    args = json.loads((folder / "config.json").read_text())["args"]
    for flag, *value in map(str.split, line.replace("--", "\n").strip().splitlines()):
        expected = value[0] if value else str(not flag.startswith("no-"))
        assert str(args[flag.removeprefix("no-").replace("-", "_")]) == expected, flag
