"""The one source of all that stands below a script's fold. After an edit, run `python -m plainrl.fold`.

A script's fold line says what its plumbing is for, in words such as `torch` and `atari`. The tables here give the
words that each module, and each group of run flags, needs. Where two define a name, the later one is used.
"""

# In reading order. A base class must come before its subclasses.
MODULES: dict[str, set[str]] = {
    "protocols": set(),
    "errors": set(),
    "flags": set(),
    "streams": set(),
    "torch_support": {"torch"},
    "jax_support": {"jax"},
    "spaces": set(),
    "frames": set(),
    "encoder_sizes": set(),
    "torch_encoders": {"torch"},
    "jax_encoders": {"jax"},
    "actions": set(),
    "observations": set(),
    "wrappers": set(),
    "episodes": set(),
    "single_envs": set(),
    "pools": set(),
    "games": set(),
    "backends": set(),
    "envs": set(),
    "atari": {"atari"},
    "compiled_rollouts": {"xla"},
    "xla": {"xla"},
    "atari_xla": {"atari", "xla"},
    "memory": set(),
    "replay": set(),
    "image_replay": set(),
    "prioritized_replay": set(),
    "return_store": set(),
    "atari_replay": {"atari"},
    "logger": set(),
    "checkpoints": set(),
    "unsaved": set(),
    "run_files": set(),
    "script": set(),
    "signals": set(),
    "evaluation": set(),
    "run_folder": set(),
    "run": set(),
    "command": set(),
    "binding": set(),
}

# The classes of run_flags.py, whose fields make up the marked block in `Args`.
RUN_FLAGS: dict[str, set[str]] = {
    "RunFlags": set(),
    "AtariFlags": {"atari"},
    "XlaFlags": {"xla"},
    "TorchFlags": {"torch"},
    "AtariTorchFlags": {"atari", "torch"},
    "CompileFlags": {"torch"},
    "LaterFlags": set(),
    "OwnEnvFlags": {"no atari", "no xla"},
}
