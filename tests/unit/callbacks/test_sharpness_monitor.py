import pytest
import torch

import nflkit
from nflkit.functional.sharpness import compute_sharpness
from tests.helpers import create_quiet_trainer


def test_monitor_measures_unaugmented_training_set(image_directory):
    data = nflkit.ImageData(image_directory, batch_size=100, augment=["crop"], val_fraction=0, train_size=32)
    model = nflkit.Classifier("convnet", 3, data.input_shape)
    trainer = create_quiet_trainer(max_epochs=2, callbacks=[nflkit.SharpnessMonitor()])
    trainer.fit(model, data)
    images = data.datasets["train"].images / 255
    labels = data.datasets["train"].labels

    def compute_loss():
        return torch.nn.functional.cross_entropy(model.eval()(images), labels)

    metrics = trainer.callback_metrics
    assert metrics["fitted/loss"].item() == pytest.approx(compute_loss().item(), rel=1e-4)
    expected = compute_sharpness(compute_loss, list(model.parameters()), 0.05)
    assert metrics["complexity/sharpness"].item() == pytest.approx(expected.item(), rel=1e-2)
