"""Writes a tiny finished run for each kind of checkpoint that the folder lacks, for test_saved_runs.py.

uv run python tests/save_runs.py tests/saved_runs/format-1

Format 2 differs only in how a large replay is stored, so one run stands for it.
"""

import os
import sys
from pathlib import Path

from harness import SCRIPTS, Script

# An Atari run is a megabyte, so these two stand for the frame replay and for each framework's convolutions.
ATARI = ("dqn_atari", "ppo_atari_xla_jax")

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    if Path.cwd().name == "format-2":
        if not Path("dqn").exists():  # Its observations are zeros, which git compresses and chunks share.
            flags = {"env_id": "stopping_envs:Stopping/Wide-v0", "env_kwargs": {"blank": True}, "hidden_sizes": (1,)}
            Script("dqn").run(**flags, total_timesteps=132, eval_episodes=2, run_dir="dqn")
            Path("dqn/.lock").unlink(missing_ok=True)
        sys.exit()
    for script in SCRIPTS:
        if (not script.atari or script.name in ATARI) and not Path(script.name).exists():
            game = {"env_id": "Skiing-v5"} if script.atari else {}  # Breakout would score 0 whatever the agent did.
            script.run(**game, total_timesteps=64, eval_episodes=2, eval_max_steps=30, run_dir=script.name)
            Path(script.name, ".lock").unlink(missing_ok=True)
