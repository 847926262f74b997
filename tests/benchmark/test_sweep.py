import contextlib
import dataclasses
import hashlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import tyro

from plainrl.benchmark import report, sweep
from plainrl.benchmark.flags import command_line
from plainrl.benchmark.folders import folder_name
from plainrl.benchmark.local import share_out
from plainrl.benchmark.suite import read_suite

ROOT = Path(__file__).parents[2]

# A user's env. At its 80th step it waits for as long as the file "hold" is there.
GATED_ENV = """
import json, os, pathlib, subprocess, sys, time
import gymnasium as gym

class Gated(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, helper=False, note=""):
        self.helper, self.steps = helper, 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps += 1
        if self.steps == 80 and os.path.exists("hold"):
            sleeper = [sys.executable, "-c", "import time; time.sleep(100)"]
            pids = [os.getpid(), *([subprocess.Popen(sleeper).pid] if self.helper else [])]
            pathlib.Path(f"{pids[0]}.partial").write_text(json.dumps(pids))
            os.rename(f"{pids[0]}.partial", f"{pids[0]}.held")
            while os.path.exists("hold"):
                time.sleep(0.05)
        return 0, 1.0, self.steps % 4 == 0, False, {}

gym.register("Gated-v0", Gated)
"""

# Training would start after the budget, so a run of this compiles next to nothing.
GATED_SUITE = """
seeds = [1]

[args]
total-timesteps = 128
num_envs = 1
checkpoint-frequency = 64
eval-episodes = 0

[envs.gated]
env-id = "gated_env:Gated-v0"

[variants.base]
script = "dqn_jax"
"""

# A user's edit. With one env the script crashes, after overwriting its original while the next run is waiting.
CRASH = """
if __name__ == "__main__" and "broken" in sys.argv[-1]:
    Path("study/my dqn.py").write_text("raise SystemExit('the edited script ran')")
    raise ZeroDivisionError("a bug in the user's script")
"""

PLAIN_SUITE = """\
seeds = [1, 2]
args = { total-timesteps = 64 }

[envs.cartpole]
env-id = "CartPole-v1"

[variants.base]
script = "ppo_jax"
clip-coef = 0.1
"""


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return found


def alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def read(path):
    return json.loads(Path(path).read_text())


def starts(folder):
    """The step at which each of a run's processes began, from the progress bars in its log."""
    parts = Path(folder, "log.txt").read_text("utf-8").split("\n$ ")[1:]
    return [int(part.partition("/128 [")[0].split()[-1]) for part in parts]


def dry_run(capsys, suite, *words):
    """The flags of each command that would run."""
    sweep.main([suite, "--dry-run", *words])
    return [shlex.split(line)[2:] for line in capsys.readouterr().out.splitlines()[1:]]


def test_a_users_script_runs_from_its_snapshot_and_a_failure_stops_nothing(capsys):
    Path("study").mkdir()
    Path("study/gated_env.py").write_text(GATED_ENV)
    Path("study/my_defaults.py").write_text("BONUS = 0.0")
    source = (ROOT / "algos/dqn_jax.py").read_text("utf-8")
    source = source.replace("class Args:\n", "class Args:\n    bonus: float = __import__('my_defaults').BONUS\n")
    source = source.replace("import filelock\n", CRASH + "import filelock\n", 1)
    Path("study/my dqn.py").write_bytes(source.encode())
    suite = GATED_SUITE.partition("[envs")[0] + (
        "[envs.broken]\nenv-id = 'gated_env:Gated-v0'\n"
        "[envs.sound]\nenv-id = 'gated_env:Gated-v0'\nenv-kwargs = { note = '$(touch shell); `touch shell`' }\n"
        "[variants.'../mine']\nscript = 'my dqn.py'\nbonus = 0.5\nexp-name = '--help'\n"
    )
    Path("study/suite.toml").write_text(suite)
    with pytest.raises(SystemExit, match=r"^1$"):
        sweep.main(["study/suite.toml", "--out", "my runs", "--workers", "1"])
    output = capsys.readouterr()
    listing = output.err.partition("../mine on broken, seed 1 failed with status 1")[2]
    assert "ZeroDivisionError: a bug in the user's script" in listing
    assert "1 of 2 runs finished" in output.out

    assert "the edited script ran" in Path("study/my dqn.py").read_text()
    (sound,) = Path("my runs").glob("*/sound/1")
    config = read(sound / "config.json")
    assert read(sound / "result.json")["global_step"] == 128
    assert config["script_hash"] == hashlib.sha256(source.encode()).hexdigest()
    assert (config["args"]["bonus"], config["args"]["exp_name"]) == (0.5, "--help")
    assert json.loads(config["args"]["env_kwargs"]) == {"note": "$(touch shell); `touch shell`"}
    assert {path.name for path in Path().iterdir()} == {"study", "my runs"}

    # Again: only the failed run is due, and it keeps to the snapshot.
    sweep.main(["study/suite.toml", "--out", "my runs", "--dry-run"])
    output = capsys.readouterr()
    assert "1 finished, 1 to do" in output.out
    assert "--refresh-scripts" in output.err
    Path("study/my dqn.py").write_bytes(source.replace("bonus:", "malus:").encode())
    with pytest.raises(SystemExit, match="named bonus"):
        sweep.main(["study/suite.toml", "--out", "my runs", "--refresh-scripts"])

    Path("study/suite.toml").write_text(suite.replace("bonus = 0.5", "bonus = 0.7"))
    with pytest.raises(SystemExit, match=r"has --bonus 0\.5"):
        sweep.main(["study/suite.toml", "--out", "my runs"])

    runs = {run.env: run for runs in report.read_cells(Path("my runs")).values() for run in runs}
    assert [(run.variant, run.status) for run in runs.values()] == [("../mine", "failed"), ("../mine", "finished")]
    assert runs["broken"].detail == "Status 1. ZeroDivisionError: a bug in the user's script"


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_leaves_no_process_and_the_same_command_goes_on(capsys):
    Path("gated_env.py").write_text(GATED_ENV)
    Path("suite.toml").write_text(GATED_SUITE + "env-kwargs = { helper = true }")
    Path("hold").touch()
    folder = Path("runs/suite/base/gated/1")
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore it.
    first = subprocess.Popen(
        [sys.executable, ROOT / "benchmark/sweep.py", "suite.toml"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "7,8", "JAX_PLATFORMS": "cpu"},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    signal.signal(signal.SIGINT, previous)
    try:
        pids = read(wait_for(lambda: list(Path().glob("*.held")))[0])
        assert psutil.Process(pids[0]).environ()["CUDA_VISIBLE_DEVICES"] == "7"
        with pytest.raises(SystemExit, match=r"^1$"):
            sweep.main(["suite.toml"])
        assert "base on gated, seed 1 was left to another process" in capsys.readouterr().err
        assert list(map(alive, pids)) == [True, True]
    finally:
        os.killpg(first.pid, signal.SIGINT)  # As a terminal does.
        errors = first.communicate(timeout=30)[1]
    assert first.returncode == 1
    assert errors.splitlines()[-1].startswith("Interrupted.")
    wait_for(lambda: not any(map(alive, pids)), seconds=5)
    assert not (folder / "exit-status.txt").exists()

    Path("hold").unlink()
    for _ in range(2):
        sweep.main(["suite.toml"])
        assert "1 of 1 runs finished" in capsys.readouterr().out
        assert starts(folder) == [0, 64]

    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("128", "256"))
    assert len(dry_run(capsys, "suite.toml")) == 1  # A larger budget is work to do.


def test_later_tables_win_and_variants_keep_to_their_envs(capsys):
    Path("suite.toml").write_text("""
        seeds = [7]
        args = { total-timesteps = 1e3, num-envs = 1, num-steps = 10, update-epochs = 1 }
        envs.a = { env-id = "CartPole-v1", num-envs = 2, num-steps = 20, update-epochs = 2, env-kwargs = { x = 1 } }
        envs.b = { env-id = "Acrobot-v1" }
        [variants.base]
        script = "ppo_jax"
        num_steps = 30
        update-epochs = 3
        envs.a = { update-epochs = 4, env-kwargs = { y = 2 } }
        [variants.child]
        extends = "base"
        only-envs = ["a"]
        update-epochs = 5
    """)
    commands = dry_run(capsys, "suite.toml", "--no-check-envs", "--out", "o")
    runs = [dict(word[2:].split("=") for word in words) for words in commands]
    names = ["total-timesteps", "num-envs", "num-steps", "update-epochs", "seed", "env-kwargs"]
    assert {Path(run["run-dir"]).as_posix(): [run.get(name) for name in names] for run in runs} == {
        "o/base/a/7": ["1000", "2", "30", "4", "7", '{"x": 1, "y": 2}'],
        "o/base/b/7": ["1000", "1", "30", "3", "7", None],
        "o/child/a/7": ["1000", "2", "30", "5", "7", '{"x": 1, "y": 2}'],
    }
    assert not Path("o").exists()


def test_only_keeps_to_the_variants_named(capsys):
    Path("suite.toml").write_text(PLAIN_SUITE + "[variants.other]\nextends = 'base'\n")
    folders = [Path(words[-1]).parts[-3:] for words in dry_run(capsys, "suite.toml", "--only", "other")]
    assert folders == [("other", "cartpole", "1"), ("other", "cartpole", "2")]
    with pytest.raises(SystemExit, match=r"--only: There is no variant named othr\. Did you mean other"):
        sweep.main(["suite.toml", "--only", "othr"])


def test_a_suite_saved_on_windows_reads_the_same(capsys):
    Path("suite.toml").write_text(PLAIN_SUITE)
    clean = dry_run(capsys, "suite.toml")
    Path("suite.toml").write_text(PLAIN_SUITE, "utf-8-sig", newline="\r\n")
    assert dry_run(capsys, "suite.toml") == clean
    assert len(clean) == 2
    Path("suite.toml").write_text(PLAIN_SUITE, "utf-16")
    with pytest.raises(SystemExit, match="Save this file as UTF-8"):
        sweep.main(["suite.toml"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "seed: There is no key seed. Did you mean seeds?"),
        ("[1, 2]", "[1, 1]", "seeds: A seed is listed twice"),
        ("[1, 2]", "[1, -2]", "seeds: This must be a list of whole numbers"),
        ("[1, 2]", "3", "seeds: This must be a list"),
        pytest.param("[1, 2]", str(list(range(100_001))), "A suite may have at most 100,000 runs", id="huge"),
        ("= 64", "= 6.5", "args.total-timesteps: 6.5 doesn't fit this flag's type, int"),
        ("total-timesteps", "seed", "args.seed: The sweep sets this"),
        ("{ total-timesteps = 64 }", "64", "args: This must be a table"),
        ("CartPole-v1", "CartPool-v1", "envs.cartpole.env-id: Can't make CartPool-v1"),
        ('env-id = "CartPole-v1"', "", "envs.cartpole: This needs an env-id"),
        ('"ppo_jax"\nclip-coef = 0.1', '"sac_jax"', "envs.cartpole.env-id: This script can't take"),
        ("ppo_jax", "ppo-jax", "variants.base.script: There is no shipped script ppo-jax. Did you mean ppo_jax?"),
        ("ppo_jax", "absent.py", "variants.base.script: There is no file"),
        ('script = "ppo_jax"', "", "variants.base: This needs a script"),
        ("clip-coef", "clip-coeff", "variants.base.clip-coeff: There is no flag of ppo_jax.py named clip-coeff. Did"),
        ("0.1", "-0.1", "variants.base.clip-coef: --clip-coef is -0.1, but must be above 0"),
        ("0.1", "0,1", "This is not valid TOML: Expected newline or end of document after a statement (at line 9"),
        ("0.1", "0.1\nclip_coef = 0.2", "variants.base.clip_coef: This is set twice"),
        ("0.1", "0.1\nanneal-lr = 'no'", "variants.base.anneal-lr: 'no' doesn't fit"),
        ("0.1", "0.1\nlog-info = true", "variants.base.log-info: True doesn't fit"),
        ("0.1", "0.1\nlog-info = ['--seed', '3']", "variants.base.log-info: ['--seed', '3'] doesn't fit"),
        ("0.1", "0.1\nenvs.cartpole.gamma = 2", "variants.base.envs.cartpole.gamma: --gamma is 2.0"),
        ("0.1", "0.1\nenvs.cartpol.gamma = 1", "variants.base.envs.cartpol: There is no env"),
        ("0.1", "0.1\nonly-envs = ['pong']", "variants.base.only-envs: There is no env pong. Choose from: cartpole"),
        ("0.1", "0.1\nextends = 'base'", "variants.base.extends: There is no earlier variant"),
        ("0.1", "0.1\n[variants.BASE]", "variants.BASE: Names that differ only in case"),
        ("0.1", "0.1\n[variants.'a b']\nextends = 'base'\ntau = 1", 'variants."a b".tau: There is no flag'),
    ],
)
def test_a_bad_suite_is_refused_with_the_place_and_nothing_is_written(old, new, message):
    Path("suite.toml").write_text(PLAIN_SUITE.replace(old, new))
    with pytest.raises(SystemExit) as refusal:
        sweep.main(["suite.toml"])
    assert f"error: suite.toml: {message}" in refusal.value.code
    assert list(Path().iterdir()) == [Path("suite.toml")]


@pytest.mark.parametrize("name", ["smoke", "classic", "mujoco", "atari"])
def test_the_scripts_take_the_flags_of_the_shipped_suites(name, capsys):
    assert dry_run(capsys, name, "--no-check-envs")


def test_the_smoke_suite_has_every_script():
    assert {cell.script.name for cell in read_suite("smoke").cells} == {
        path.name for path in (ROOT / "algos").glob("[a-z]*.py")
    }


def test_folder_names_are_legal_and_distinct():
    names = ["a b", "a/b", "a\\b", "a:b", "..", ".", ".scripts", "NUL", "con.txt", "report", "-rf", "x" * 300, "v1."]
    folders = [folder_name(name) for name in names]
    assert len(set(folders)) == len(names)
    assert all(folder.replace("_", "").isalnum() and len(folder) < 70 for folder in folders)
    assert not set(folders) & set(names)
    assert [folder_name(name) for name in ("CartPole-v1", "lr_0.1", "größe")] == ["CartPole-v1", "lr_0.1", "größe"]


def test_workers_share_out_cores_and_gpus():
    assert share_out([2, 3, 4, 5, 6], ["a", "b"], 3) == [([2, 5], "a"), ([3, 6], "b"), ([4], "a")]
    assert share_out([0, 1], [], 3) == [([0], None), ([1], None), ([0], None)]


def test_awkward_values_survive_the_command_line():
    @dataclasses.dataclass
    class Flags:
        exp_name: str = ""
        log_info: tuple[str, ...] = ("default",)
        bounds: tuple[float, ...] = ()
        target_kl: float | None = 1.0
        norm_obs: bool = True
        env_kwargs: str = ""

    values = {"exp_name": "--norm-obs", "log_info": (), "bounds": (-1e-7, -2), "target_kl": None, "norm_obs": False}
    words = command_line(values | {"env-kwargs": {"a_b": [None, False]}})
    assert tyro.cli(Flags, args=words) == Flags(**values, env_kwargs='{"a_b": [null, false]}')
