import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Checkpoint

from nflkit import EDRegularizer, InputError, SubspaceCompression
from nflkit.compression.codec import read_message
from tests.helpers import create_quiet_trainer
from tests.helpers.mlp_modules import create_float16_options, create_mlp_loader
from tests.helpers.reference_subspace import SUBSPACE_DIM, TiedModule, assert_coordinates_match_reference


class ManualTiedModule(TiedModule):
    automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


@pytest.mark.parametrize("projector", ["kronecker", "kronecker_film", "dense", "sparse", "identity"])
def test_coordinates_match_reference_for_each_projector(projector):
    assert_coordinates_match_reference(projector)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        (lambda: {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}, 1e-5),
        (lambda: {"precision": "bf16-mixed"}, 1e-3),
        (create_float16_options, 2e-4),
    ],
    ids=["accumulation and clipping", "bfloat16", "float16"],
)
def test_coordinates_match_reference_for_each_trainer_setting(options, tolerance):
    assert_coordinates_match_reference(options=options, tolerance=tolerance)


def test_coordinates_match_reference_with_manual_adamw():
    assert_coordinates_match_reference(optimizer=torch.optim.AdamW, cls=ManualTiedModule, tolerance=1e-4)


def train_compressed(*extra_callbacks, epochs=6, ckpt_path=None, **options):
    module = TiedModule(torch.optim.Adam)
    compression = SubspaceCompression(**{"dim": SUBSPACE_DIM} | options)
    trainer = create_quiet_trainer(
        max_epochs=epochs,
        callbacks=[compression, *extra_callbacks],
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in extra_callbacks),
    )
    trainer.fit(module, create_mlp_loader(), ckpt_path=ckpt_path)
    return module, compression


@pytest.mark.parametrize("grid", ["learned", "uniform"])
def test_final_weights_equal_decoded_message(grid):
    module, compression = train_compressed(EDRegularizer(0.8), grid=grid, levels=4)
    message = read_message(compression.message, {})
    initial_module = TiedModule()
    assert len(message.coordinates.levels) <= 4
    decoded = message.decode_weights(
        {name: p for name, p in initial_module.named_parameters() if p.requires_grad}
    )
    torch.testing.assert_close(
        dict(module.named_parameters()), dict(initial_module.named_parameters()) | decoded, atol=0, rtol=0
    )
    assert module.net[4].weight is module.net[2].weight
    assert not torch.equal(module.net[2].weight, initial_module.net[2].weight)


def test_quantized_phase_trains_limited_number_of_levels():
    distinct_offsets = []

    class RecordOffsets(Callback):
        def on_train_batch_end(self, trainer, module, *args):
            distinct_offsets.append(
                (module.net[2].weight - TiedModule().net[2].weight).detach().round(decimals=5).unique()
            )

    train_compressed(RecordOffsets(), dim=None, projector="identity", levels=3, quantized_share=0.5)
    assert len(distinct_offsets[11]) > 30 and all(len(values) <= 3 for values in distinct_offsets[12:])
    assert not torch.equal(distinct_offsets[12], distinct_offsets[-1])


def test_rate_penalty_shortens_message():
    options = {"dim": None, "projector": "identity", "grid": "uniform", "step": 0.2, "epochs": 12}
    unpenalized_size, penalized_size = (
        len(train_compressed(rate=rate, **options)[1].message) for rate in (0, 1)
    )
    assert penalized_size < 0.7 * unpenalized_size


@pytest.mark.parametrize("epoch", [1, 4, 5])
def test_resumed_run_produces_same_message(epoch):
    class SaveAtEpoch(Checkpoint):
        def on_train_epoch_end(self, trainer, pl_module):
            if trainer.current_epoch == epoch:
                trainer.save_checkpoint("middle.ckpt")

    expected = train_compressed(SaveAtEpoch())[1].message
    assert train_compressed(ckpt_path="middle.ckpt")[1].message == expected
    with pytest.raises(InputError, match="other parameters, dim"):
        train_compressed(ckpt_path="middle.ckpt", seed=1)


def test_lbfgs_is_rejected():
    class LBFGSModule(TiedModule):
        def configure_optimizers(self):
            return torch.optim.LBFGS(self.parameters())

    with pytest.raises(InputError, match="not LBFGS"):
        create_quiet_trainer(max_epochs=1, callbacks=[SubspaceCompression(5)]).fit(
            LBFGSModule(), create_mlp_loader()
        )


def test_unbounded_training_is_rejected():
    with pytest.raises(InputError, match="when training ends"):
        train_compressed(epochs=-1)


def test_missing_dim_is_rejected():
    with pytest.raises(InputError, match="dim: must be"):
        SubspaceCompression()
