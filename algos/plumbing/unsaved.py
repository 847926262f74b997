"""Warns of what a researcher has added to an agent, but not to its checkpoints."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

import numpy as np

from .protocols import Agent


def holds_state(value: Any, depth: int = 4) -> bool:
    if hasattr(value, "__array__") or isinstance(value, np.random.Generator):
        return True
    if not depth or inspect.isroutine(value) or inspect.ismodule(value) or inspect.isclass(value):
        return False
    members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
    members = members.values() if isinstance(members, dict) else members
    return any(holds_state(member, depth - 1) for member in members)


def plain_numbers(agent: Agent) -> dict[str, float]:
    return {name: value for name, value in vars(agent).items() if isinstance(value, int | float)}


def warn_of_unsaved(agent: Agent, state: dict[str, Any], first_numbers: dict[str, float]) -> None:
    """An attribute counts as saved if the state has an entry of its name. A number matters only if it has changed."""
    saved = {"args", "spaces", *state, *state.get("learner", ())}
    numbers = plain_numbers(agent)
    for name, value in vars(agent).items():
        matters = value != first_numbers.get(name) if name in numbers else holds_state(value)
        if matters and name not in saved and not name.startswith("_"):
            cure = f"Add it to Agent.state and Agent.load under that name, or call it _{name} if it needn't be saved."
            warnings.warn(f"Agent.{name} is left out of checkpoints. {cure}", stacklevel=1)
