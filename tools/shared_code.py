"""Keep the code that scripts share identical.

    python tools/shared_code.py                 print every difference; the status is 1 if there is any
    python tools/shared_code.py algos/ppo.py    carry that script's shared code to all the others

The unit is a top-level definition, or one member of `Args` or `Agent`. `scope` says which scripts must agree on it.
"""

import argparse
import ast
import difflib
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ALGOS = Path(__file__).parent.parent / "algos"
RUFF = [sys.executable, "-m", "ruff", "--quiet", "--config", str(ALGOS.parent / "pyproject.toml")]
RUN_FLAGS = re.compile(r"Args\.(seed|env_[bk]|exp_name|run_dir|save_|eval_(?!e$)|capture_|log_info|track|wandb_)")
TORCH_FLAGS = re.compile(r"Args\.(cuda|torch_|compile)")
# These come in variants. Scripts have the same one when the pattern finds the same parts in their names.
VARIANTS = {
    "Envs": "_atari|_xla",
    "Args.env_backend": "_atari|_xla",
    **dict.fromkeys(["Spaces", "env_options", "ReplayBuffer", "Args.torch_threads", "Args.torch_bfloat16"], "_atari"),
    **dict.fromkeys(["ActorCritic", "QNetwork", "DistributionNetwork"], "_atari|_jax"),
    "Samples": "_xla|_jax",
}
# Each script has an Agent of its own. These methods are shared, by the scripts whose names match.
AGENT_GROUPS = [
    ("state load", "(?!ppo(_jax)?$)"),
    ("descend", "dqn|c51"),
    ("act", "(dqn|c51|sarsa)(?!_atari)"),
    ("act", "(dqn|c51)_atari"),
    ("descend optimizer", "ppo"),
    ("epoch", "ppo(_atari)?$"),
    ("update sync_target", "dqn|c51"),
    ("steps", "(dqn|c51)(?!_atari)"),
    ("steps", "(dqn|c51)_atari"),
    ("loss optimizer", "dqn"),
    ("loss", "c51"),
    ("act update_actor initialize", "ddpg|td3"),
    ("steps", "ddpg|td3|sac"),
]


class Definition(NamedTuple):
    section: str
    start: int  # Indices into the script's lines, the end excluded.
    end: int
    text: str


def scope(script: str, name: str, section: str) -> str:
    """Scripts must agree on a definition when its name and its scope are the same."""
    framework = "jax" if script.endswith("_jax") else "torch"
    if name in VARIANTS:
        return "".join(re.findall(VARIANTS[name], script))
    if section == "Plumbing" or RUN_FLAGS.match(name) or TORCH_FLAGS.match(name):
        return "all"
    if section in ("Flags", "Training"):
        return script.removesuffix("_jax")
    if name.startswith("Agent."):
        method = name.removeprefix("Agent.")
        groups = [group for methods, group in AGENT_GROUPS if method in methods.split() and re.match(group, script)]
        return f"{groups[0]} {framework}" if groups else script
    return framework


def named_nodes(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name in ("Args", "Agent"):
            yield from named_nodes(node.body, f"{node.name}.")
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield prefix + node.name, node
        elif isinstance(node, ast.AnnAssign):
            yield prefix + ast.unparse(node.target), node
        elif isinstance(node, ast.Assign):
            yield prefix + ast.unparse(node.targets[0]), node


def definitions(source: str) -> dict[str, Definition]:
    lines, found = source.splitlines(keepends=True), {}
    for name, node in named_nodes(ast.parse(source).body):
        start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])]) - 1
        while re.match(r"\s*# (?!----)", lines[start - 1]):  # A comment directly above belongs to it.
            start -= 1
        section = ["Flags", *re.findall(r"^# ---- (\w+)", "".join(lines[:start]), re.MULTILINE)][-1]
        end = node.end_lineno or node.lineno
        found[name] = Definition(section, start, end, "".join(lines[start:end]))
    return found


def scripts(folder: Path) -> list[Path]:
    return sorted(folder.glob("[a-z]*.py"))


def differences(folder: Path = ALGOS) -> list[str]:
    first: dict[tuple[str, str], tuple[Path, Definition]] = {}
    found = []
    for path in scripts(folder):
        for name, definition in definitions(path.read_text("utf-8")).items():
            key = name, scope(path.stem, name, definition.section)
            other, reference = first.setdefault(key, (path, definition))
            texts = reference.text.splitlines(keepends=True), definition.text.splitlines(keepends=True)
            if diff := "".join(difflib.unified_diff(*texts, f"{other.name}: {name}", f"{path.name}: {name}")):
                found.append(diff)
    return found


def splice(source: str, start: int, end: int, text: str) -> str:
    lines = source.splitlines(keepends=True)
    return "".join([*lines[:start], text, *lines[end:]])


def names_used(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def carry_to(origin: Path, target: Path) -> None:
    """Replace what `target` shares with `origin`, and add the shared definitions, flags and imports it now needs."""
    origin_source, original = origin.read_text("utf-8"), target.read_text("utf-8")
    offered = {
        name: definition
        for name, definition in definitions(origin_source).items()
        if scope(origin.stem, name, definition.section) == scope(target.stem, name, definition.section)
        and not (TORCH_FLAGS.match(name) and target.stem.endswith("_jax"))
    }
    source, previous = original, None
    while source != previous:  # An added definition may need another.
        previous, present, used, last = source, definitions(source), names_used(source), None
        for name, definition in offered.items():
            is_flag = name.startswith("Args.")
            if name in present and present[name].text != definition.text:
                source = splice(source, present[name].start, present[name].end, definition.text)
            elif name not in present and is_flag and last and last.section == "Flags":
                source = splice(source, last.end, last.end, definition.text)
            elif name not in present and name in used:
                banner = source[: source.index(f"# ---- {definition.section}")].count("\n") + 1
                line = last.end if last and last.section == definition.section else banner
                source = splice(source, line, line, "\n\n" + definition.text)
            if source != previous:
                present, previous = definitions(source), None
            last = present.get(name, last)
    if source != original:
        imports = [node for node in ast.parse(origin_source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        portable = [line for line in map(ast.unparse, imports[1:]) if not re.search("torch|jax|flax|optax", line)]
        future = "from __future__ import annotations\n"
        target.write_text(source.replace(future, future + "\n".join(portable) + "\n"), "utf-8")
        for rules in ("I", "I,F401"):  # Sorting merges the repeated imports; then the unused ones go.
            subprocess.run([*RUFF, "check", "--fix-only", "--select", rules, target], check=True)
        subprocess.run([*RUFF, "format", target], check=True)
        print(f"updated {target.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("origin", nargs="?", type=Path, help="the script that has the edit")
    origin = parser.parse_args().origin
    if origin:
        if not origin.is_file():
            parser.error(f"{origin} is not a file")
        subprocess.run([*RUFF, "format", origin], check=True)
        for target in scripts(origin.parent):
            carry_to(origin, target)
    if found := differences(origin.parent if origin else ALGOS):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
