import pytest
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback

from nflkit import InputError, SubspaceCompression
from tests.helpers import create_quiet_trainer
from tests.helpers.mlp_modules import MLPModule, create_mlp_loader, fit_module


def test_subspace_rejects_unfreezing_during_fit():
    module = MLPModule()
    module.net[0].requires_grad_(False)
    unfreeze = LambdaCallback(on_train_epoch_end=lambda _, module: module.requires_grad_(True))
    with pytest.raises(InputError, match=r"requires_grad changed for .*net\.0\.weight"):
        fit_module(module, [SubspaceCompression(20), unfreeze])


def test_quantized_share_counts_steps_of_accumulation_schedule():
    compression = SubspaceCompression(20, quantized_share=0.5)
    flags = []
    record = LambdaCallback(
        on_before_optimizer_step=lambda *_: flags.append(compression.coordinates.levels is not None)
    )
    fit_module(MLPModule(), [compression, GradientAccumulationScheduler({1: 2}), record], max_epochs=3)
    assert flags == [False] * 4 + [True] * 4


def test_checkpoint_saved_after_fit_resumes():
    fit_module(MLPModule(), [SubspaceCompression(20)]).save_checkpoint("final.ckpt")
    trainer = create_quiet_trainer(max_epochs=3, callbacks=[SubspaceCompression(20)])
    trainer.fit(MLPModule(), create_mlp_loader(), ckpt_path="final.ckpt")
    assert trainer.global_step == 12
