import ast
import dataclasses
import re
import shutil
import subprocess
import sys
import tomllib

from harness import ROOT, SCRIPTS, every_script, for_scripts

from tools import shared_code

twin_pairs = for_scripts(lambda script: not script.jax)


def test_shared_definitions_are_identical():
    differences = shared_code.differences()
    assert not differences, "Carry the edit with tools/shared_code.py.\n" + "\n".join(differences)


def test_one_command_carries_an_edit_with_its_new_helper_flag_and_import(tmp_path):
    for name in ("ppo.py", "ppo_jax.py"):
        shutil.copy(ROOT / "algos" / name, tmp_path)
    origin, twin = tmp_path / "ppo.py", tmp_path / "ppo_jax.py"
    before = twin.read_text()
    origin.write_text(
        origin.read_text()
        .replace("import time\n", "import textwrap\nimport time\n")
        .replace("def require(", "def tidy(message: str) -> str:\n    return textwrap.fill(message)\n\n\ndef require(")
        .replace("raise RunError(message)", "raise RunError(tidy(message))")
        .replace("    track: bool", "    eval_twice: bool = False  # New\n    track: bool")
        .replace("return 0.5 * errors", "return errors / 2")
    )
    command = [sys.executable, ROOT / "tools" / "shared_code.py", origin]
    (difference,) = shared_code.differences(tmp_path)
    assert "-        raise RunError(tidy(message))\n+        raise RunError(message)" in difference

    subprocess.run(command, check=True)

    assert shared_code.differences(tmp_path) == []
    assert set(twin.read_text().splitlines()) ^ set(before.splitlines()) == {
        "import textwrap",
        "def tidy(message: str) -> str:",
        "    return textwrap.fill(message)",
        "        raise RunError(message)",
        "        raise RunError(tidy(message))",
        "    eval_twice: bool = False  # New",
    }


@twin_pairs
def test_twins_have_the_same_flags_and_maths(script):
    def flags(script):
        return [
            field.name for field in dataclasses.fields(script.Args) if not re.match("cuda|torch_|compile", field.name)
        ]

    def signatures(script):
        found = shared_code.definitions(script.path.read_text()).values()
        functions = [ast.parse(definition.text).body[0] for definition in found if definition.section == "Maths"]
        return [(function.name, ast.unparse(function.args).replace("Tensor", "Array")) for function in functions]

    assert flags(script) == flags(script.twin)
    assert signatures(script) == signatures(script.twin) != []


@every_script
def test_only_maths_networks_and_agent_touch_the_framework(script):
    for name, definition in shared_code.definitions(script.path.read_text()).items():
        if definition.section in ("Training", "Plumbing"):
            assert not shared_code.names_used(definition.text) & {"torch", "nn", "jax", "jnp", "optax"}, name


@every_script
def test_every_flag_is_read_and_every_definition_is_used(script):
    source = script.path.read_text()
    outside = source.replace(re.search(r"class Args:.*?\n\n\n", source, re.DOTALL)[0], "")
    unread = {field.name for field in dataclasses.fields(script.Args)} - set(re.findall(r"args\.(\w+)", outside))
    assert unread == (set() if script.general else {"env_backend"})  # There, it lets a suite name EnvPool for all.
    names = [name.removeprefix("Agent.") for name in shared_code.definitions(source) if not name.startswith("Args.")]
    assert [name for name in names if "__" not in name and len(re.findall(rf"\b{name}\b", source)) < 2] == []


@every_script
def test_header_pins_what_the_script_imports_at_the_locked_versions(script):
    source = script.path.read_text()
    header = re.match(r"# /// script\n(.*?)# ///\n", source, re.DOTALL)[1]
    requirements = tomllib.loads(re.sub(r"^# ?", "", header, flags=re.MULTILINE))["dependencies"]
    pinned = {re.match(r"([\w-]+)(?:\[.*\])?==([\w.]+)", requirement).groups() for requirement in requirements}
    imported = set(re.findall(r"^(?:import|from) (\w+)", source, re.MULTILINE)) - sys.stdlib_module_names
    needed = imported | (set() if script.general else {"envpool", "gymnasium"})
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    assert pinned == {(package["name"], package["version"]) for package in locked if package["name"] in needed}
    assert needed == {name for name, _ in pinned}


def test_readme_lists_every_script():
    readme = (ROOT / "README.md").read_text()
    assert [script.name for script in SCRIPTS if f"algos/{script.name}.py" not in readme] == []
