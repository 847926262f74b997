"""--num-seeds: ordinary runs, one for each seed, that train together, and stop and go on together."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from .errors import RunError, all_finite, notice, refusal, require, tell_user
from .inheritance import inherit
from .jax_support import Learner, configure_jax
from .logger import Logger, require_tracker
from .memory import require_memory
from .protocols import Args
from .pure import EpisodeReport
from .pure_evaluation import stream_key, stream_keys
from .run import ScriptRun
from .run_folder import RunFolder
from .script import Script
from .seed_batches import SeedBatch, offer_cpu_devices
from .signals import StopRequested, deferring_signals
from .threads import usable_cores

MOST_SEEDS = 256  # Each holds two files open, and many systems allow 1,024.
MOST_TRANSITIONS = 2**22  # In a rollout. Shuffling packs an index and its random bits into 32.
CALL_SECONDS = 0.5  # A compiled call lasts about this long, so that a stop is answered soon,
CALL_STEPS = 2**16  # and has room to log this many of each seed's steps.


class Iteration(NamedTuple):
    """What one seed has to log for a rollout and its update."""

    logger: Logger
    episodes: dict[int, dict[str, float]]  # By the number of the transition that ended each, from 0.
    metrics: dict[str, float]
    global_step: int


class SeedRun(ScriptRun):
    """One of several seeds. The group speaks for it."""

    def tell(self, message: str) -> None:
        pass


def ended_episodes(report: EpisodeReport, keys: tuple[str, ...], first_step: int) -> dict[int, dict[str, float]]:
    """The report's arrays are (steps, envs, ...)."""
    indices = np.flatnonzero(report.lengths)
    ended = np.unravel_index(indices, report.lengths.shape)
    episodes = {}
    for index, length, sums, last in zip(indices.tolist(), *(array[ended].tolist() for array in report)):
        episode = {"charts/episodic_return": sums[0], "charts/episodic_length": length}
        for key, total, value in zip(keys, sums[1:], last):
            episode |= {f"info/{key}": total / length, f"info_last/{key}": value}
        episodes[first_step + index] = episode
    return episodes


def require_sound(learner: Learner, metrics: dict[str, np.ndarray], reports: EpisodeReport, step: int) -> None:
    require(all_finite(reports.sums[..., 0]), "The env gave a reward that is not finite.")
    cure = "Try a lower learning rate, and check that the env's observations are finite."
    for tag, values in metrics.items():
        require(all_finite(values), f"{tag} is not finite after step {step}. {cure}")
    for name, part in learner.items():
        sound = all(all_finite(array) for array in jax.tree.leaves(part))
        require(sound, f"The learner's {name!r} is not finite after step {step}. {cure}")


class ScriptRuns(contextlib.ExitStack):
    """With one seed, the folder is its run. With more, it holds a config.json for --resume, and a run for each."""

    def __init__(self, script: Script, args: Args) -> None:
        super().__init__()
        fault = f"--num-seeds is {args.num_seeds:,}, and the limit is {MOST_SEEDS}. Use several commands."
        require(args.num_seeds <= MOST_SEEDS, fault, "num_seeds")
        self.script = script
        self.args = args
        self.size = args.num_envs * args.num_steps  # Transitions in an iteration.
        fault = f"A rollout has {self.size:,} transitions, and the limit is {MOST_TRANSITIONS:,}. Lower --num-steps."
        require(self.size <= MOST_TRANSITIONS, fault, "num_steps", "num_envs")
        self.failures: list[str] = []
        self.group = RunFolder(script, args) if args.num_seeds > 1 else None
        self.runs: list[ScriptRun] = [] if self.group else [ScriptRun(script, args)]
        if self.group:
            for seed in range(args.seed, args.seed + args.num_seeds):
                own = dataclasses.replace(args, seed=seed, num_seeds=1, run_dir=str(self.group.folder / str(seed)))
                self.runs.append(SeedRun(script, own))
        configure_jax()
        offer_cpu_devices(min(args.num_seeds, usable_cores()))

    def __enter__(self) -> Any:
        with contextlib.ExitStack() as undo:
            undo.push(self)
            if self.group:
                self.enter_context(self.group)
            self.signals = self.enter_context(contextlib.ExitStack())  # It must end after every run has.
            for run in self.runs:
                self.enter_context(run)
            undo.pop_all()
        self.steps = {run: run.first_step for run in self.runs if not run.finished}
        self.finished = not self.steps
        return self

    def start(self, agent: Any, envs: Any) -> None:
        """Give each seed a copy of the agent with a learner of its own, restore those, and open the logs."""
        if self.args.init_from and not all(self.steps.values()):  # So that it is refused before anything is written.
            inherit(self.script, self.args, copy.copy(agent), envs)
        row_bytes = 10 * envs.spaces.observation_size * np.dtype(envs.spaces.dtype).itemsize
        require_memory(row_bytes * self.size * len(self.steps), "A rollout of every seed", "num_steps")
        keys = [stream_keys(run.args.seed, f"training from {run.first_step}", envs.count) for run in self.steps]
        self.room = math.ceil(CALL_STEPS / self.size)
        # What is refused as the program is made has left nothing behind.
        self.batch = SeedBatch(functools.partial(agent.iterate, envs), agent.learner, envs.start, keys, self.room)
        self.pace = 1  # Iterations in the next call.
        self.members = list(self.steps)  # In the batch's order. One that fails keeps its place.

        require_tracker(self.args)
        self.signals.enter_context(deferring_signals())
        if self.group:
            if not self.group.lock.is_locked:
                self.group.take_folder()
            self.group.write_config(None, str(jax.devices()[0]))
            devices = self.batch.mesh.devices
            tell_user(f"Training {len(keys)} seeds on {len(devices)} x {devices[0].platform}, in {self.group.folder}")
            self.signals.push(self.say_how_to_go_on)
        for run in self.members:
            own = copy.copy(agent)
            own.args = run.args
            own.learner = jax.device_get(agent.initialize(stream_key(run.args.seed, "agent")))
            own.choose = agent.choose  # So that evaluation is compiled only once.
            run.envs = envs
            run.shows_progress = run is self.members[0]
            run.checkpoint_share /= len(self.members)
            run.start(own)

    def training(self) -> list[ScriptRun]:
        return [run for run, step in self.steps.items() if step < self.args.total_timesteps]

    def iterations_until_due(self, step: int) -> int:
        """A call ends where the budget does, and where a checkpoint or an evaluation is due."""
        frequencies = self.args.checkpoint_frequency, self.args.eval_frequency
        distances = [frequency - step % frequency for frequency in frequencies if frequency]
        return math.ceil(min([self.args.total_timesteps - step, *distances]) / self.size)

    def advance(self) -> Iterator[Iteration]:
        """Train every seed for some iterations, in one call of the compiled program."""
        training = self.training()
        count = min(self.pace, *(self.iterations_until_due(self.steps[run]) for run in training))
        steps = [self.steps.get(run, 0) + self.size * np.arange(self.room, dtype=np.float32) for run in self.members]
        started = time.perf_counter()
        results = self.batch.advance([run.agent.learner for run in self.members], steps, count)
        self.pace = min(self.room, math.ceil(count * CALL_SECONDS / (time.perf_counter() - started)))

        for run, (learner, (metrics, reports)) in zip(self.members, results):
            if run not in training:  # It has failed, or a kill left it ahead of the others.
                continue
            with self.failing_alone(run):
                require_sound(learner, metrics, reports, self.steps[run])
            if run not in self.steps:
                continue
            run.agent.learner = learner
            run.logger.steps_taken = self.steps[run] + count * self.size
            for values, *report in zip(zip(*(values.tolist() for values in metrics.values())), *reports):
                episodes = ended_episodes(EpisodeReport(*report), self.args.log_info, self.steps[run])
                self.steps[run] += self.size
                yield Iteration(run.logger, episodes, dict(zip(metrics, values)), self.steps[run])

    @contextlib.contextmanager
    def failing_alone(self, run: ScriptRun) -> Iterator[None]:
        """A seed that is refused, as when it has diverged, keeps its last checkpoint. The others go on."""
        try:
            yield
        except RunError as error:
            if not self.group:
                raise
            run.__exit__(RunError, error, None)
            del self.steps[run]
            self.failures.append(f"Seed {run.args.seed} failed: {error}")
            notice(self.failures[-1])

    def save(self) -> None:
        for run, step in list(self.steps.items()):
            if run.saved_step < step:
                with self.failing_alone(run):
                    run.save(step)

    def safe_point(self) -> None:
        """Saves and evaluates each seed when due. If a stop or an evaluation's exception ends the loop, saves all."""
        clocks = {run.logger: run.logger.clock_time for run in self.steps}
        try:
            for run, step in list(self.steps.items()):
                with self.failing_alone(run):
                    run.safe_point(step)
        except (StopRequested, Exception) as error:
            if self.group and not isinstance(error, OSError):
                self.save()
            raise
        evaluating = sum(logger.clock_time - before for logger, before in clocks.items())
        for logger, before in clocks.items():  # No seed's evaluation counts in any seed's charts/SPS.
            logger.clock_time = before + evaluating

    def say_how_to_go_on(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self.group and error and not isinstance(error, RunError | OSError):
            step = min((getattr(run, "saved_step", run.first_step) for run in self.steps), default=0)
            state = f"Saved at step {step}" if step else "Not every seed has a checkpoint"
            tell_user(f"{state}. To go on:\n{self.group.resume_command()}")

    def finish(self) -> dict[str, Any]:
        self.save()  # Before any evaluation, which takes time.
        for run, step in list(self.steps.items()):
            with self.failing_alone(run):
                run.finish(step)
                run.close()
        if self.failures:
            raise refusal(" ".join([*self.failures, f"{len(self.runs) - len(self.failures)} other seeds finished."]))
        return self.result()

    def result(self) -> dict[str, Any]:
        """For several seeds: the group's folder, all evaluation returns, and each seed's own result in `runs`."""
        results = [run.result() for run in self.runs]
        if not self.group:
            return results[0]
        returns = [value for result in results for value in result["eval_returns"]]
        return {"run_dir": str(self.group.folder), "eval_returns": returns, "runs": results}
