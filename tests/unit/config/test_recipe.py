from pathlib import Path

from nflkit.config.recipe import Recipe


def get_learning_rates(stages):
    return {name: config["model"]["init_args"].get("lr") for name, config in stages.items()}


def test_precedence_is_flag_then_stage_then_top_level():
    stages = Recipe.read(
        "googlenet_vit", {"trainer.max_epochs": 3, "stages.vit.model.lr": 0.5}
    ).resolve_stages()
    assert [config["trainer"] for config in stages.values()] == [{"precision": "auto", "max_epochs": 3}] * 3
    assert get_learning_rates(stages) == {"googlenet": 0.002, "vit": 0.5, "mix": None}


def test_top_level_flag_applies_to_stages_that_accept_it():
    stages = Recipe.read(
        "googlenet_vit", {"model.warmup": 0.5, "callbacks.timer": "lightning.pytorch.callbacks.Timer"}
    ).resolve_stages()
    assert ["warmup" in config["model"]["init_args"] for config in stages.values()] == [True, True, False]
    assert [list(config["callbacks"]) for config in stages.values()] == [["timer"], ["timer"], []]


def test_replacement_stage_keeps_inherited_order():
    assert list(Recipe.read("googlenet_swin").resolve_stages()) == ["googlenet", "swin", "mix"]


def test_precedence_is_child_stage_then_child_top_level_then_inherited_stage():
    Path("child.yaml").write_text(
        "extends: googlenet_vit\nmodel: {init_args: {warmup: 0.5}}\ntrainer: {max_epochs: 50}\n"
        "stages: {vit: {trainer: {max_epochs: 7}}}"
    )
    stages = Recipe.read("child.yaml").resolve_stages().values()
    assert [config["trainer"]["max_epochs"] for config in stages] == [50, 7, 50]
    assert [config["model"]["init_args"].get("warmup") for config in stages] == [0.5, 0.5, None]


def test_overrides_modify_or_remove_callbacks(recipe):
    Path("child.yaml").write_text(
        "extends: tiny.yaml\ncallbacks:\n"
        "  first: {class_path: tests.helpers.KillOnce, init_args: {epoch: 1}}\n"
        "  second: lightning.pytorch.callbacks.Timer\n"
    )
    [config] = (
        Recipe.read("child.yaml", {"callbacks.first.epoch": 7, "callbacks.second": None})
        .resolve_stages()
        .values()
    )
    assert config["callbacks"] == {
        "first": {"class_path": "tests.helpers.KillOnce", "init_args": {"epoch": 7}}
    }
    assert config["model"]["init_args"]["lr"] == 0.03
