from pathlib import Path

import pytest


@pytest.mark.parametrize("entry", ["null", "{trainer: {max_epochs: 1}}"])
def test_unknown_inherited_stage_is_rejected(run_cli, entry):
    Path("child.yaml").write_text(f"extends: googlenet_vit\nstages: {{vitt: {entry}}}")
    assert "Did you mean 'vit'" in run_cli("fit", "child.yaml", status=2).err


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("trainer:", "trainr:", ["trainr: unknown key", "'trainer'"]),
        ("max_epochs", "max_epoch", ["trainer.max_epoch: unknown key", "'max_epochs'"]),
        ("max_epochs: 2", "max_epochs: many", ["trainer.max_epochs: cannot use 'many'", "int"]),
        ("max_epochs: 2", "max_epochs: 2\n  max_epochs: 3", ["line 7", "duplicate key"]),
        ("  max_epochs", "\tmax_epochs", ["line 6", "not tabs"]),
        ("batch_size: 8}", "batch_size: 8", ["line 4", "not valid YAML"]),
        ("batch_size: 8", "batch_size: 0", ["data.init_args.batch_size: must be at least 1"]),
        ("batch_size: 8", "augment: [flop]", ["data.init_args.augment", "'flip'"]),
        ("path: colours", "path: colors", ["data.init_args.path", "Did you mean 'colours'"]),
        ("lr: 3e-2", "optimizer: adam", ["model.init_args.optimizer", "'adamw'"]),
        ("    lr: 3e-2", "  lr: 3e-2", ["model.lr: unknown key", "under init_args"]),
        ("nflkit.Classifier", "nflkit.Clasifier", ["model.class_path", "'Classifier'"]),
        ("nflkit.Classifier", "Classifier", ["model.class_path", "'nflkit.Classifier'"]),
        (
            "nflkit.Classifier",
            "absent_extra.Model",
            ["model.class_path", "'absent_extra', which is not installed"],
        ),
        ("nflkit.ImageData", "nflkit.Classifier", ["data.class_path", "not a LightningDataModule"]),
        ("width: 8", "widht: 8", ["stages.large.model.init_args.network.init_args.widht", "'width'"]),
        ("width: 8", "num_classes: 2", ["stages.large.model", "for 3 classes"]),
        ("image_size: 12", "image_size: 2", ["stages.large.model", "fails on inputs of 3×8×8"]),
        ("${run}/large", "${run}/larg", ["stages.mix.model.init_args.members.large", "Did you mean 'large'"]),
        ("batch_size: 8", "val_fraction: 0", ["data.init_args.val_fraction", "no validation data"]),
        (
            "  small: {}",
            "  small: {data: {init_args: {val_fraction: 0}}}",
            ["members.small", "may have trained on"],
        ),
        ("lr: 3e-2", "lr:", ["model.init_args.lr: needs a value"]),
        ("batch_size: 8", "augment: flip", ["as in [flip]"]),
        ("accelerator: cpu", "accelerator: abacus", ["trainer", "abacus"]),
        ("  small: {}", "  ../small: {}", ["name a stage with letters"]),
        ("callbacks: null", "callbacks: [a]", ["stages.mix.callbacks", "mapping"]),
        ("data:", "extends: staged.yaml\ndata:", ["extends", "extending itself"]),
        ("data:", "extends: googlenet_vti\ndata:", ["extends", "'googlenet_vit'"]),
        ("data:", "loop: &a [*a]\ndata:", ["limited to"]),
    ],
)
def test_invalid_recipe_is_rejected_before_training(run_cli, staged_recipe, old, new, expected):
    staged_recipe.write_text(staged_recipe.read_text().replace(old, new, 1))
    message = run_cli("fit", "staged.yaml", status=2).err
    assert message.startswith("nflkit: staged.yaml")
    assert message.count("\n") == 1
    assert all(part in message for part in expected), message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--model.lrr=1", "--model.init_args.lrr: unknown key. Did you mean 'lr'"),
        ("--trainer.max_epochs=1.5", "--trainer.max_epochs: cannot use 1.5"),
        ("--stages.lage.model.lr=1", "Did you mean 'large'"),
        ("--callbacks.nope=null", "there is no callback 'nope'"),
        ("--outt=x", "Did you mean 'out'"),
        ("--data.path=2024", "'2024' is neither a directory nor a known dataset"),
        ("--trainer.max_epochs", "needs a value"),
    ],
)
def test_invalid_flag_is_rejected(run_cli, staged_recipe, flag, expected):
    assert expected in run_cli("fit", staged_recipe, flag, status=2).err


def test_error_in_parent_recipe_names_parent_file(run_cli, recipe):
    recipe.write_text(recipe.read_text().replace("max_epochs", "epochs"))
    Path("child.yaml").write_text("extends: tiny.yaml")
    assert "tiny.yaml: trainer.epochs" in run_cli("recipes", "check", "child.yaml", status=2).err
