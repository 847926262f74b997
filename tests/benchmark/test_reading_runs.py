"""How the report finds runs, reads them and groups them."""

import json
import shutil
import struct
import sys
from pathlib import Path

import pytest
from report_support import copy_of, rows, write_events, write_run

from plainrl.benchmark import tables
from plainrl.benchmark.event_files import read_episodes
from plainrl.benchmark.runs import read_cells


def statuses():
    cells = read_cells(Path("runs"))
    return sorted((row["folder"], row["status"]) for row in tables.tidy_rows(cells, Path("runs")))


def test_runs_started_by_hand_are_told_apart_by_their_flags():
    write_run("ppo", 1, 10, gamma=0.9)
    write_run("ppo", 2, 10, gamma=0.9, track=True)
    write_run("ppo", 1, 20, gamma=0.5)
    write_run("ppo", 1, 30, gamma=0.9, env_kwargs='{"easy":true}')
    assert {tuple(row[:3]) for row in rows(tables.score_table)} == {
        ("CartPole-v1", "ppo (gamma=0.9)", "2"),
        ("CartPole-v1", "ppo (gamma=0.5)", "1"),
        ('CartPole-v1 {"easy": true}', "ppo", "1"),
    }


def test_time_leaves_out_the_pause_before_a_resume_and_a_torn_record_is_passed_over():
    write_events(Path("events.out.tfevents.1"), 100, [(10, 102, 1), (20, 105, 2)])
    write_events(Path("events.out.tfevents.2"), 9000, [(30, 9001, 3)])
    with Path("events.out.tfevents.2").open("ab") as file:
        file.write(struct.pack("<Q", 50) + b"half a record")
    assert read_episodes(Path()).tolist() == [[10, 2, 1], [20, 5, 2], [30, 6, 3]]


@pytest.mark.parametrize("flag", ["log_std_init", "torch_init", "wandb_bonus"])
def test_a_users_own_flag_makes_two_variants_whatever_its_name(flag):
    write_run("ppo", 1, 10, **{flag: 0})
    write_run("ppo", 2, 20, **{flag: -1})
    assert [row[1] for row in rows(tables.score_table)] == [f"ppo ({flag}=-1)", f"ppo ({flag}=0)"]


def test_a_run_that_is_older_than_a_flag_counts_as_having_its_default():
    write_run("ppo", 1, 10)
    write_run("ppo", 2, 10, config=copy_of("ppo"), norm_adv=True, hidden_sizes=[64, 64])
    write_run("ppo", 3, 20, config=copy_of("ppo"), norm_adv=False, hidden_sizes=[64, 64])
    assert [(row[1], row[2], row[-1]) for row in rows(tables.score_table)] == [
        ("ppo (norm_adv=False)", "1", ""),
        ("ppo (norm_adv=True)", "2", ""),
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege")
def test_linked_folders_are_read_once_and_loops_are_not_followed():
    for seed in range(3):
        write_run("ppo", seed, 10)
    Path("disk/variant").mkdir(parents=True)
    Path("runs/1").rename("disk/variant/1")
    Path("runs/2").rename("disk/unrelated")
    links = {
        "runs/linked": "disk/variant",
        "runs/linked-again": "disk/variant",
        "runs/+latest": "runs/0",
        "runs/0/up": ".",
        "disk/variant/back": "runs",
        "disk/variant/up": "disk",
        "runs/itself": "runs/itself",
    }
    for link, target in links.items():
        Path(link).symlink_to(Path(target).absolute())
    assert statuses() == [("0", "finished"), ("linked/1", "finished")]


@pytest.mark.parametrize("in_a_sweep", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", None),
        ("config.json", "{"),
        ("config.json", '{"args": {"env_kwargs": "{}"}, "versions": {}, "script_hash": ""}'),
        ("result.json", "{}"),
        ("result.json", "[1]"),
        ("result.json", '{"global_step": "9", "sps": 1, "train_return": 1, "eval_returns": []}'),
        ("job.json", '{"variant": [], "env": "a", "seed": 1, "script": "ppo", "index": 0}'),
    ],
)
def test_a_run_with_a_missing_or_damaged_file_is_listed_as_unreadable(name, content, in_a_sweep):
    write_run("ppo", 1, 10)
    folder = write_run("ppo", 2, 20)
    if in_a_sweep:
        job = {"variant": "ppo", "env": "CartPole-v1", "seed": 2, "script": "ppo", "index": 0}
        (folder / "job.json").write_text(json.dumps(job))
    (folder / name).unlink(missing_ok=True)
    if content:
        (folder / name).write_text(content)
    assert [row[4] for row in rows(tables.score_table) if row[4]] == ["10.00"]
    ((_, status, _, detail),) = tables.unfinished_table(read_cells(Path("runs")), Path("runs")).rows
    assert status == "unreadable"
    assert name in detail


def test_another_writers_event_files_are_passed_over():
    folder = write_run("ppo", 1, 10)
    foreign = folder / "events.out.tfevents.1700000000.laptop.42.0"
    write_events(foreign, 100, [(500, 101, 999)])
    (folder / "mine").mkdir()
    shutil.copy(foreign, folder / "mine")
    assert read_episodes(folder).tolist() == [[0, 1, 0], [1000, 11, 10]]
    assert statuses() == [("0", "finished")]
