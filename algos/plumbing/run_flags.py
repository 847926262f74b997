"""The flags that the plumbing reads. They are written into the marked block of each script's `Args`."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import torch

from .flags import Positive


class GymnasiumFlags:
    env_backend: Literal["gymnasium", "gymnasium-async", "envpool", "vector"] = "gymnasium"  # What steps the envs
    env_wrappers: tuple[str, ...] = ()  # Innermost first, each as module:Name or 'module:Name={"key": 1}'
    obs_keys: tuple[str, ...] = ()  # The parts of a Dict observation that the agent sees (default: all)


class TensorFlags:
    env_backend: Literal["vector"] = "vector"  # The only back end of this script
    obs_keys: tuple[str, ...] = ()  # The actor's parts of a Dict observation (default: policy or actor, or else all)
    critic_obs_keys: tuple[str, ...] = ()  # The critic's (default: critic beside policy or actor, or else the actor's)
    encoder: Literal["auto", "mlp"] = "auto"  # This script has no convolutions: mlp flattens an image, auto refuses it
    action_mask: bool = True  # Refuse an env that offers a mask, which this script can't obey


class ImageFlags:
    image_layout: tuple[str, ...] = ()  # Images' axes, as hwc, chw or KEY=fhw. KEY=flat is no image (default: guess)
    image_scale: Literal["measured", "bounds"] = "measured"  # Pixels are scaled by what the env shows, or declares


class AtariFlags:
    env_backend: Literal["envpool"] = "envpool"  # The only back end of this script


class XlaFlags:
    env_backend: Literal["envpool"] = "envpool"  # The only back end of this script
    encoder: Literal["auto", "mlp"] = "auto"  # This script has no convolutions: mlp flattens an image, auto refuses it
    action_mask: bool = True  # Refuse an env that offers a mask, which this script can't obey


class PureFlags:
    env_backend: Literal["gymnax", "playground"] = "gymnax"  # Whose envs, or whose interface your own class has
    obs_keys: tuple[str, ...] = ()  # The parts of a dict observation that the agent sees (default: all)
    num_seeds: Positive[int] = 1  # Train this many seeds at once, from --seed on, each in a folder of its own
    action_mask: bool = True  # Refuse an env that offers a mask, which this script can't obey


class TeamFlags:
    obs_keys: tuple[str, ...] = ()  # The parts of a Dict observation that an agent sees (default: all)
    action_mask: bool = True  # If the env says which actions are legal, take only those


class RunFlags:
    env_kwargs: str = "{}"  # JSON passed to the env, such as '{"max_episode_steps": 200}'
    seed: int = 1  # Every random stream derives from this
    exp_name: str = Path(__file__).stem  # Part of the default folder's name
    run_dir: str | None = None  # The run's folder (default: a new one in runs/). A run in it goes on
    init_from: str | None = None  # Start from the weights and normalisers of the run in this folder
    save_model: bool = True  # Write checkpoints
    checkpoint_frequency: int | None = None  # Transitions between saves (default: by the clock); 0 for none midway
    eval_episodes: int = 10  # Episodes in an evaluation; 0 for none
    eval_frequency: int = 0  # Transitions between evaluations; 0 for the last one only
    eval_max_steps: Positive[int | None] = None  # Cut an evaluation episode here (default: the env's limit, or 1e5)
    eval_env_kwargs: str = "{}"  # JSON laid over --env-kwargs in evaluation, as for levels that training never saw
    eval_stochastic: bool = False  # Evaluate with the policy's own sampling, as at the end of training
    keep_best: bool = False  # Keep the agent of the best evaluation, in the run's best/
    capture_video: bool = False  # Film the last evaluation into the run's videos/
    log_info: tuple[str, ...] = ()  # Keys of the step info to log for each episode
    track: bool = False  # Log to Weights & Biases too
    wandb_project_name: str = "plainrl"  # The W&B project
    wandb_entity: str | None = None  # The W&B user or team


class TorchFlags:
    cuda: bool = True  # Use a GPU if there is one
    compile: bool = False  # Compile the update, with CUDA graphs on a GPU
    torch_deterministic: bool = True  # Keep cuDNN to its repeatable routines


class TorchThreadFlags:
    torch_threads: Positive[int | None] = None  # CPU threads (default: more for a larger update)


class TorchTensorFlags:
    torch_threads: Positive[int] = torch.get_num_threads()  # CPU threads. Batches this large gain from every core


class TorchAtariFlags:
    torch_threads: Positive[int] = torch.get_num_threads()  # CPU threads. Convolutions gain from every core
    torch_bfloat16: bool = False  # Multiply in bfloat16 below the heads. Fast only on hardware that has it
