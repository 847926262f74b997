"""The run"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import sys
import time
import uuid
from pathlib import Path
from statistics import fmean
from typing import Any

import filelock

from .checkpoints import load_state, save_checkpoint, write_json
from .errors import explaining, extra, require
from .fingerprints import device_name, load_same_agent, loose_numbers, script_hash, take_fingerprint
from .flags import as_flag, times_due
from .logs import Logger
from .makers import find_maker
from .playing import CONFIG_FORMAT, describe_spaces, info_means, open_run, require_fit
from .signals import Stop, as_typed

# What may change when a run goes on: these, and the flags of evaluation, torch and W&B.
FREE_FLAGS = {"total_timesteps", "run_dir", "checkpoint_frequency", "capture_video", "keep_best", "cuda", "compile"}
FREE_FLAGS |= {"log_info", "log_frequency", "track"}


class ScriptRun(contextlib.ExitStack):
    """A run in its folder. Nothing is written before `start`, so a refused run leaves nothing behind."""

    envs: Any = None
    stop: Any = None  # The runs of --num-seeds are given one to share. They leave the talking to their group.

    def __init__(self, script: Any, args: Any) -> None:
        super().__init__()
        self.script = script
        self.args = args
        name = re.sub(r"[^\w.-]", "_", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns() // 1000}")
        self.folder = Path(args.run_dir or f"runs/{name}")
        self.found = self.own_files()
        self.config: dict[str, Any] = {"id": uuid.uuid4().hex, "starts": []}
        self.result_step = self.result()["global_step"] if "result.json" in self.found else 0
        self.finished = self.result_step >= args.total_timesteps
        if self.found:
            saved, self.config = open_run(script, self.folder)
            require("best_of_run" not in self.config, f"{self.folder} holds an agent alone. Train on with --init-from.")
            for name, value in vars(saved).items():
                free = name in FREE_FLAGS or name.startswith(("eval_", "torch_", "wandb_"))
                if name in self.config.get("former_flags", ()) and value != getattr(args, name):
                    free = extra("migration", "A run of another version").changes_nothing(script, args, name, value)
                fault = f"{self.folder} has {as_flag(name)} {value}. Keep that with --resume, or use a new --run-dir."
                require(free or value == getattr(args, name), fault, name)
        if vars(args).get("compile") and not self.finished:
            extra("compiling", "--compile").require_compiler()
        self.progress: dict[str, Any] = {"global_step": 0, "returns": [], "event_sizes": {}}
        if not self.finished and (self.result_step or "checkpoint.npz" in self.found):
            self.progress = load_state(self.folder, "progress")
        self.first_step = self.step = self.saved_step = self.evaluated_step = self.progress["global_step"]

    def own_files(self) -> dict[str, int]:
        """When each was last changed, by name. Other writers of events end a name with their host."""
        patterns = "config.json", "checkpoint.npz", "result.json", "events.out.tfevents." + "[0-9]" * 19
        return {path.name: path.stat().st_mtime_ns for pattern in patterns for path in self.folder.glob(pattern)}

    def __enter__(self) -> Any:
        if self.finished:
            for name, value in self.config["args"].items():
                scores = name.startswith("eval_") and name != "eval_frequency"
                fault = f"{self.folder} is finished, and was scored with {as_flag(name)} {value}. Use --evaluate."
                require(not scores or getattr(self.args, name) in (value, None), fault, name)
            print(f"note: {self.folder} is finished, and its result stands. --evaluate plays it.", file=sys.stderr)
        return self

    def enter_context(self, context: Any) -> Any:
        if isinstance(context, self.script.Envs):  # The first that a loop enters are those that it trains on.
            self.envs = self.envs or context
        return super().enter_context(context)

    def take_folder(self, **details: Any) -> None:
        """Lock the folder, and record how the run is started."""
        with explaining(f"Can't write to {self.folder}, or another run is using it.", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            for own in (self.folder / name for name in (".", *self.found)):
                require(os.access(own, os.W_OK), f"Can't write to {own}: it is read-only. Use a writable copy.")
            self.enter_context(filelock.FileLock(self.folder / ".lock", blocking=False))
        require(self.own_files() == self.found, f"Another run has just used {self.folder}. Try again.")
        path = Path(self.script.__file__)
        start = {"global_step": self.first_step, "script_hash": script_hash(self.script)}
        if self.found and self.config["script_hash"] != start["script_hash"]:
            print(f"note: {path.name} differs from the script that last trained this run.", file=sys.stderr)
        # The modules that the env's and wrappers' flags name, with those of their submodules that are loaded.
        specs = self.args.env_id, *vars(self.args).get("env_wrappers", ())
        named = tuple(spec.partition(":")[0] + "." for spec in specs if ":" in spec)
        modules = [name for name in sorted(sys.modules) if f"{name}.".startswith(named)]
        files = {name: Path(getattr(sys.modules[name], "__file__", None) or "") for name in modules}
        hashes = {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items() if file.is_file()}
        libraries = {"numpy", "gymnasium", "torch", "jax", "flax", "optax", "envpool", "mujoco"} & sys.modules.keys()
        self.config |= details | {
            "format": CONFIG_FORMAT,
            "args": vars(self.args),
            "versions": {name: importlib.metadata.version(name) for name in libraries}
            | {"python": sys.version.split()[0]},
            "script": {"name": self.script.SCRIPT_NAME, "file": path.name},
            "script_hash": start["script_hash"],
            "module_hashes": hashes,
            "starts": [*self.config["starts"], start | {"module_hashes": hashes}],
        }
        write_json(self.folder / "config.json", self.config)

    def start(self, agent: Any, **parts: Any) -> Logger:
        """Restore the agent and any other parts that have `state` and `load`, and open the logs."""
        args = self.args
        self.agent = agent
        self.parts = {"agent": agent, **parts}
        self.at_first = dict(vars(agent))
        if args.save_model:
            loose_numbers(agent, agent.state(), self.at_first)
        require(not args.track or importlib.util.find_spec("wandb"), "--track needs: pip install wandb")
        if self.first_step:
            require_fit(self.folder, self.config, self.envs.spaces)
            load_same_agent(self.script, self.folder, self.config, agent)
            for name, part in parts.items():
                load_state(self.folder, name, part.load)
        elif args.init_from:
            extra("agents", "--init-from").inherit(self.script, args, agent)
        self.best = extra("best", "--keep-best").BestAgent(self) if args.keep_best else None
        self.alone = not self.stop
        self.stop = self.stop or self.enter_context(Stop())
        device = device_name(agent)
        self.take_folder(env_options=self.envs.options, spaces=describe_spaces(self.envs.spaces), device=device)
        if self.alone:
            print(f"Training on {device} from step {self.first_step}, in {self.folder}", file=sys.stderr)

        extended = 0 < self.first_step == self.result_step  # A finished run has a larger budget. Its curves stay whole.
        if not extended:
            self.cut_curves()
        logger = Logger(args, self.folder, self.config["id"], self.first_step, self.progress["returns"], self.alone)
        self.logger = self.enter_context(logger)
        self.evaluating = False
        self.next_save_time = time.monotonic() + 10
        self.mark(self.first_step)
        self.write_status("running")
        self.push(self.leave)
        if extended:  # Its last evaluation followed its checkpoint. Saving again keeps that on the curve.
            self.save()
        (self.folder / "result.json").unlink(missing_ok=True)
        if self.progress.get("evaluation_due") and args.eval_frequency and self.step < args.total_timesteps:
            self.evaluate()
        return logger

    def cut_curves(self) -> None:
        """Take the event files back to the checkpoint, because the later steps will be taken and logged again."""
        for path in (self.folder / name for name in self.found if name.startswith("events")):
            if path.name in self.progress["event_sizes"] and not path.is_symlink():
                os.truncate(path, min(path.stat().st_size, self.progress["event_sizes"][path.name]))
            else:  # TensorBoard doesn't read it under this name.
                path.replace(self.folder / f"set-aside-events{path.suffix}")

    def write_status(self, state: str, error: str | None = None) -> None:
        status = {"state": state, "global_step": self.step, "error": error}
        with contextlib.suppress(OSError):  # This only informs, so its failure mustn't hide what matters.
            write_json(self.folder / "run-status.json", status, durable=False)
        self.next_status_time = time.monotonic() + 1

    def mark(self, global_step: int) -> None:
        """Note how far the run and its logs have come. A checkpoint is of the latest mark."""
        self.step = global_step
        self.logged_bytes = self.logger.file.tell()
        self.logged_returns = list(self.logger.returns)

    def safe_point(self, global_step: int) -> None:
        """Call between iterations, where the state is whole. Saves and evaluates when due, and stops when asked to."""
        args = self.args
        by_steps = times_due(args.checkpoint_frequency, self.step, global_step)
        by_clock = args.checkpoint_frequency is None and time.monotonic() > self.next_save_time
        self.mark(global_step)
        if self.stop.signal:
            self.save()
            sys.exit(128 + self.stop.signal)
        if by_steps or by_clock:
            self.save()
        if time.monotonic() > self.next_status_time:
            self.write_status("running")
        if times_due(args.eval_frequency, self.evaluated_step, global_step) and global_step < args.total_timesteps:
            self.evaluate()

    def save(self) -> None:
        file = self.logger.file
        file.flush()
        if not self.args.save_model:
            return
        started = time.monotonic()
        os.fsync(file.fileno())
        sizes = {name: (self.folder / name).stat().st_size for name in self.own_files() if name.startswith("events")}
        progress = {
            "global_step": self.step,
            "returns": self.logged_returns,
            "event_sizes": sizes | {Path(file.name).name: self.logged_bytes},
            "evaluation_due": bool(times_due(self.args.eval_frequency, self.evaluated_step, self.step)),
        }
        states = {name: part.state() for name, part in self.parts.items()}
        progress["fingerprint"] = take_fingerprint(self.agent, states["agent"], self.at_first, self.envs.observations)
        save_checkpoint(self.folder, states | {"progress": progress})
        self.saved_step = self.step
        self.next_save_time = time.monotonic() + max(10, 50 * (time.monotonic() - started))  # At most 2% of the time.

    def evaluate(self, videos: Path | None = None) -> list[float]:
        started = time.perf_counter()
        self.evaluating = self.stop.at_once = True
        if self.stop.signal:
            sys.exit(128 + self.stop.signal)
        returns = self.script.evaluate(self.args, self.agent, videos) if self.args.eval_episodes else []
        if self.best:
            self.best.consider(self.agent, self.step, fmean(returns))
        self.evaluating = self.stop.at_once = False
        if returns:
            means = info_means(getattr(returns, "info", {}))
            self.logger.log({"eval/episodic_return": fmean(returns)} | means, self.step)
        self.logger.clock_time += time.perf_counter() - started  # charts/SPS is the speed of training alone.
        self.evaluated_step = self.step
        self.mark(self.step)
        return returns

    def finish(self, global_step: int) -> dict[str, Any]:
        self.evaluated_step = global_step  # The last evaluation stands for any other that is due.
        self.mark(global_step)
        self.save()
        if not self.agent.updates:
            print("note: The budget ended before the first update, so nothing was learned.", file=sys.stderr)
        self.envs.close()  # Some simulators allow only one instance.
        returns = self.evaluate(self.folder / "videos" if self.args.capture_video else None)
        result = {
            "global_step": global_step,
            "updates": self.agent.updates,
            "sps": self.logger.sps,
            "train_return": fmean(self.logger.returns) if self.logger.returns else None,
            "eval_returns": returns,
            "eval_cut": getattr(returns, "cut", 0),
            "eval_info": getattr(returns, "info", {}),
        }
        self.logger.close()
        write_json(self.folder / "result.json", result | (self.best.summary() if self.best else {}))
        return self.result()

    def result(self) -> dict[str, Any]:
        path = self.folder / "result.json"
        cure = "Delete it to have it written again." if "checkpoint.npz" in self.found else "Use a new --run-dir."
        with explaining(f"{path} is damaged. {cure}", ValueError, LookupError, TypeError):
            result = json.loads(path.read_bytes())
            return result | {"global_step": int(result["global_step"]), "run_dir": str(self.folder)}

    def leave(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Runs as the `with` block ends: saves if that is safe, records how the run ended, and says how to go on."""
        self.stop.at_once = False
        # After a fault in an env or an evaluation, the agent is as it was at the last safe point. After any other, it
        # may be in the middle of an update.
        intact = self.evaluating or self.envs.stepping
        if intact and self.step > self.saved_step and kind is not KeyboardInterrupt:
            self.save()
        # A signal to the whole group ends the env's own processes too. The env's error is then only the stop's echo.
        stopped = kind is KeyboardInterrupt or (self.stop.signal and (intact or kind is SystemExit))
        state = "stopped" if stopped else "failed" if error else "finished"
        self.write_status(state, f"{kind.__name__}: {error}" if state == "failed" else None)
        if self.alone and self.saved_step and (stopped or intact):
            words = [sys.executable, self.script.__file__, "--resume", str(self.folder)]
            if wrappers := vars(self.args).get("env_wrappers"):  # A function is called only if the user names it.
                words += ["--env-wrappers", *wrappers]
            if not isinstance(find_maker(self.args.env_id), type | None):
                words += ["--env-id", self.args.env_id]
            from_python = hasattr(self.args.env_id, "maker") and self.script.__name__ != "__main__"
            command = f"Train again with run_dir={str(self.folder)!r}" if from_python else as_typed(words)
            self.logger.bar.close()
            with contextlib.suppress(OSError):
                print(f"Saved at step {self.saved_step}. To go on:\n{command}", file=sys.stderr)
        if stopped and isinstance(error, Exception):
            sys.exit(128 + self.stop.signal)
