"""The last lines of a script, which hand its own parts to the plumbing, and give the names that programs call."""

from .source import Block, read_blocks

WITH_KINDS = "class Envs({}):\n    action_kinds = ACTION_KINDS\n\n\n"
# The first of these whose words a script has gives it its `Envs`.
ENVS = [
    ({"atari", "xla"}, "Envs = XlaGames\n"),
    ({"atari"}, "Envs = GameEnvs\n"),
    ({"xla"}, "Envs = XlaEnvs\n"),
    ({"pure"}, WITH_KINDS.format("PureEnvs")),
    ({"tensor"}, "Envs = TensorEnvs\n"),
    ({"team"}, "Envs = TeamEnvs\n"),
    (set(), WITH_KINDS.format("GymnasiumEnvs")),
]
NAMES = """\
SCRIPT = sys.modules[__name__]  # Through this, the plumbing gets at `Args`, `Agent`, `Envs` and `train`.
if "extend_envs" in globals():  # The upper half runs first, so only a function there can subclass `Envs`.
    globals()["Envs"] = globals()["extend_envs"](Envs)
{}
main = functools.partial(run_command, SCRIPT)
vars(SCRIPT).update(globals())  # cProfile may run a file outside the module that bears its name.
"""
# The names that it binds to a function of the plumbing, and those that a word changes or adds.
PARTS = {
    "Run": "ScriptRun",
    "evaluate": "play_episodes",
    "load_agent": "restore_agent",
    "load_policy": "restore_policy",
}
OWN_PARTS = {
    "pure": {"Runs": "open_runs", "evaluate": "play_compiled"},
    "tensor": {"Run": "open_shared_run", "evaluate": "play_batch"},
    "team": {"load_agent": "restore_team_agent", "load_policy": "restore_team_policy"},
}
# A definition below the fold would replace one above it in silence. The first of these stands before even the imports.
OPENING = (
    'ABOVE_THE_FOLD = {} if "SCRIPT" in globals() else dict(globals())  # A reload starts with both halves\' names.'
)
CLOSING = """\
if SHADOWED := ", ".join(name for name, value in ABOVE_THE_FOLD.items() if globals()[name] is not value):
    sys.exit(f"error: {__file__} has {SHADOWED} below its fold too. Rename yours, or run plainrl refresh to use it.")
"""


def binding(words: set[str]) -> list[Block]:
    envs = next(text for needed, text in ENVS if needed <= words)
    parts = PARTS | next((own for word, own in OWN_PARTS.items() if word in words), {})
    lines = [f"{name} = functools.partial({function}, SCRIPT)" for name, function in parts.items()]
    return read_blocks(envs + NAMES.format("\n".join(lines)) + CLOSING)
