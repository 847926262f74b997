"""Writes a lower half: the definitions that an upper half uses, and what those need in turn."""

import ast
import itertools
import re
import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import library
from .halves import HEADER, IMPORTED
from .library import PINS, Definition
from .source import FoldError, Import, fingerprint, imports_of, names_defined, names_used, read_blocks

KEPT = "# ---- Kept from this file's earlier plumbing ----"
DEFAULTS = "# Run flags that are newer than this Args, at their defaults."
MAIN_GUARD = 'if __name__ == "__main__":\n    main()'
FLAGS_START = "    # ---- Run flags: the plumbing reads these ----\n"
FLAGS_END = "    # ---- End of the run flags ----\n"
FOR_SWEEPS = {"RunError", "load_checkpoint"}  # A sweep uses these, beside the binding's names.
LINE_LENGTH = 120


class Additions(NamedTuple):
    """What a user has put below the fold, and a new lower half must keep."""

    blocks: Sequence[str] = ()
    main_guard: str = MAIN_GUARD
    requirements: Sequence[str] = ()


def select(upper: str, words: set[str]) -> dict[str, Definition]:
    """The definitions that the script needs and doesn't have, in reading order."""
    own = names_defined(upper)
    lacking = [name for name in ("Args", "Agent", "train") if name not in own]
    if lacking:
        raise FoldError(f"It has no {lacking[0]} above the fold.")
    offered = library.definitions(words)
    waiting = names_used(upper) | FOR_SWEEPS | set(library.module_definitions("binding"))
    needed = set()
    while waiting:
        name = waiting.pop()
        if name in offered and name not in own and name not in needed:
            needed.add(name)
            waiting |= offered[name].uses
    return {name: definition for name, definition in offered.items() if name in needed}


def bound_to_script(needed: dict[str, Definition], own: set[str]) -> set[str]:
    """The definitions that can't be imported, because they run with something that is the script's own."""
    bound: set[str] = set()
    while True:
        found = {name for name, definition in needed.items() if definition.runs_with & (own | bound)}
        if found == bound:
            return bound
        bound = found


def import_lines(entries: Iterable[Import]) -> str:
    """In the order that ruff wants: the standard library, then other libraries, then plainrl."""

    def section(entry: Import) -> int:
        return 0 if entry.package in sys.stdlib_module_names else 2 if entry.package == "plainrl" else 1

    def order(entry: Import) -> tuple[int, bool, str, bool, bool, str]:
        member = entry.member or ""
        return (
            section(entry),
            bool(member),
            entry.module.lower(),
            not member.isupper(),
            member.islower(),
            member.lower(),
        )

    sections = []
    for _, members in itertools.groupby(sorted(entries, key=order), section):
        lines = []
        for (module, whole), group in itertools.groupby(members, lambda entry: (entry.module, not entry.member)):
            names = [(entry.member or module) + (f" as {entry.alias}" if entry.alias else "") for entry in group]
            lines += [f"import {name}" for name in names] if whole else [from_line(module, names)]
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


def from_line(module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= LINE_LENGTH:
        return line
    return f"from {module} import (\n" + "".join(f"    {name},\n" for name in names) + ")"


def missing_flags(upper: str, words: set[str]) -> dict[str, str]:
    """The run flags that `Args` lacks, because it is older than they are, with the source of their defaults."""
    args = next(block.node for block in read_blocks(upper) if block.name == "Args")
    fields = {ast.unparse(node.target) for node in ast.walk(args) if isinstance(node, ast.AnnAssign)}
    missing = {}
    for name, field in library.run_flags(words).items():
        if name not in fields and isinstance(field.node, ast.AnnAssign) and field.node.value:
            missing[name] = ast.unparse(field.node.value)
    return missing


def default_lines(upper: str, words: set[str]) -> list[str]:
    return [f"Args.{name} = {value}" for name, value in missing_flags(upper, words).items()]


def pinned(packages: set[str], words: set[str]) -> list[str]:
    packages = packages.union(*(PINS["implied"].get(word, []) for word in words))
    return [line for package, lines in PINS["packages"].items() if package in packages for line in lines]


def header(requirements: Sequence[str]) -> str:
    lines = [f'requires-python = "{PINS["python"]}"', "dependencies = ["]
    lines += ['    "{}",'.format(requirement.replace('"', "'")) for requirement in requirements]
    return "\n".join(f"# {line}" for line in ["/// script", *lines, "]", "///"])


def lower_half(upper: str, words: set[str], short: bool = False, additions: Additions | None = None) -> str:
    """The fold line and all below it. A short half imports all that it can from the installed package."""
    additions = additions or Additions()
    theirs = "\n".join([upper, *additions.blocks, additions.main_guard])
    own = names_defined(theirs)
    their_imports = imports_of(read_blocks(theirs))
    needed = select(theirs, words)
    written = needed
    if short:
        own_parts = (own - {entry.name for entry in their_imports}) | {"__file__", "__doc__"}
        bound = bound_to_script(needed, own_parts)
        written = {name: definition for name, definition in needed.items() if name in bound}

    used = names_used(theirs).union(FOR_SWEEPS, *(definition.uses for definition in written.values()))
    imports = {Import(f"plainrl.plumbing.{needed[name].module}", name) for name in (used & needed.keys()) - {*written}}
    imports.update(*(definition.imports for definition in written.values()))
    unbound = names_used(theirs) - own - needed.keys()
    for module in library.modules_for(words):  # An edit above the fold may have come to rely on an import below it.
        imports |= {entry for entry in library.library_imports(module) if library.needs_import(theirs, unbound, entry)}
    # Several dotted imports may bind one name. Any other name that the script binds stays its own.
    imports = {entry for entry in imports - their_imports if entry.name not in own or is_dotted(entry)}

    blocks = [definition.block.text for definition in written.values()]
    defaults = default_lines(upper, words)
    if defaults:
        blocks.append("\n".join([DEFAULTS, *defaults]))
    starts_with_definition = blocks[0].startswith(("class ", "def ", "@"))
    ours = import_lines(imports) + ("\n\n\n" if starts_with_definition else "\n\n") + join_blocks(blocks)

    ending = [KEPT, *additions.blocks] if additions.blocks else []
    ending.append(additions.main_guard)
    if not short and not HEADER.search(upper):  # uv refuses a file with two.
        packages = {entry.package for entry in imports | their_imports}
        ending.append(header([*pinned(packages, words), *additions.requirements]))
    origin = f"{IMPORTED if short else 'written by plainrl'} {PINS['version']}"
    fold = f"# ---- Plumbing for {', '.join(sorted(words))}: {origin}, checksum {fingerprint(ours)} ----"
    return "\n\n\n".join([f"{fold}\n\n{ours.lstrip()}", *ending]) + "\n"


def is_dotted(entry: Import) -> bool:
    return "." in entry.module and not entry.member and not entry.alias


def join_blocks(blocks: Sequence[str]) -> str:
    """One-line constants stay together."""
    text = blocks[0]
    for previous, block in itertools.pairwise(blocks):
        together = "\n" not in block and not re.search(r"^(def|class) ", previous, re.MULTILINE)
        text += ("\n" if together else "\n\n\n") + block
    return text


def with_run_flags(upper: str, words: set[str]) -> str:
    """The upper half with its marked block written anew. A flag that it defines elsewhere stays its own."""
    before, start, rest = upper.partition(FLAGS_START)
    _, end, after = rest.partition(FLAGS_END)
    if not (start and end):
        raise FoldError(f"Its Args has no block from `{FLAGS_START.strip()}` to `{FLAGS_END.strip()}`.")
    missing = missing_flags(before + after, words)
    lines = [field.text + "\n" for name, field in library.run_flags(words).items() if name in missing]
    return before + start + "".join(lines) + end + after
