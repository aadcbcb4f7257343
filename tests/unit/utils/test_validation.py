import pytest
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel

from nflkit.exceptions import MissingDependencyError, SettingError
from nflkit.utils.validation import convert_lightning_errors, import_extra


def create_trainer(**arguments):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "limit_train_batches": 2,
        "limit_val_batches": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**defaults | arguments)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"accelerator": "abacus"}, "abacus"),
        ({"precision": "12"}, "Precision '12' is invalid"),
        ({"devices": 0}, "devices"),
        ({"max_epochs": -5}, "max_epochs"),
        ({"val_check_interval": 1000}, "val_check_interval"),
        ({"callbacks": [EarlyStopping("absent")]}, "absent"),
        ({"callbacks": [ModelCheckpoint()]}, "enable_checkpointing"),
    ],
)
def test_lightning_configuration_error_is_converted(arguments, expected):
    with pytest.raises(SettingError, match=f"^trainer: .*{expected}"), convert_lightning_errors("trainer"):
        create_trainer(**arguments).fit(BoringModel())


class InvalidLogger(Callback):
    def on_train_batch_end(self, trainer, pl_module, *_):
        pl_module.log("name", "not a number")


class StateCorruptor(Callback):
    def on_train_start(self, trainer, pl_module):
        trainer.fit_loop.epoch_progress = None


@pytest.mark.parametrize(
    ("callback", "error_type"), [(InvalidLogger(), ValueError), (StateCorruptor(), AttributeError)]
)
def test_bug_inside_lightning_keeps_its_traceback(callback, error_type):
    with pytest.raises(error_type) as raised, convert_lightning_errors("trainer"):
        create_trainer(callbacks=[callback]).fit(BoringModel())
    assert raised.type is error_type
    assert "lightning" in raised.traceback[-1].path.parts


def test_unvalidated_failure_in_lightning_constructor_is_not_converted():
    with pytest.raises(TypeError) as raised, convert_lightning_errors("init_args"):
        EarlyStopping("loss", min_delta=None)
    assert "lightning" in raised.traceback[-1].path.parts


def test_missing_extra_is_named():
    with pytest.raises(MissingDependencyError, match=r"absent_module.*'\.\[text\]'"):
        import_extra("absent_module", "text")
