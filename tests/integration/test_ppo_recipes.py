import io
import json
from pathlib import Path

import pytest
from PIL import Image

import nflkit
from tests.helpers import load_events
from tests.helpers.environments import requires_envpool


def test_cartpole_recipe_logs_progress_by_environment_step(run_cli):
    run_cli("fit", "ppo_cartpole", "--out=run", "--trainer.max_epochs=10", "--data.test_episodes=16")
    metrics = json.loads(Path("run/result.json").read_text())["stages"]["main"]
    assert metrics["test/return"] > 100  # a random policy returns 22
    events = load_events("run/main")
    steps = nflkit.load("run").environment_steps
    names = "return entropy kl clip_fraction explained_variance steps_per_second"
    for tag in [*(f"train/{name}" for name in names.split()), "val/return", "ed/train/raw"]:
        assert events.Scalars(tag)[-1].step == steps > 38_000
    assert 38_000 < events.Scalars("penalty/ed")[-1].step <= steps
    assert Image.open(io.BytesIO(events.Images("test/clip")[0].encoded_image_string)).n_frames > 10


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--data.env=CartPol-v1", "Did you mean: `CartPole`"),
        ("--data.batch_size=100", "must divide num_envs * rollout_steps = 4,096, got 100"),
        ("--model.policy=impala", "requires uint8 image observations, got Box"),
        ("--trainer.accumulate_grad_batches=2", "got 2. Increase data.batch_size"),
    ],
)
def test_invalid_setting_is_named_in_error(run_cli, flag, message):
    assert message in run_cli("fit", "ppo_cartpole", flag, status=2).err


@requires_envpool
def test_procgen_recipe_evaluates_unseen_levels():
    data_options = {"num_envs": 4, "rollout_steps": 16, "batch_size": 64, "passes": 1, "test_episodes": 2}
    overrides = {f"data.{key}": value for key, value in data_options.items()}
    run = nflkit.fit("ppo_procgen", "run", overrides | {"trainer.max_epochs": 1})
    results = run.results["main"]
    assert results["test/gap"] == pytest.approx(
        results["test/training_levels_return"] - results["test/return"]
    )
    assert results["test/environment_steps"] == 64 and results["ed/train/raw"] > 0
    assert load_events("run/main").Scalars("train/kl")[0].value < 0.01
    assert "test/clip" in load_events("run/main").Tags()["images"]
