"""A run, from its first step to its result: when it saves and evaluates, and how it stops and goes on."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from .best_agent import BestAgent
from .checkpoints import save_checkpoint
from .errors import RunError, notice, require, tell_user
from .evaluation import describe_spaces, require_same_spaces
from .inheritance import inherit
from .logger import Logger, require_tracker
from .protocols import Agent, Args
from .run_files import cut_curves, event_files, holds_run, write_json_file
from .run_folder import RunFolder
from .script import Script
from .signals import STOP_REQUESTS, StopRequested, deferring_signals, raise_if_stopped
from .streams import times_due
from .unsaved import plain_numbers, warn_of_unsaved

CHECKPOINT_SECONDS = 10.0  # Checkpoints by the clock are at least this far apart,
CHECKPOINT_SHARE = 0.02  # and take at most this share of the time.


class ScriptRun(RunFolder):
    """A run as its loop sees it. Nothing is written before `start`, so a refused run leaves nothing behind.

    `RunFolder` has read `config`, `progress`, `first_step` (the checkpoint's step, or 0) and `result_step` (that of
    result.json, or 0). It is an `ExitStack`: what is entered or pushed here is undone when the `with` block ends.
    """

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__(script, args)
        self.envs: Any = None
        self.has_safe_points = False  # The loops of version 0.1.0 don't call `safe_point`.
        self.evaluating = False
        self.shows_progress = True
        self.checkpoint_share = CHECKPOINT_SHARE

    def tell(self, message: str) -> None:
        tell_user(message)

    def enter_context(self, context: Any) -> Any:
        if isinstance(context, self.script.envs_class):  # The first that a loop enters are those that it trains on.
            self.envs = self.envs or context
        return super().enter_context(context)

    def start(self, agent: Agent, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        self.agent: Any = agent
        self.parts = {"agent": agent, **parts}
        require_tracker(self.args)
        if self.args.init_from and not self.first_step:
            inherit(self.script, self.args, agent, self.envs)
        self.best = BestAgent(self) if self.args.keep_best else None
        if not self.lock.is_locked:  # A new run takes its folder only now, with its flags and envs accepted.
            self.take_folder()
            require(self.config or not holds_run(self.folder), f"Another run has just been started in {self.folder}.")
        if self.first_step:
            require_same_spaces(self.folder, self.config.get("spaces"), self.envs)
            self.script.load_run(self.folder, self.config, **self.parts)
        self.first_numbers = plain_numbers(agent)  # To notice one that changes, and that `state` leaves out.
        self.enter_context(deferring_signals())
        default_device = (
            sys.modules["jax"].devices()[0] if hasattr(agent, "learner") and "jax" in sys.modules else "cpu"
        )
        device = str(getattr(agent, "device", default_device))
        self.tell(f"Training on {device} from step {self.first_step}, in {self.folder}")
        records = self.envs and json.dumps(self.script.space_records(self.args, self.envs))  # As text, it is one line.
        self.write_config(self.envs and describe_spaces(self.envs) | {"records": records}, device)

        # A finished run whose budget has grown keeps its curves whole. Any other loses what followed its checkpoint.
        extends_finished_run = 0 < self.first_step == self.result_step
        if not extends_finished_run:
            (self.folder / "result.json").unlink(missing_ok=True)
            cut_curves(self.folder, self.progress["event_sizes"])
        returns = self.progress["returns"]
        self.logger = Logger(self.args, self.folder, self.id, self.first_step, returns, self.shows_progress)
        self.enter_context(self.logger)
        self.logger.after_metrics = self.after_metrics

        self.saved_step = self.first_step
        self.counted_step = self.first_step  # Where --checkpoint-frequency was last looked at.
        self.evaluated_step = self.first_step
        self.next_save_time = time.monotonic() + CHECKPOINT_SECONDS
        self.marked_events: int | None = None
        self.mark(self.first_step)
        self.write_status("running")
        self.push(self.leave)
        if extends_finished_run:  # Its last evaluation followed its checkpoint. Saving again keeps that on the curve.
            self.save(self.first_step)
            (self.folder / "result.json").unlink()
        if self.progress.get("evaluation_due") and self.args.eval_frequency:  # It was stopped before that was done.
            self.evaluate(self.first_step)
        return self.logger

    def write_status(self, state: str, error: str | None = None) -> None:
        status = {"state": state, "global_step": self.marked_step, "error": error}
        # This only informs, so a full disk, or a reader that blocks the rename, mustn't hide what matters.
        with contextlib.suppress(OSError):
            write_json_file(self.folder / "run-status.json", status, durable=False)
        self.next_status_time = time.monotonic() + 1

    def mark(self, global_step: int) -> None:
        """Note how far the logs have come, for a checkpoint of this step."""
        self.marked_step = global_step
        if self.marked_events != self.logger.events:  # DQN comes here at each step, mostly with nothing new logged.
            self.marked_events = self.logger.events
            self.marked_size = self.logger.file.tell()
            self.marked_returns = list(self.logger.returns)

    def safe_point(self, global_step: int) -> None:
        """Call between iterations, where the state is whole. Saves and evaluates when due, and stops when asked to."""
        self.has_safe_points = True
        checkpoint_due = times_due(self.args.checkpoint_frequency, self.counted_step, global_step)
        self.counted_step = global_step
        self.save_or_stop_if_due(global_step, save=bool(checkpoint_due))
        if times_due(self.args.eval_frequency, self.evaluated_step, global_step):
            self.evaluate(global_step)

    def after_metrics(self, global_step: int) -> None:
        """A loop with no `safe_point` saves and stops here, after it logs its metrics."""
        if not self.has_safe_points:
            self.save_or_stop_if_due(global_step, save=False)

    def save_or_stop_if_due(self, global_step: int, save: bool) -> None:
        self.mark(global_step)
        now = time.monotonic()
        if save or STOP_REQUESTS or (self.args.checkpoint_frequency is None and now > self.next_save_time):
            self.save(global_step)
        if now > self.next_status_time:
            self.write_status("running")
        raise_if_stopped()

    def save(self, global_step: int) -> None:
        self.mark(global_step)
        self.save_marked()

    def save_marked(self) -> None:
        self.logger.file.flush()
        if not self.args.save_model:
            return
        started = time.monotonic()
        os.fsync(self.logger.file.fileno())
        sizes = {path.name: path.stat().st_size for path in event_files(self.folder)}
        progress = {
            "global_step": self.marked_step,
            "returns": self.marked_returns,
            "event_sizes": sizes | {Path(self.logger.file.name).name: self.marked_size},
            "evaluation_due": bool(times_due(self.args.eval_frequency, self.evaluated_step, self.marked_step)),
        }
        states = {name: part.state() for name, part in self.parts.items()}
        warn_of_unsaved(self.agent, states["agent"], self.first_numbers)
        save_checkpoint(self.folder, states | {"progress": progress})
        self.saved_step = self.marked_step
        ended = time.monotonic()
        self.next_save_time = ended + max(CHECKPOINT_SECONDS, (ended - started) / self.checkpoint_share)

    def evaluate(self, global_step: int, last: bool = False) -> list[float]:
        left_to_finish = global_step >= self.args.total_timesteps and not last
        if left_to_finish or not self.args.eval_episodes:
            self.evaluated_step = global_step
            return []
        started = time.perf_counter()
        videos = self.folder / "videos" if last and self.args.capture_video else None
        self.mark(global_step)
        self.evaluating = True
        try:
            returns = self.script.evaluate(self.args, self.agent, videos)
        except Exception as error:
            if not last:
                error.add_note("This was in an evaluation. If your env can't be open twice, use --eval-frequency 0.")
            raise
        if self.best:
            self.best.consider(self.agent, global_step, fmean(returns))
        self.evaluating = False
        self.logger.log({"eval/episodic_return": fmean(returns)}, global_step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        self.evaluated_step = global_step
        self.mark(global_step)
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.evaluated_step = global_step  # The last evaluation stands for any other that is due.
        self.save(global_step)
        if not self.agent.updates:
            notice("The budget ended before the first update, so nothing was learned. Raise --total-timesteps.")
        if self.envs:  # Some simulators allow only one instance.
            self.envs.close()
        eval_returns = self.evaluate(global_step, last=True)
        self.logger.close()
        self.write_json(
            "result.json",
            global_step=global_step,
            updates=self.agent.updates,
            sps=self.logger.sps,
            train_return=fmean(self.logger.returns) if self.logger.returns else None,
            eval_returns=eval_returns,
            **(self.best.summary() if self.best else {}),
        )
        return self.result()

    def leave(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Runs as the `with` block ends: saves if that is safe, records how the run ended, and says how to go on."""
        if error is None:
            self.write_status("finished")
            return
        # After a fault in an env or an evaluation, the weights are still those of the last safe point.
        # Any other fault may have come in the middle of an update.
        agent_intact = self.evaluating or (self.has_safe_points and getattr(self.envs, "failed", False))
        in_a_hurry = isinstance(error, KeyboardInterrupt)  # The second Ctrl-C.
        if agent_intact and self.marked_step > self.saved_step and not in_a_hurry:
            try:
                self.save_marked()
            except (RunError, OSError) as later:
                notice(f"No new checkpoint could be saved: {later}")

        # A signal to the whole group ends the env's own processes too. The env's error is then only the stop's echo.
        echo_of_stop = bool(STOP_REQUESTS) and agent_intact and isinstance(error, Exception)
        requested = bool(STOP_REQUESTS) and not isinstance(error, Exception)  # `StopRequested` is no `Exception`.
        stopped = requested or in_a_hurry or echo_of_stop
        self.write_status("stopped" if stopped else "failed", None if stopped else f"{kind.__name__}: {error}")
        self.logger.bar.close()
        command = self.resume_command()
        # Our own faults say what must come first, such as to lower the learning rate or to make room.
        has_own_advice = isinstance(error, RunError | OSError) and not agent_intact
        if self.saved_step and (stopped or not has_own_advice):
            self.tell(f"Saved at step {self.saved_step}. To go on:\n{command}")
        elif stopped:
            self.tell(f"Stopped with no checkpoint. To start again:\n{command}")
        if echo_of_stop:
            raise StopRequested
