"""Environment steps per second of `nflkit.PPO` and of stable-baselines3's, with one recipe's settings."""

import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import stable_baselines3
from lightning.pytorch import seed_everything
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecMonitor, VecNormalize

from benchmarks.common import create_quiet_trainer, print_table
from nflkit import PPO, EDRegularizer, ProcgenData
from nflkit.config.recipe import Recipe
from nflkit.rl.impala import Impala
from nflkit.runs.stage import Stage


def build_model_and_data(recipe: str, overrides: dict[str, Any]) -> tuple[Any, Any]:
    stage = Stage("main", Recipe.read(recipe, overrides).resolve_stages()["main"])
    data = stage.build_data(Path())
    return stage.build_model(data, Path())[0], data


def create_baseline_ppo(model: PPO, data: Any, seed: int) -> stable_baselines3.PPO:
    """Create a stable-baselines3 PPO with the network, environments and hyperparameters of `model`."""
    hyperparameters = model.hparams
    if has_images := isinstance(data, ProcgenData):
        environments: Any = VecMonitor(data.open_environments("train", data.num_envs, seed))
    else:
        environments = make_vec_env(data.env, data.num_envs, seed)
    baseline = stable_baselines3.PPO(
        "MlpPolicy",
        VecNormalize(environments, norm_obs=not has_images, gamma=hyperparameters["gamma"]),
        learning_rate=lambda remaining_fraction: (
            hyperparameters["lr"] * (remaining_fraction if hyperparameters["anneal"] else 1)
        ),
        n_steps=data.rollout_steps,
        batch_size=data.batch_size,
        n_epochs=data.passes,
        gamma=hyperparameters["gamma"],
        gae_lambda=hyperparameters["gae_lambda"],
        clip_range=hyperparameters["clip_range"],
        clip_range_vf=hyperparameters["value_clip"],
        ent_coef=hyperparameters["entropy_weight"],
        vf_coef=hyperparameters["value_weight"],
        policy_kwargs={"features_extractor_class": Impala, "net_arch": []} if has_images else {},
        seed=seed,
        device="auto" if has_images else "cpu",
    )
    if has_images:
        baseline.policy.features_extractor.reset_parameters()
    return baseline


def measure_recipe(recipe: str, overrides: dict[str, Any], rollout_count: int) -> list[str]:
    rates = []
    for callbacks in [[], [EDRegularizer(0.01, num_paths=0.0625, start=0)]]:
        seed_everything(0, verbose=False)
        model, data = build_model_and_data(recipe, overrides | {"data.val_episodes": 0})
        accelerator = "auto" if isinstance(data, ProcgenData) else "cpu"
        trainer = create_quiet_trainer(max_epochs=rollout_count, accelerator=accelerator, callbacks=callbacks)
        start_time = time.perf_counter()
        trainer.fit(model, data)
        rates.append(model.environment_steps / (time.perf_counter() - start_time))
    baseline = create_baseline_ppo(model, data, 0)
    start_time = time.perf_counter()
    baseline.learn(rollout_count * data.num_envs * data.rollout_steps)
    baseline_rate = baseline.num_timesteps / (time.perf_counter() - start_time)
    return [
        f"{baseline_rate:,.0f}",
        f"{rates[0]:,.0f}",
        f"{rates[0] / baseline_rate:.2f}×",
        f"{rates[1]:,.0f}",
    ]


def main() -> None:
    jobs: dict[str, tuple[str, dict[str, Any], int]] = {
        "CartPole": ("ppo_cartpole", {}, 15),
        "Pendulum": ("ppo_cartpole", {"data.env": "Pendulum-v1", "data.batch_size": 64}, 4),
    }
    if find_spec("envpool"):
        # One minibatch of the paper's size, where the paper has eight to a rollout.
        jobs["Procgen, the paper's batch of 2,048"] = ("paper/ppo_fruitbot", {"data.rollout_steps": 32}, 1)
        jobs["Procgen, batch 256"] = ("ppo_procgen", {}, 4)
    header = ["Steps per second", "stable-baselines3", "nflkit", "Ratio", "nflkit with ED"]
    print_table(header, [[name, *measure_recipe(*job)] for name, job in jobs.items()])


if __name__ == "__main__":
    main()
