"""--keep-best: the agent of a run's best evaluation, in a folder that opens as a run's does."""

from __future__ import annotations

import math
from statistics import fmean
from typing import Any

from .checkpoints import load_checkpoint, save_checkpoint
from .errors import notice, require
from .evaluation import restore_agent
from .protocols import Agent
from .run_files import holds_run, write_json_file
from .run_folder import EVALUATION_FLAGS, RunFolder
from .streams import sparing_torch_settings


class BestAgent:
    """Its step and score are in its checkpoint, so that a kill can't part them from it."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.folder = run.folder / "best"
        self.flags = {name: getattr(run.args, name, None) for name in EVALUATION_FLAGS if name != "capture_video"}
        self.kept: dict[str, Any] = {}
        if holds_run(self.folder):
            own = run.script.open_run(self.folder)[1]["id"] == run.id
            require(own, f"{self.folder} holds another run, where --keep-best would write. Move it.", "keep_best")
        if (self.folder / "checkpoint.npz").exists():
            self.kept = load_checkpoint(self.folder)
        if not run.args.eval_frequency:
            notice("--keep-best has only the last evaluation to choose from. Add --eval-frequency.")

    def keep(self, agent: Agent, global_step: int, score: float) -> None:
        self.folder.mkdir(exist_ok=True)
        write_json_file(self.folder / "config.json", self.run.config | {"best_of_run": True})
        self.kept = {"global_step": global_step, "eval_return": score, "evaluation": self.flags}
        save_checkpoint(self.folder, {"agent": agent.state(), "progress": self.kept})

    def consider(self, agent: Agent, global_step: int, score: float) -> None:
        """Of two equal agents, the later is kept."""
        if self.kept and self.kept["evaluation"] != self.flags:  # Its score is of another test.
            with sparing_torch_settings():
                holder = restore_agent(self.run.script, self.folder, self.run.args)
            self.keep(holder, self.kept["global_step"], fmean(self.run.script.evaluate(self.run.args, holder, None)))
        if score >= self.kept.get("eval_return", -math.inf):
            self.keep(agent, global_step, score)

    def summary(self) -> dict[str, Any]:
        return {"best_step": self.kept.get("global_step"), "best_eval_return": self.kept.get("eval_return")}
