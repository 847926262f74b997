"""The types that bound a flag, and the check of a script's flags against them."""

from __future__ import annotations

import json
import math
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from .errors import explaining, require
from .protocols import Args

Numbers = TypeVar("Numbers")
Positive = Annotated[Numbers, "positive"]
Signed = Annotated[Numbers, "signed"]
ZeroToOne = Annotated[float, "fraction"]


def as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_number(name: str, number: float, rules: set[Any]) -> None:
    fault = f"{as_flag(name)} is {number}, but must be"
    require(math.isfinite(number), f"{fault} finite.", name)
    require(number > 0 or "positive" not in rules, f"{fault} above 0.", name)
    require(number >= 0 or "signed" in rules, f"{fault} 0 or more.", name)
    require(number <= 1 or "fraction" not in rules, f"{fault} 1 or less.", name)


def plain_value(name: str, value: Any, hint: Any) -> Any:
    """NumPy's numbers and lists become what the command line gives, and so does a count such as 1e6."""
    if isinstance(value, np.generic | np.ndarray) and hint is not np.ndarray:
        value = value.tolist()
    if isinstance(value, list | tuple) and get_origin(hint) is tuple:
        member_hint = get_args(hint)[0] if ... in get_args(hint) else None
        return tuple(plain_value(name, member, member_hint) for member in value)
    if isinstance(value, float) and math.isfinite(value) and hint in (int, int | None):
        require(value.is_integer(), f"{as_flag(name)} is {value}, but must be a whole number.", name)
        return int(value)
    return value


def check_flags(args: Args, positive: str = "", fractions: str = "", signed: str = "") -> None:
    """Numbers must be finite and fit their types. Only those that are `Signed`, or negative by default, may be below 0.

    The optional arguments name further flags for each rule, with spaces between them.
    """
    names_by_rule = {
        "positive": [*positive.split(), "total_timesteps", "num_envs", "eval_max_steps", "torch_threads"],
        "fraction": fractions.split(),
        "signed": signed.split(),
    }
    hints = get_type_hints(type(args), include_extras=True)
    bare_hints = get_type_hints(type(args))
    for name, given in vars(args).items():
        default = getattr(type(args), name, None)
        value = plain_value(name, given, float if isinstance(default, float) else bare_hints.get(name))
        object.__setattr__(args, name, value)  # Args is frozen.
        rules = {rule for rule, names in names_by_rule.items() if name in names}
        rules.update(note for note in getattr(hints.get(name), "__metadata__", ()) if isinstance(note, str))
        if isinstance(default, int | float) and default < 0:
            rules.add("signed")
        for number in value if isinstance(value, tuple | list) else [value]:
            if isinstance(number, int | float):
                check_number(name, number, rules)
    for name in {"env_backend", "encoder"} & bare_hints.keys():
        if get_origin(bare_hints[name]) is Literal:
            options = get_args(bare_hints[name])
            fault = f"{as_flag(name)} is {getattr(args, name)}, but this script has only {', '.join(options)}."
            require(getattr(args, name) in options, fault, name)
    check_env_flags(args)


def check_env_flags(args: Args) -> None:
    fault = f"--env-id is {args.env_id}, but must look like Env-v0 or module:Env-v0."
    require(args.env_id.count(":") < 2, fault, "env_id")
    for name in ("env_kwargs", "eval_env_kwargs"):
        fault = as_flag(name) + """ must be a JSON object, like '{"key": 1}'."""
        with explaining(fault, ValueError, AttributeError, flags=(name,)):
            limit = json.loads(getattr(args, name, "{}")).get("max_episode_steps", 1)
        fault = f"max_episode_steps is {limit!r}, but must be a whole number above 0."
        require(type(limit) is int and limit > 0, fault, name)
    fault = "EnvPool's envs can't be wrapped. Use --env-backend gymnasium, or EnvPool's options in --env-kwargs."
    require(
        args.env_backend != "envpool" or not getattr(args, "env_wrappers", ()), fault, "env_wrappers", "env_backend"
    )
    fault = "--keep-best chooses among evaluations: raise --eval-episodes."
    require(args.eval_episodes or not getattr(args, "keep_best", False), fault, "keep_best", "eval_episodes")
    fault = "--capture-video films an evaluation: raise --eval-episodes."
    require(args.eval_episodes or not args.capture_video, fault, "capture_video", "eval_episodes")
