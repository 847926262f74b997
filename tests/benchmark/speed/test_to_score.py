"""The race to a score, with our own scripts. The peers are not among the project's dependencies."""

import json
import math
import sys
import time

import pytest

from plainrl.benchmark.speed import to_score
from plainrl.benchmark.speed.to_score import NEVER, Arrival

FLAGS = {"total_timesteps": 96, "num_envs": 2, "num_steps": 16, "num_minibatches": 1, "update_epochs": 1}
RACE = {"env_id": "CartPole-v1", "eval_frequency": 64, "entrants": {"ppo": FLAGS}}


@pytest.mark.slow
@pytest.mark.parametrize(("target", "step"), [(5, 64), (501, math.inf)])  # A pole stands for 8 to 500 steps.
def test_a_run_arrives_at_its_first_evaluation_at_the_target_or_never(target, step):
    started = time.perf_counter()
    arrival = to_score.run_to_score(RACE | {"target": target}, "ppo", 1)
    assert arrival.step == step
    assert arrival == NEVER or 0 < arrival.seconds < time.perf_counter() - started


def test_a_seed_that_never_arrives_counts_as_the_slowest():
    arrivals = {
        "ppo": [Arrival(10, 1000), NEVER, Arrival(30, 2000)],
        "sb3": [Arrival(90, 500), Arrival(120, 600), Arrival(150, 700)],
        "ppo_jax": [Arrival(5, 1000), NEVER, NEVER],
        "sbx": [Arrival(50, 500)] * 3,
    }
    assert to_score.table(arrivals).splitlines()[2:5] == [
        "| ppo | 30 | 10; never; 30 | 2,000 | 4.0 |",
        "| sb3 | 120 | 90; 120; 150 | 600 |  |",
        "| ppo_jax | never | 5; never; never | never |  |",
    ]


def test_a_script_meets_the_best_of_its_peers_algorithms():
    arrivals = {
        "sac": [Arrival(10, 1)],
        "sb3 SAC": [Arrival(90, 1)],
        "sb3 TD3": [Arrival(60, 1)],
        "sbx": [Arrival(5, 1)],
    }
    leads = [line.split("|")[-2].strip() for line in to_score.table(arrivals).splitlines()[2:]]
    assert leads == ["6.0", "", "", ""]


def test_a_peer_that_never_arrives_gives_a_lower_bound_and_one_that_did_not_race_gives_none():
    arrivals = {"sac": [Arrival(50, 1)], "sb3": [NEVER], "sac_jax": [Arrival(5, 1)]}
    leads = [line.split("|")[-2].strip() for line in to_score.table(arrivals).splitlines()[2:]]
    assert leads == ["over 15.0", "", ""]


def test_a_score_after_the_allowed_seconds_is_a_loss(monkeypatch):
    monkeypatch.setattr(to_score, "SECONDS_ALLOWED", 0)
    assert to_score.run_to_score(RACE | {"target": 5}, "ppo", 1) == NEVER


def test_the_clock_leaves_out_every_evaluation(monkeypatch):
    claims = "print('score 1 0 1000', flush=True); input(); print('score 2 9 200', flush=True)"
    monkeypatch.setattr(to_score, "command", lambda *_: [sys.executable, "-c", claims])
    started = time.perf_counter()
    arrival = to_score.run_to_score({"target": 9}, "ppo", 1)
    assert 0 < arrival.seconds + 1200 < time.perf_counter() - started


def test_a_seed_that_falls_short_shows_its_scores(monkeypatch, capsys):
    claims = "print('score 1 3.2 0', flush=True); input(); print('score 2 8 0', flush=True); input()"
    monkeypatch.setattr(to_score, "command", lambda *_: [sys.executable, "-c", claims])
    assert to_score.run_to_score({"target": 9}, "ppo", 1) == NEVER
    assert capsys.readouterr().err == "ppo, seed 1, fell short with [3, 8]\n"


def test_a_peer_has_the_zoos_settings_unless_it_races_with_its_defaults():
    race = RACE | {"zoo": {"gamma": 0.5}, "entrants": {"sb3": {"n_envs": 2}, "sb3 defaults": {"n_envs": 2}}}
    settings = [json.loads(to_score.command(race, label, 1, "")[-1]) for label in race["entrants"]]
    assert settings == [{"gamma": 0.5, "n_envs": 2}, {"n_envs": 2}]
