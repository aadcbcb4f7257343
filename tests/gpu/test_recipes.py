"""Each bundled recipe, briefly, on the GPU and without downloads."""

import math
from importlib.util import find_spec
from pathlib import Path

import pytest

import nflkit
from tests.helpers.glue import GLUE_FORMATS, write_glue_directory
from tests.helpers.tiny_models import save_bert, save_clip

RECIPE_DIRECTORY = Path(__file__).parents[2] / "recipes"
OVERRIDES = {
    "ed_vit": {"trainer.max_epochs": 2},
    "ed_vs_gap": {"trainer.max_epochs": 2, "model.weight_decay": 0, "data.batch_size": 128},
    "googlenet_swin": {"stages.googlenet.trainer.max_epochs": 2, "stages.swin.trainer.max_epochs": 2},
    "googlenet_vit": {"stages.googlenet.trainer.max_epochs": 2, "stages.vit.trainer.max_epochs": 2},
    "grokking": {"trainer.max_epochs": 50},
    "ppo_cartpole": {"trainer.max_epochs": 3, "data.test_episodes": 4},
    "ppo_procgen": {"trainer.max_epochs": 3, "data.test_episodes": 4},
    "sample_size": {"sweep.data.train_size": [100, 300], "trainer.max_steps": 60},
    "select": {"trainer.max_epochs": 2, "model.lr": 3e-3},
}
# The certification recipes are in test_certification.py.
SEPARATELY_TESTED = {"bert_glue", "certify_images", "certify_table", "clip_finetune"}


def test_every_recipe_is_covered():
    assert {path.stem for path in RECIPE_DIRECTORY.glob("*.yaml")} == OVERRIDES.keys() | SEPARATELY_TESTED


def assert_recipe_finishes(name, overrides):
    run = nflkit.fit(name, "run", overrides | {"trainer.accelerator": "cuda", "trainer.devices": 1})
    trials = run.summary.get("trials", [])
    assert all(trial["state"] != "failed" for trial in trials)
    values = [value for metrics in run.results.values() for value in metrics.values()]
    assert trials or values
    assert all(map(math.isfinite, values))


@pytest.mark.parametrize("name", OVERRIDES)
def test_recipe_finishes_with_finite_metrics(name):
    if name == "ppo_procgen" and not find_spec("envpool"):
        pytest.skip("envpool is not installed")
    assert_recipe_finishes(name, OVERRIDES[name])


def test_text_recipe_finishes_with_finite_metrics():
    assert_recipe_finishes(
        "bert_glue",
        {
            "data.path": write_glue_directory(*GLUE_FORMATS["RTE"][:2]),
            "model.network": save_bert(Path("bert")),
        },
    )


def test_clip_recipe_finishes_with_finite_metrics():
    weights = save_clip(Path("clip"))
    overrides = {"model.network": "tiny", "model.pretrained": weights, "data.image_size": 16}
    assert_recipe_finishes("clip_finetune", overrides)
