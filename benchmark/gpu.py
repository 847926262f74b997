"""Run the tests that need a GPU, then time every script on it beside its algorithm in plain eager torch.

uv run --extra cuda python benchmark/gpu.py
"""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import tyro

from plainrl.benchmark.speed import CASES, race

ROOT = Path(__file__).parent.parent
# The work for each torch script and its twins. Where speed.toml has no case, it is the script's own defaults.
WORK: dict[str, dict[str, Any]] = {
    "ppo": CASES["ppo-cartpole"]["flags"],
    "dqn": CASES["dqn-cartpole"]["flags"],
    "c51": {"total_timesteps": 16_000, "learning_starts": 1000},
    "sarsa": {"total_timesteps": 40_000},
    "ddpg": CASES["ddpg-halfcheetah"]["flags"],
    "td3": CASES["td3-halfcheetah"]["flags"],
    "sac": CASES["sac-halfcheetah"]["flags"],
    "ppo_atari": {"total_timesteps": 8192},
    "dqn_atari": CASES["dqn-breakout"]["flags"],
    "c51_atari": CASES["dqn-breakout"]["flags"],
}


def entrants_for(name: str) -> dict[str, dict[str, Any]]:
    """A torch script, eager and compiled, and its JAX twins."""
    work = WORK[name] | {"cores": None}
    entrants = {
        name: work | {"name": name},
        f"{name} --compile": work | {"name": name, "compile": True},
    }
    for twin in (f"{name}_jax", f"{name}_xla_jax", f"{name}_pure_jax"):
        if (ROOT / "algos" / f"{twin}.py").exists():
            entrants[twin] = work | {"name": twin}
    return entrants


def main(scripts: tuple[str, ...] = tuple(WORK), repeats: int = 1, tests: bool = True) -> None:
    """Test and time the scripts on a GPU.

    Args:
        scripts: Time only these torch scripts, with their twins.
        repeats: Turns that each entrant takes.
        tests: Run the tests first.
    """
    unknown = set(scripts) - WORK.keys()
    if unknown:
        sys.exit(f"No such script: {', '.join(unknown)}. Choose from {', '.join(WORK)}.")
    if not shutil.which("nvidia-smi"):
        sys.exit("This needs an NVIDIA GPU and its driver: nvidia-smi was not found.")
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    status = 0
    if tests:
        status = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], cwd=ROOT).returncode
    for name in scripts:
        race(name, entrants_for(name), baselines=[name], repeats=repeats)
    sys.exit(status)


if __name__ == "__main__":
    tyro.cli(main)
