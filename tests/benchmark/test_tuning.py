"""Grids and searches. Each step of the probe Loop pays 1, so a run's scores are its episodes' lengths."""

import csv
import json
import tomllib
from pathlib import Path

import probe_envs
import pytest
from harness import PPO, ROOT
from sweep_support import dry_run, own_import_path  # noqa: F401

from plainrl.benchmark import sweep, tune
from plainrl.benchmark.plan import Plan
from plainrl.benchmark.ranges import Observation, Space
from plainrl.benchmark.suite import read_suite

SUITE = f"""
seeds = [1, 2]
import-paths = [{json.dumps(str(ROOT / "tests"))}]
args = {{ total-timesteps = 160, num-envs = 1, num-steps = 16, update-epochs = 1, eval-episodes = 1, cuda = false }}
envs.loop = {{ env-id = "probe_envs:Probes/Loop-v0" }}
[variants.base]
script = "ppo"
"""


class InThisProcess:
    """Trains the jobs one at a time, without the seconds that a process takes to start."""

    pause = 0
    __enter__ = __exit__ = cancel = lambda *_: None

    def __init__(self, stop_after=None):
        self.jobs = []
        self.started = []
        self.stop_after = stop_after

    def has_room(self):
        return not self.jobs

    def start(self, job):
        if len(self.started) == self.stop_after:
            raise KeyboardInterrupt
        PPO.main(job.flags)
        self.jobs.append(job)
        self.started.append(job)

    def reap(self):
        ended, self.jobs = self.jobs, []
        return ended


def search(monkeypatch, *words, stop_after=None):
    pool = InThisProcess(stop_after)
    monkeypatch.setattr(tune, "make_pool", lambda *_: pool)
    tune.main(["suite.toml", "--out", "out", *words])
    return pool.started


def trials():
    with Path("out/trials.csv").open() as file:
        return list(csv.DictReader(file))


def best():
    return tomllib.loads(Path("out/best.toml").read_text())


def test_a_grid_is_a_variant_for_each_combination_and_is_inherited(capsys):
    Path("suite.toml").write_text(f"""{SUITE}
        grid = {{ learning_rate = [1e-3, 3e-4], hidden-sizes = [[8, 8], [4]], num-steps = [32] }}
        [variants.child]
        extends = "base"
        learning-rate = 0.5
        only-seeds = [2]
    """)
    cells = read_suite("suite.toml").cells
    assert [(cell.variant, cell.seeds) for cell in cells[3:]] == [
        ("base (hidden-sizes=[4], learning-rate=0.0003, num-steps=32)", [1, 2]),
        ("child (hidden-sizes=[8, 8], num-steps=32)", [2]),
        ("child (hidden-sizes=[4], num-steps=32)", [2]),
    ]
    runs = [
        PPO.parse_command(PPO.this_script(), PPO.Command, words, "").training for words in dry_run(capsys, "suite.toml")
    ]
    assert len({args.run_dir for args in runs}) == len(runs) == 10
    assert {(args.learning_rate, args.hidden_sizes, args.num_steps) for args in runs} == {
        (rate, sizes, 32) for rate in (1e-3, 3e-4, 0.5) for sizes in ((8, 8), (4,))
    }
    assert len(dry_run(capsys, "suite.toml", "--only", "base")) == 8


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("grid = { learning-rte = [1, 2] }", r"grid.learning-rte: .* Did you mean learning-rate"),
        ("grid = { gamma = [0.9, 9] }", "grid.gamma: --gamma is 9.0, but must be 1 or less"),
        ("grid = { gamma = 0.9 }", "grid.gamma: This must be a list"),
        ("grid = { gamma = [] }", "grid.gamma: This must be a list"),
        ("grid = { learning-rate = [1e-3, 0.001] }", "0.001 is listed twice"),
        ("grid = { seed = [1, 2] }", "The sweep sets this"),
        ("grid = { gamma = [0.9] }\nenvs.loop = { gamma = 1 }", "envs.loop.gamma: This is in the variant's `grid` too"),
        ("grid = { " + ", ".join(f"f{n} = [1, 2, 3]" for n in range(20)) + " }", "3,486,784,401 combinations"),
        ("tune = { gama = { low = 0, high = 1 } }", r"tune.gama: .* Did you mean gamma"),
        ("tune = { gamma = { low = 0.9, high = 2 } }", "tune.gamma: --gamma is 2.0, but must be 1 or less"),
        ("tune = { gamma = { low = 1, high = 0 } }", "`low` and a larger `high`"),
        ("tune = { gamma = { low = 0, high = 1, log = true } }", "`low` must be above 0"),
        ("tune = { gamma = { low = 0, hihg = 1 } }", "Did you mean high"),
        ("tune = { num-steps = { low = 0.5, high = 9 } }", "0.5 doesn't fit this flag's type, int"),
        ("tune = { norm-obs = [true, 'no'] }", "'no' doesn't fit this flag's type, bool"),
        ("tune = { gamma = [1] }\neval-episodes = 0", "Use --metric train"),
        ("tune = { gamma = [1] }\ngrid = { gamma = [1] }", "Keep one of the two"),
        ("tune = {}", "No variant has a `tune` table"),
    ],
)
def test_a_bad_grid_or_range_is_refused_before_anything_is_written(lines, message):
    Path("suite.toml").write_text(SUITE + lines)
    with pytest.raises(SystemExit, match=message):
        tune.main(["suite.toml", "--trials", "2"]) if "tune" in lines else sweep.main(["suite.toml"])
    assert [path.name for path in Path().iterdir()] == ["suite.toml"]


def test_the_sampler_climbs_towards_the_best_and_away_from_failures():
    ranges = "learning-rate = { low = 1e-6, high = 1, log = true }, num-steps = { low = 8, high = 99 }"
    Path("suite.toml").write_text(SUITE + f"tune = {{ {ranges} }}")
    suite = read_suite("suite.toml")
    space = Space(Plan(suite, Path("out")).script(suite.cells[0]), suite.cells[0])
    history = []
    for _ in range(40):
        point = space.draw(history)
        assert type(point["num-steps"]) is int
        state = "failed" if point["learning-rate"] > 1e-3 else "complete"
        history.append(Observation(point, state, point["num-steps"]))
    # At random, half would fail, and the mean would be 53.
    assert sum(entry.state == "failed" for entry in history[20:]) <= 5
    assert sum(entry.score for entry in history[20:]) / 20 > 70


def test_a_search_goes_on_after_a_stop_prunes_and_writes_the_best_on_fresh_seeds(monkeypatch, capsys):
    monkeypatch.setattr(probe_envs.Loop, "length", 10)
    limits = ", ".join(f"{{ max_episode_steps = {steps} }}" for steps in range(1, 11))
    Path("suite.toml").write_text(
        SUITE + f"tune = {{ env-kwargs = [{limits}] }}\n[variants.plain]\nscript = 'dqn'\nenvs.loop = {{}}"
    )
    with pytest.raises(SystemExit, match=r"variants\.plain|args\.num-steps"):  # It would only fail in best.toml.
        search(monkeypatch, "--trials", "20")
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("'dqn'", "'ppo'"))
    with pytest.raises(SystemExit, match="130"):
        search(monkeypatch, "--trials", "20", stop_after=3)
    later = search(monkeypatch, "--trials", "20")
    assert (later[0].variant, later[0].seed) == ("base-trial-2", 2)

    rows = trials()
    lengths = [json.loads(row["flag:env-kwargs"])["max_episode_steps"] for row in rows]
    assert sorted(lengths) == list(range(1, 11))  # Each once, and then the search is over.
    for index, (row, length) in enumerate(zip(rows, lengths)):
        if row["state"] == "pruned":
            assert index >= 5 and sum(other > length for other in lengths[:index]) >= index / 2
            assert not Path(f"out/base-trial-{index + 1}/loop/2").exists()
        else:
            assert (row["state"], float(row["score"])) == ("complete", length)
            assert index < 5 or sum(other > length for other in lengths[:index]) <= index * 0.75
    assert "pruned" in [row["state"] for row in rows]

    assert best()["seeds"] == [1001, 1002, 1003, 1004, 1005]
    assert search(monkeypatch, "--trials", "20") == []
    assert trials() == rows
    capsys.readouterr()
    commands = dry_run(capsys, "out/best.toml")
    assert ['--env-kwargs={"max_episode_steps": 10}' in words for words in commands] == [True] * 5 + [False] * 5

    with pytest.raises(SystemExit, match="was begun with metric = eval"):
        search(monkeypatch, "--trials", "20", "--metric", "train")
    assert {job.seed for job in search(monkeypatch, "--trials", "20", "--no-prune")} == {2}
    assert {row["state"] for row in trials()} == {"complete"}
    Path("suite.toml").write_text(Path("suite.toml").read_text().replace("eval-episodes = 1", "eval-episodes = 2"))
    with pytest.raises(SystemExit, match="was begun with eval-episodes = 1"):
        search(monkeypatch, "--trials", "20")


@pytest.mark.slow
def test_a_search_in_processes_survives_failed_trials(capsys):
    # One trial diverges as it runs, and in two the minibatches don't fit the rollout.
    ranges = "tune = { learning-rate = [1e30, 1e-3], num-minibatches = [2, 9] }\nonly-seeds = [1]"
    Path("suite.toml").write_text(SUITE + ranges)
    tune.main(["suite.toml", "--trials", "4", "--out", "out"])
    assert sorted(row["state"] for row in trials()) == ["complete", "failed", "failed", "failed"]
    chosen = best()["variants"]["base"]["envs"]["loop"]
    assert (chosen["learning-rate"], chosen["num-minibatches"]) == (1e-3, 2)
    assert "not finite" in capsys.readouterr().err
