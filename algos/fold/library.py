"""What plainrl.plumbing offers to a script, given the words on its fold line."""

import ast
import functools
import tomllib
from pathlib import Path
from typing import NamedTuple

from plainrl.plumbing import MODULES, RUN_FLAGS

from .source import Block, FoldError, Import, imports_of, names_used, read_blocks

PLUMBING = Path(__file__).parent.parent / "plumbing"
PINS = tomllib.loads((Path(__file__).parent / "pins.toml").read_text("utf-8"))
WORDS: set[str] = set().union(*MODULES.values())


class Definition(NamedTuple):
    module: str
    block: Block
    uses: set[str]
    runs_with: set[str]  # Those of `uses` that matter when it runs.
    imports: set[Import]  # The libraries among `uses`.


@functools.cache
def module_blocks(module: str) -> list[Block]:
    return read_blocks((PLUMBING / f"{module}.py").read_text("utf-8"))


@functools.cache
def library_imports(module: str) -> set[Import]:
    entries = imports_of(module_blocks(module))
    return {entry for entry in entries if not entry.module.startswith((".", "__future__"))}


def needs_import(text: str, uses: set[str], entry: Import) -> bool:
    # `import importlib.util` and `import importlib.metadata` bind the same name.
    return entry.name in uses and bool(entry.member or entry.alias or entry.module in text)


@functools.cache
def module_definitions(module: str) -> dict[str, Definition]:
    found = {}
    for block in module_blocks(module):
        if block.name:
            uses = names_used(block.text)
            # A dataclass's annotations are its flags.
            is_dataclass = isinstance(block.node, ast.ClassDef) and bool(block.node.decorator_list)
            runs_with = names_used(block.text, annotations=is_dataclass)
            imports = {entry for entry in library_imports(module) if needs_import(block.text, uses, entry)}
            found[block.name] = Definition(module, block, uses, runs_with, imports)
    return found


def modules_for(words: set[str]) -> list[str]:
    unknown = ", ".join(sorted(words - WORDS))
    if unknown:
        raise FoldError(f"Its fold line asks for {unknown}, but there is only {', '.join(sorted(WORDS))}.")
    return [module for module, needed in MODULES.items() if needed <= words]


def definitions(words: set[str]) -> dict[str, Definition]:
    """By name, in reading order."""
    found: dict[str, Definition] = {}
    for module in modules_for(words):
        for name, definition in module_definitions(module).items():
            found.pop(name, None)  # A later module's definition takes its own place in the order.
            found[name] = definition
    return found


def run_flags(words: set[str]) -> dict[str, Block]:
    """The fields of the marked block by name, in their order."""
    lines = (PLUMBING / "run_flags.py").read_text("utf-8").split("\n")
    groups = {block.name: block.node for block in module_blocks("run_flags")}
    fields = {}
    words = words | {f"no {word}" for word in WORDS - words}
    for group, needed in RUN_FLAGS.items():
        node = groups[group]
        if needed <= words and isinstance(node, ast.ClassDef):
            for field in node.body:
                block = Block(lines[field.lineno - 1], field.lineno, field)
                fields[str(block.name)] = block
    return fields
