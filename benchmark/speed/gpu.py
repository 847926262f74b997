"""Run the tests that need a GPU, then time every script on it and on one core.

uv run --extra cuda python benchmark/speed/gpu.py
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from plainrl import SCRIPTS
from plainrl.benchmark.speed.race import CASES
from plainrl.benchmark.speed.steady import Entrant

ROOT = Path(__file__).parents[2]
CHEETAH = {"env_id": "HalfCheetah-v5", "learning_starts": 500}
# The work for the script that a title starts with, and its twins. A flag that is not given has the script's default.
WORK: dict[str, dict[str, Any]] = {
    "ppo": CASES["ppo-cartpole"]["flags"],
    "dqn": CASES["dqn-cartpole"]["flags"],
    "c51": {"learning_starts": 500},
    "sarsa": {},
    "pqn": {},
    "ppo_lstm": CASES["ppo_lstm-cleanrl"]["flags"],
    "ppo_rnd": {"num_iterations_obs_norm_init": 0},
    "rainbow": {"learning_starts": 500},
    "ppg": {},
    "ddpg": CASES["ddpg-halfcheetah"]["flags"],
    "td3": CASES["td3-halfcheetah"]["flags"],
    "sac": CASES["sac-halfcheetah"]["flags"],
    "sac_discrete": {"learning_starts": 500},
    "crossq": CHEETAH,
    "crossq, `--preset paper`": CHEETAH | {"preset": "paper"},
    "simba": CHEETAH,
    "simba, `--preset paper`": CHEETAH | {"preset": "paper"},
    "ppo_tensor, 4,096 envs": CASES["ppo-tensor"]["flags"],
    "ppo_pure_jax, 4,096 envs": {"num_envs": 4096, "num_steps": 32},
    "ppo_pure_jax, 128 seeds": CASES["ppo-seeds"]["flags"] | {"num_seeds": 128},
    "ppo_atari": {},
    "dqn_atari": CASES["dqn-breakout"]["flags"],
    "c51_atari": CASES["dqn-breakout"]["flags"],
}
COLUMNS = ON_CPU, ON_GPU, COMPILED = "One core", "GPU", "GPU, `--compile`"
NAMES = tuple(dict.fromkeys(title.partition(",")[0] for title in WORK))


def script_of(title: str) -> str:
    return title.partition(",")[0]


def entrants_for(title: str) -> dict[tuple[str, str], tuple[str, dict[str, Any]]]:
    """A script and its JAX twins, each with its flags, by row and column."""
    name = script_of(title)
    twins = [twin for twin in (f"{name}_jax", f"{name}_xla_jax", f"{name}_pure_jax") if twin in SCRIPTS]
    entrants = {}
    for script in name, *twins:
        row = title.replace(name, f"`{script}`")
        if not ("atari" in script and "jax" in script):  # On a CPU, those take minutes to compile.
            entrants[row, ON_CPU] = script, WORK[title]
        entrants[row, ON_GPU] = script, WORK[title]
        if "jax" not in script:
            entrants[row, COMPILED] = script, WORK[title] | {"compile": True}
    return entrants


def time_together(titles: Sequence[str], rounds: int) -> list[list[str]]:
    """They start side by side, and then work one at a time, as in steady.py. Gives each row's median rates."""
    entrants = {cell: entrant for title in titles for cell, entrant in entrants_for(title).items()}
    with contextlib.ExitStack() as stack:
        started = []
        for place, ((_, column), (script, flags)) in enumerate(entrants.items()):
            started.append(stack.enter_context(Entrant("", script, 1 if column == ON_CPU else None, flags, place)))
        for entrant in started:
            entrant.wait()
        medians = np.median([[entrant.turn() for entrant in started] for _ in range(rounds)], axis=0)
    rates = {cell: f"{rate:,.0f}" for cell, rate in zip(entrants, medians)}
    rows = dict.fromkeys(row for row, _ in entrants)
    return [[row, *(rates.get((row, column), "") for column in COLUMNS)] for row in rows]


def main(scripts: tuple[str, ...] = NAMES, repeats: int = 5, tests: bool = True) -> None:
    """Test and time the scripts on a GPU.

    Args:
        scripts: Time only these scripts, with their twins.
        repeats: Turns that each entrant takes.
        tests: Run the tests first.
    """
    unknown = set(scripts).difference(NAMES)
    if unknown:
        sys.exit(f"No such script: {', '.join(unknown)}. Choose from {', '.join(NAMES)}.")
    if not shutil.which("nvidia-smi"):
        sys.exit("This needs an NVIDIA GPU and its driver: nvidia-smi was not found.")
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"], check=True)
    status = 0
    if tests:
        status = subprocess.run([sys.executable, "-m", "pytest", "-m", "gpu"], cwd=ROOT).returncode
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The entrants share the card.
    together = max(1, len(os.sched_getaffinity(0)) // 4)
    print(f"| Steps/s | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    titles = [title for title in WORK if script_of(title) in scripts]
    for first in range(0, len(titles), together):
        for row in time_together(titles[first : first + together], repeats):
            print(f"| {' | '.join(row)} |", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    tyro.cli(main)
