"""Bad input ends in a short message that names the cause, and nothing is lost or left behind."""

import functools
import os
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import filelock
import numpy as np
import pytest
from harness import PPO, ROOT, contents, every_script, interrupted_run, need_libraries, ppo_twins, torch_scripts

from plainrl.plumbing.errors import RunError, explaining


def refusal(script, words):
    before = contents("."), list(Path().rglob("*"))
    with pytest.raises(SystemExit) as stop:
        script.main(words)
    assert (contents("."), list(Path().rglob("*"))) == before
    assert stop.value.code.startswith("error: ") and len(stop.value.code) < 900
    return stop.value.code


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--env-id CartPol-v1", "Did you mean: `CartPole`"),
        ("--env-id Taxi-v3", "Taxi-v4"),
        ("--env-id no_such_module:Env-v0", "No module named 'no_such_module'"),
        ("--env-id a:b:c", "--env-id"),
        ("--env-id Nothing-v0 --env-backend envpool", "EnvPool has no Nothing-v0"),
        ('--env-kwargs {"gravty":1}', "gravty"),
        ('--env-kwargs {"gravty":1} --env-backend envpool', "gravty"),
        ("--env-kwargs {'a':1}", "--env-kwargs must be JSON"),
        ("--env-kwargs [1]", "--env-kwargs must be JSON"),
        ('--env-kwargs {"max_episode_steps":0}', "max_episode_steps"),
        ('--env-kwargs {"max_episode_steps":"9"}', "max_episode_steps"),
        ('--env-id probe_envs:Probes/Faulty-v0 --env-kwargs {"fault":"actions"}', "float32)). Wrap"),
        ('--env-id probe_envs:Probes/Faulty-v0 --env-kwargs {"fault":"space"}', "Can't flatten Sequence"),
        ("--env-id probe_envs:Probes/Loop-v0 --capture-video", "needs rgb_array"),
        ("--gamma 1.5", "--gamma is 1.5, but must be 1 or less"),
        ("--num-envs 0", "--num-envs is 0, but must be above 0"),
        ("--hidden-sizes 64 0", "--hidden-sizes is 0"),
        ("--resume nowhere", "nowhere holds no run"),
        ("--evaluate nowhere", "nowhere holds no run"),
        ("--resume a --run-dir b", "only one of"),
    ],
)
def test_bad_flags(words, cause):
    if "envpool" in words:
        need_libraries("EGL", "OpenGL")
    assert cause in refusal(PPO, words.split())


@every_script
def test_every_number_is_checked(script):
    hints = typing.get_type_hints(script.Args)
    numbers = [name for name, hint in hints.items() if hint in (int, float, int | None, float | None)]
    assert {"seed", "gamma", "total_timesteps"} < set(numbers)
    for name in numbers:
        may_be_negative = name in ("v_min", "v_max", "init_log_std")
        for value in [np.nan] if may_be_negative else [np.nan, -1]:
            with pytest.raises(script.RunError, match=f"--{name.replace('_', '-')} is {value}"):
                script.Args(**{name: value})


@pytest.mark.parametrize(("module", "flags"), [("envpool", "--env-backend envpool"), ("wandb", "--track")])
def test_a_missing_extra_is_named_with_its_cure(module, flags, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {module}" in refusal(PPO, flags.split())


def test_a_run_is_never_overwritten():
    interrupted_run(PPO, 100, "Walk", run_dir="run", checkpoint_frequency=32)
    assert "--seed 1" in refusal(PPO, PPO.command("Walk", run_dir="run", seed=2))
    assert "--gamma 0.99" in refusal(PPO, ["--resume", "run", "--gamma", "0.5"])
    with filelock.FileLock("run/.lock"):
        assert "another run is using it" in refusal(PPO, ["--resume", "run"])
    Path("run/config.json").unlink()
    assert "holds no run" in refusal(PPO, PPO.command("Walk", run_dir="run"))
    Path("file").touch()
    assert "Can't write to" in refusal(PPO, PPO.command(run_dir="file"))


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    """Gives the folder of a run that is trained only once, for tests to copy."""

    @functools.cache
    def folder(script, **flags):
        return script.run(run_dir=str(tmp_path_factory.mktemp("finished")), **flags)["run_dir"]

    return folder


@ppo_twins
@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "pickled", "newer", "twin's", "wider"])
def test_a_damaged_checkpoint(script, damage, finished_run):
    shutil.copytree(finished_run(script), "run")
    path = Path("run/checkpoint.npz")
    data = path.read_bytes()
    with np.load(path) as file:
        entries = dict(file)
    if damage in ("empty", "cut", "flipped"):
        path.write_bytes({"empty": b"", "cut": data[:-200], "flipped": data[:600] + bytes(400) + data[1000:]}[damage])
    elif damage in ("pickled", "newer"):
        np.savez(path, **entries | ({"format": 3} if damage == "newer" else {"array_1": np.array([{}])}))
    else:
        other = finished_run(script.twin) if damage == "twin's" else finished_run(script, hidden_sizes=(33,))
        shutil.copy(Path(other, "checkpoint.npz"), path)
    for words in (["--evaluate", "run"], ["--resume", "run", "--total-timesteps", "500"]):
        assert ("not the same agent" if damage in ("twin's", "wider") else "checkpoint.npz is damaged") in refusal(
            script, words
        )


def stopped(script, fault, **flags):
    words = script.command(
        "Faulty", env_kwargs={"fault": fault, "after": 20}, run_dir="run", checkpoint_frequency=32, **flags
    )
    with pytest.raises(SystemExit) as stop:
        script.main(words)
    assert script.load_state(Path("run"), "progress")["global_step"] == (
        76 if script.replay else 64
    )  # The last safe point.
    assert np.isfinite(script.load_agent("run").act(np.float32([[0]]))).all()
    assert not Path("run/result.json").exists()
    return stop.value.code


@torch_scripts
def test_a_nan_reward_stops_the_run_and_leaves_the_last_good_checkpoint(script):
    assert "reward that is not finite" in stopped(script, "reward")


def test_an_infinite_observation_or_loss_stops_the_run():
    assert "observation that is not finite" in stopped(PPO, "observation")
    shutil.rmtree("run")
    assert "losses/loss is not finite at step 96" in stopped(PPO, "loss", norm_reward=False)


def test_weights_that_are_not_finite_never_replace_a_checkpoint():
    agent = PPO.trained(run_dir="run")
    before = contents("run")
    agent.network.log_std.data[0] = np.inf
    with pytest.raises(PPO.RunError, match="weight is not finite"):
        PPO.save_checkpoint(Path("run"), {"agent": agent.state()})
    assert contents("run") == before


def test_info_that_is_no_number():
    with pytest.raises(SystemExit, match=r"words is .* but must be one number"):
        PPO.main(PPO.command("Informative", log_info=("words",)))


@pytest.mark.parametrize(("fault", "kind"), [("exception", ZeroDivisionError), ("constructor", TypeError)])
def test_a_bug_in_the_users_env_keeps_its_traceback(fault, kind):
    with pytest.raises(kind, match="a bug in the user's"):
        PPO.main(PPO.command("Faulty", env_kwargs={"fault": fault, "after": 1}))


def test_the_command_line_finds_an_env_in_the_working_directory_and_refuses_without_a_traceback():
    shutil.copy(ROOT / "tests/support" / "probe_envs.py", "my_envs.py")
    script = PPO.twin  # JAX imports sooner than torch.
    words = script.command(env_id="my_envs:Probes/Faulty-v0", env_kwargs={"fault": "actions"})
    process = subprocess.run([sys.executable, script.path, *words], capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("error: This script can't take") and process.stderr.count("\n") == 1


def test_only_the_named_kinds_of_exception_are_explained():
    with pytest.raises(RunError, match=r"^Why\. \(KeyError: 'a'\)$"), explaining("Why.", KeyError):
        raise KeyError("a")
    with pytest.raises(IndexError), explaining("Why.", KeyError):
        raise IndexError


@pytest.mark.skipif(sys.platform != "linux", reason="the library's name is Linux's")
def test_an_env_that_lacks_a_system_library_is_refused_in_one_line():
    need_libraries("EGL", "OpenGL")
    Path("libQt5Gui.so.5").touch()  # The loader finds this before the system's, and can't use it.
    flags = PPO.command(env_id="MazeEasy-v0", env_backend="envpool")
    variables = os.environ | {"LD_LIBRARY_PATH": str(Path.cwd())}
    ended = subprocess.run([sys.executable, PPO.path, *flags], env=variables, capture_output=True, text=True)
    (line,) = ended.stderr.splitlines()
    assert ended.returncode == 1
    assert "MazeEasy-v0 needs a library" in line
    assert "Qt 5" in line
