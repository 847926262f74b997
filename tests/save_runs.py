"""Writes a tiny finished run for each kind of checkpoint that the folder lacks, for test_saved_runs.py.

uv run python tests/save_runs.py tests/saved_runs/format-1
"""

import os
import sys
from pathlib import Path

from harness import SCRIPTS

# An Atari run is a megabyte, so these two stand for the frame replay and for each framework's convolutions.
ATARI = ("dqn_atari", "ppo_atari_xla_jax")

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    os.chdir(sys.argv[1])
    for script in SCRIPTS:
        if (not script.atari or script.name in ATARI) and not Path(script.name).exists():
            game = {"env_id": "Skiing-v5"} if script.atari else {}  # Breakout would score 0 whatever the agent did.
            script.run(**game, total_timesteps=64, eval_episodes=2, eval_max_steps=30, run_dir=script.name)
            Path(script.name, ".lock").unlink(missing_ok=True)
