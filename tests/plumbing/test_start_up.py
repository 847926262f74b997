"""What a command loads, caches and takes of the machine, by default."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import PPO, Script, every_script, named, need_libraries, repeatable_curves

from plainrl.fold.preview import answer_early
from plainrl.plumbing.logger import record_checksum


def python(code, **variables):
    ours = {name: value for name, value in os.environ.items() if "_CACHE" not in name} | variables
    return subprocess.run([sys.executable, "-c", code], env=ours, capture_output=True, text=True, check=True)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cache's place is Linux's")
def test_compiled_programs_are_kept_and_a_damaged_or_unwritable_cache_does_no_harm():
    def run(name, cache):
        words = Script("dqn_jax").command(run_dir=name)
        code = f"from plainrl import dqn_jax; dqn_jax.main({words})"
        errors = python(code, XDG_CACHE_HOME=str(Path(cache).absolute())).stderr
        assert "cache" not in errors
        return repeatable_curves(name)

    first = run("first", "home")
    entries = sorted(Path("home/plainrl/jax").glob("*-cache"), key=lambda path: path.stat().st_size)
    assert len(entries) > 2
    entries[-1].write_bytes(entries[-1].read_bytes()[:100])  # As a kill would leave it.
    assert run("again", "home") == first
    assert set(Path("home/plainrl/jax").glob("*-cache")) == set(entries)
    Path("file").touch()  # Not even root can make a folder in this.
    assert run("unwritable", "file") == first


def test_a_run_loads_no_library_that_it_does_not_use():
    unused = {"torch._dynamo", "imageio", "envpool", "wandb", "jax"}
    code = f"import sys; from plainrl import ppo; ppo.main({PPO.command()}); print({unused} & set(sys.modules))"
    assert python(code).stdout.endswith("set()\n")


def test_gymnax_loads_its_plotting_libraries_only_to_draw():
    code = """
import sys
from plainrl import ppo_pure_jax
ppo_pure_jax.Envs(ppo_pure_jax.Args(), 1, "test")
print({"seaborn", "matplotlib.pyplot"} & set(sys.modules))
from gymnax.environments.misc import pong
print(pong.plt.Circle((0, 0), 2.5).radius)
"""
    assert python(code).stdout.splitlines() == ["set()", "2.5"]


def test_help_and_a_refused_flag_need_no_framework():
    code = """
import sys
from plainrl.__main__ import main
for words in ["ppo", "--help"], ["sac_jax", "--gamma", "2"], ["dqn", "--gama", "1"]:
    try:
        main(words)
    except SystemExit as error:
        print("exit:", error.code)
print({"torch", "jax"} & set(sys.modules))
"""
    ending = ["exit: 0", "exit: error: --gamma is 2.0, but must be 1 or less.", "exit: 2", "set()"]
    assert python(code).stdout.splitlines()[-4:] == ending


@named("ppo", "rainbow", "pqn_pure_jax")
def test_the_early_help_is_the_scripts_own(script, capsys):
    with pytest.raises(SystemExit):
        answer_early(script.path, ["--help"])
    early = capsys.readouterr().out
    with pytest.raises(SystemExit):
        script.main(["--help"])
    assert early == capsys.readouterr().out
    assert "Discount factor" in early


@every_script
def test_a_bad_flag_is_refused_early_unless_a_default_needs_torch(script):
    with (
        contextlib.nullcontext() if script.atari and not script.jax else pytest.raises(SystemExit, match="--gamma is 2")
    ):
        answer_early(script.path, ["--total-timesteps", "1e4", "--gamma", "2"])


@pytest.mark.parametrize(
    ("name", "flags", "variables", "threads"),
    [
        ("dqn_jax", {}, {}, "1"),
        ("sac_jax", {}, {}, str(min(2, PPO.usable_cores()))),
        ("ppo_pure_jax", {"num_envs": 64, "num_seeds": 4}, {}, "1"),
        ("ppo_pure_jax", {}, {}, "1"),
        ("sac_jax", {}, {"PJRT_NPROC": "3"}, "3"),
        ("sac_jax", {"hidden_sizes": (1024, 1024)}, {}, None),
        ("ppo_pure_jax", {"num_envs": 4096}, {}, None),
        ("ppo_jax", {"encoder": "cnn"}, {}, None),
        ("dqn_atari_jax", {"hidden_sizes": (8,)}, {}, None),
    ],
)
def test_jax_gets_few_threads_for_small_networks_alone(name, flags, variables, threads, monkeypatch):
    script = Script(name)
    if script.atari:
        need_libraries("EGL", "OpenGL")
    args = script.Args(**flags)
    options = script.env_options(args)
    monkeypatch.setattr(os, "environ", dict(variables))
    script.limit_jax_threads(args, options)
    assert os.environ.get("PJRT_NPROC") == threads


@pytest.mark.parametrize(
    ("env_id", "count", "most"), [("CartPole-v1", 16, 1), ("CartPole-v1", 300, 2), ("Ant-v5", 2, 2)]
)
def test_envpool_gets_few_threads_for_light_envs(env_id, count, most):
    need_libraries("EGL", "OpenGL")
    assert PPO.make_pool(env_id, list(range(count)), {}).config["num_threads"] == min(most, PPO.usable_cores())


def test_an_events_checksum_is_tensorboards():
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    for content in (b"", b"123456789", bytes(range(256))):
        assert int.from_bytes(record_checksum(content), "little") == masked_crc32c(content)
