"""A saved agent as a function from an env's observation to that env's action."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from .errors import require
from .evaluation import acting_options, clear_memory, open_trained_run, require_same_spaces
from .fitting import compare_records, point_out_other_script
from .inheritance import take_weights
from .script import Script
from .streams import derive_seeds, sparing_torch_settings


class SavedPolicy:
    """It plays one env, as evaluation does, with the normalisers frozen."""

    def __init__(self, script: Script, translator_class: type, folder: Path, env: Any, flags: dict[str, Any]) -> None:
        self.script = script
        saved, config, trained_spaces = open_trained_run(script, folder)
        self.args: Any = dataclasses.replace(saved, capture_video=False, **flags)
        self.needs_masks = getattr(self.args, "action_mask", False)
        self.translator = translator_class(script, self.args, env)
        require_same_spaces(folder, trained_spaces, self.translator)
        self.records = script.space_records(self.args, getattr(self.translator, "envs", self.translator))
        compare_records(folder, config, saved, self.args, self.records)
        point_out_other_script(script, folder, config)
        with sparing_torch_settings():
            self.agent = script.agent_class(self.args, self.translator.spaces)
        script.load_run(folder, config, agent=self.agent)
        self.agent.generator = np.random.default_rng(derive_seeds(self.args.seed, "player"))
        self.options = acting_options(self.args, self.agent)

    def reset(self) -> None:
        """Call at the start of each episode. A recurrent policy forgets the last one."""
        clear_memory(self.agent)

    def take_masks(self) -> None:
        """A mask has no weights, so an agent that was trained without can be made again with."""
        require(hasattr(self.args, "action_mask"), f"{self.script.path.name} can't obey an action mask.")
        self.translator.take_masks()
        self.args = dataclasses.replace(self.args, action_mask=True)
        unmasked = self.agent
        with sparing_torch_settings():
            self.agent = self.script.agent_class(self.args, self.translator.spaces)
        take_weights(self.agent, unmasked.state())
        carried = {name: value for name, value in vars(unmasked).items() if name in ("generator", "_memory")}
        vars(self.agent).update(carried)

    def __call__(self, observation: Any, mask: Any = None) -> Any:
        """`mask` has an entry for each choice, which is true if it is legal."""
        if mask is not None and not getattr(self.args, "action_mask", False):
            self.take_masks()
        if mask is None and self.needs_masks:
            given = isinstance(observation, Mapping) and "action_mask" in observation
            require(given, "This agent was trained with --action-mask. Call policy(observation, mask).")
            mask = observation["action_mask"]
        return self.translator.action(self.agent.act(self.translator.rows(observation, mask), **self.options))
