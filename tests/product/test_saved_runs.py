"""Runs that earlier scripts saved must still open. Never write them again: a new format gets a new folder."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from harness import ROOT, SCRIPTS, Script, curves, need_libraries
from numpy.testing import assert_equal

SAVED = sorted((ROOT / "tests/saved_runs").glob("*/*"))


def stored(path):
    """The agent and replay in a checkpoint, read as docs/running.md describes the file."""
    with np.load(path) as file:
        return {
            name: json.loads(file[name].item(), object_hook=lambda node: file.get(node.get("$array", ""), node))
            for name in {"agent", "replay"} & {*file}
        }


def test_every_script_for_vectors_has_a_saved_run():
    assert {script.name for script in SCRIPTS if not script.atari} <= {folder.name for folder in SAVED}


@pytest.mark.parametrize(
    ("script", "folder"),
    [pytest.param(Script(folder.name), folder, id=f"{folder.parent.name}-{folder.name}") for folder in SAVED],
)
def test_a_saved_run_evaluates_as_it_did_and_goes_on_with_all_its_state(script, folder, capsys, monkeypatch):
    old = json.loads((folder / "result.json").read_text())
    if not script.general:
        need_libraries("EGL", "OpenGL")
    shutil.copytree(folder, "run")
    script.main(["--evaluate", "run"])
    played = float(capsys.readouterr().out.split()[0].removeprefix("eval_return="))
    assert played == pytest.approx(fmean(old["eval_returns"]), rel=1e-4)

    # A run that goes on saves what it has loaded before it takes a step.
    saves, save = [], script.save_checkpoint

    def save_and_read(*arguments):
        save(*arguments)
        saves.append(stored("run/checkpoint.npz"))

    monkeypatch.setattr(script.module, "save_checkpoint", save_and_read)
    script.main(["--resume", "run", "--total-timesteps", "128", "--eval-episodes", "0"])
    assert_equal(saves[0], stored(folder / "checkpoint.npz"))
    new = json.loads(Path("run/result.json").read_text())
    assert new["global_step"] >= 128
    if not script.xla:  # 64 more steps: an update for each 4, or two rollouts of 2 epochs x 2 minibatches.
        assert new["updates"] - old["updates"] == (16 if script.replay else 8)
    logged = curves("run")
    for tag, points in curves(folder).items():
        assert logged[tag][: len(points)] == points
