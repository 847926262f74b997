"""--init-from: gives a new agent another's weights and normalisers."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from .errors import RunError, require
from .evaluation import open_trained_run, require_same_spaces
from .fitting import compare_records, point_out_other_script
from .flags import as_flag
from .protocols import Agent, Args
from .script import Script

# These entries of a state belong to a run's course, as do all with "optimizer" in their names.
NOT_INHERITED = ("updates", "generator", "key", "sums")
# With these changed, the same weights mean something else.
MEANING_FLAGS = ("norm_obs", "v_min", "v_max", "dueling", "motion_gain")


def learned_leaves(tree: Any, left_out: Collection[str], path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
    """A state's arrays and numbers, by the keys that lead to each."""
    if not isinstance(tree, dict | list):
        return {path: tree}
    leaves: dict[tuple[Any, ...], Any] = {}
    for key, member in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if key not in left_out and "optimizer" not in str(key):
            leaves |= learned_leaves(member, left_out, (*path, key))
    return leaves


def take_weights(agent: Agent, saved: dict[str, Any], left_out: Collection[str] = NOT_INHERITED) -> None:
    """Arrays are paired by their order in each network, since a mask can change their names."""
    state = agent.state()
    ours = learned_leaves(state, left_out)
    theirs = learned_leaves(saved, left_out)
    for part in dict.fromkeys(path[:2] for path in ours):
        paths = [path for path in ours if path[:2] == part]
        values = [value for path, value in theirs.items() if path[:2] == part]
        shapes = [np.shape(ours[path]) for path in paths]
        given = [np.shape(value) for value in values]
        fault = f"Its {part[-1]} has the shapes {given!s:.400}, but these flags and this env need {shapes!s:.400}."
        require(given == shapes, fault, "init_from")
        for path, value in zip(paths, values):
            functools.reduce(operator.getitem, path[:-1], state)[path[-1]] = value
    agent.load(state)


def inherit(script: Script, args: Args, agent: Agent, envs: Any) -> None:
    folder = Path(str(args.init_from))
    try:
        saved, config, spaces = open_trained_run(script, folder, args)
        require_same_spaces(folder, spaces, envs)
        compare_records(folder, config, saved, args, script.space_records(args, envs))
        point_out_other_script(script, folder, config)
        for name in MEANING_FLAGS:
            value = getattr(saved, name, None)
            fault = f"Its networks need {as_flag(name)} {value}, but this run has {getattr(args, name, None)}."
            require(value == getattr(args, name, None), fault, name)
        states: list[dict[str, Any]] = []
        script.load_run(folder, config, agent=types.SimpleNamespace(load=states.append))
        # A saved temperature is a multiple of its run's --alpha, so it would override a new one.
        same_alpha = all(getattr(saved, name, None) == getattr(args, name, None) for name in ("alpha", "autotune"))
        take_weights(agent, states[0], NOT_INHERITED if same_alpha else (*NOT_INHERITED, "temperature"))
    except RunError as error:
        error.args = (f"Can't start from {folder}. {getattr(error, 'cause', error)}",)
        raise
