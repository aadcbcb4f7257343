"""The regime of reinforcement learning."""

from benchmarks.common import create_quiet_trainer
from benchmarks.ppo import build_model_and_data
from benchmarks.regimes.problem import Problem, Source


def create_ppo(source: Source) -> Problem:
    """PPO on CartPole, stopped before the return saturates. Each evaluation plays new episodes."""
    model, data = build_model_and_data("ppo_cartpole", {})

    def compute_return() -> float:
        return create_quiet_trainer(accelerator="cpu").test(model, data, verbose=False)[0]["test/return"]

    return Problem(model, data, 8, compute_return)
