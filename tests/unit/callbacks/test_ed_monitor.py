import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import TensorBoardLogger
from torchmetrics import SumMetric

import nflkit
from nflkit import EDMonitor, EDRegularizer
from tests.helpers import create_quiet_trainer, load_events
from tests.helpers.mlp_modules import (
    ManualMLPModule,
    MLPModule,
    assert_same_weights,
    create_mlp_loader,
    train_mlp,
)
from tests.helpers.module_styles import HuggingFace, train_style


class ValidatingModule(MLPModule):
    def validation_step(self, batch):
        pass


def test_monitor_logs_degree_and_figures_of_fixed_paths():
    module = ValidatingModule(lr=0.0)
    values = []
    module.net[1].eval()
    pair = create_mlp_loader(2)
    record = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: values.append(trainer.callback_metrics["ed/train/raw"])
    )
    logger = TensorBoardLogger(".", name="", version="")
    trainer = create_quiet_trainer(max_epochs=3, logger=logger, callbacks=[EDMonitor(8, 20, 9), record])
    trainer.fit(module, create_mlp_loader(), pair)

    start, end = next(iter(pair))[0].chunk(2)
    for name in ("raw", "normalized"):
        expected = nflkit.effective_degree(
            lambda x: module.net.eval()(x).softmax(1), start, end, 20, 9, name != "raw"
        )
        assert trainer.callback_metrics[f"ed/val/{name}"].item() == pytest.approx(expected.item(), rel=1e-3)
    assert values[0] == values[1] == values[2]
    assert set(load_events(".").Tags()["images"]) == {"ed/spectrum", "ed/train/slices", "ed/val/slices"}


def test_monitor_measures_token_model_without_updating_user_metrics():
    class CountingModule(HuggingFace):
        def build_layers(self):
            super().build_layers()
            self.example_counter = SumMetric()

        def compute_loss(self, batch):
            loss = super().compute_loss(batch)
            self.example_counter(len(batch["labels"]))
            return loss

    modules = []
    train_style(
        CountingModule,
        callbacks=[EDMonitor(), EDRegularizer()],
        wrap=lambda module: modules.append(module) or module,
    )
    assert modules[0].example_counter.compute() == 2 * 24
    assert modules[0].trainer.callback_metrics["ed/train/raw"] > 0


def test_monitor_skips_validation_batches_with_different_structure():
    class MappingBatchModule(ValidatingModule):
        def compute_loss(self, batch):
            return super().compute_loss(batch["labelled"])

    trainer = create_quiet_trainer(max_epochs=1, callbacks=[EDMonitor()])
    with pytest.warns(UserWarning, match="skips the validation set"):
        trainer.fit(
            MappingBatchModule(),
            {"other": create_mlp_loader(16), "labelled": create_mlp_loader()},
            create_mlp_loader(),
        )
    assert trainer.callback_metrics["ed/train/raw"] > 0


def test_monitor_adds_no_update_under_manual_optimization():
    assert_same_weights(train_mlp(EDMonitor(), cls=ManualMLPModule), train_mlp(cls=ManualMLPModule))


def test_monitor_rejects_max_degree_of_zero():
    with pytest.raises(nflkit.InputError, match="max_degree: must be from 1 to 31 for num_nodes=32, got 0"):
        EDMonitor(max_degree=0)
