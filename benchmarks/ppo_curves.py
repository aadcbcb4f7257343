"""Learning curves of a PPO recipe with and without Effective Degree, and of stable-baselines3's PPO.

Finished runs in --out are reused.
"""

import argparse
import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

import nflkit
from benchmarks.common import print_table
from benchmarks.ppo import build_model_and_data, create_baseline_ppo
from nflkit.functional.effective_degree import Estimate
from nflkit.reports.events import EventLog
from nflkit.rl.episodes import collect_episode_returns
from nflkit.rl.spaces import build_space
from nflkit.utils.logging import configure_logging
from nflkit.utils.plotting import COLOR_PALETTE, add_legend, create_panels, render_png

COLUMNS = ("test/return", "test/return_standard_error", "test/training_levels_return", "ed/train/raw")


def run_baseline(
    recipe: str, overrides: dict[str, Any], rollout_count: int, seed: int, file: Path
) -> dict[str, Any]:
    if not file.is_file():
        model, data = build_model_and_data(recipe, overrides)
        baseline = create_baseline_ppo(model, data, seed)
        curve = []
        rollout_size = data.num_envs * data.rollout_steps

        def record_return(*_: Any) -> bool:
            if baseline.num_timesteps % rollout_size == 0 and baseline.ep_info_buffer:
                curve.append(
                    [
                        baseline.num_timesteps,
                        float(np.mean([episode["r"] for episode in baseline.ep_info_buffer])),
                    ]
                )
            return True

        baseline.learn(rollout_count * rollout_size, record_return)
        normalize_observations = baseline.get_vec_normalize_env().normalize_obs
        returns = collect_test_returns(
            lambda observations: baseline.predict(normalize_observations(observations))[0], data, seed
        )
        file.write_text(json.dumps({"curve": curve, "returns": returns}))
    return json.loads(file.read_text())


def collect_test_returns(policy: Any, data: Any, seed: int) -> list[float]:
    with closing(data.open_environments("test", data.num_envs, seed)) as environments:
        return collect_episode_returns(policy, environments, data.episodes["test"])


def run_nflkit(recipe: str, overrides: dict[str, Any], output_directory: Path) -> dict[str, Any]:
    results = nflkit.fit(recipe, output_directory, overrides).results["main"]
    curve = EventLog.read(output_directory / "main").curves["train/return"]
    return {"curve": list(curve.items()), "results": results}


def summarize_returns(returns: list[float]) -> dict[str, float]:
    estimate = Estimate.from_samples(torch.tensor(returns))
    return {"test/return": estimate.mean, "test/return_standard_error": estimate.standard_error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe")
    parser.add_argument("--rollouts", type=int, required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    configure_logging()
    recipe = arguments.recipe
    rollout_count = arguments.rollouts
    output_directory = arguments.out
    figure, [axes] = create_panels(size=(6, 3.6))
    rows = []
    for seed in range(arguments.seeds):
        overrides = {
            "seed_everything": seed,
            "trainer.max_epochs": rollout_count,
            "trainer.check_val_every_n_epoch": rollout_count // 4,
            "trainer.enable_progress_bar": False,
            "callbacks.monitor.every_n_epochs": rollout_count // 4,
            "data.test_episodes": 256,
        }
        runs = {
            "nflkit": run_nflkit(
                recipe, overrides | {"callbacks.ed": None}, output_directory / f"plain-{seed}"
            ),
            "nflkit with ED": run_nflkit(recipe, overrides, output_directory / f"ed-{seed}"),
            "stable-baselines3": run_baseline(
                recipe, overrides, rollout_count, seed, output_directory / f"sb3-{seed}.json"
            ),
        }
        for color, (name, run) in zip(COLOR_PALETTE, runs.items(), strict=False):
            axes.plot(*zip(*run["curve"], strict=True), color=color, lw=1.2, label=None if seed else name)
            results = run.get("results") or summarize_returns(run["returns"])
            rows.append([name, seed, *(f"{results[key]:.2f}" if key in results else "" for key in COLUMNS)])

    data = build_model_and_data(recipe, overrides)[1]
    actions = build_space(data.spaces["actions"])
    actions.seed(0)
    random_metrics = summarize_returns(
        collect_test_returns(lambda observations: np.array([actions.sample() for _ in observations]), data, 0)
    )
    rows.append(
        [
            "a random policy",
            "",
            *(f"{random_metrics[key]:.2f}" if key in random_metrics else "" for key in COLUMNS),
        ]
    )
    print_table(["", "Seed", *COLUMNS], rows)
    axes.axhline(random_metrics["test/return"], color="0.4", ls="--", lw=1, label="a random policy")
    axes.set(xlabel="environment steps", ylabel="return of the last 100 training episodes")
    add_legend(axes)
    (output_directory / "curves.png").write_bytes(render_png(figure))


if __name__ == "__main__":
    main()
