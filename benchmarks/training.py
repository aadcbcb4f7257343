"""Training throughput and accuracy of a recipe's members, beside a plain Lightning and torchvision script.

python -m benchmarks.training [RECIPE] [DATA]
"""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from lightning.pytorch import LightningModule, seed_everything
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms

from benchmarks.common import TrainingTimer, create_quiet_trainer, print_table
from nflkit import ImageData
from nflkit.config.recipe import Recipe
from nflkit.runs.precision import select_precision
from nflkit.runs.stage import Stage, create_example_batch
from nflkit.tasks.optimization import compute_warmup_cosine_factor

WORKER_COUNTS = {0, 1, torch.get_num_threads()}
TRIAL_STEP_COUNT = 20


class PlainImages(Dataset):
    """An array in memory, transformed one PIL image at a time, as torchvision's own data sets do."""

    def __init__(self, data: ImageData, split: str, size: int | None) -> None:
        self.pixels = data.datasets[split].images.permute(0, 2, 3, 1).squeeze(3).contiguous().numpy()
        self.labels = data.datasets[split].labels.tolist()
        input_size = data.input_shape[1]
        steps = []
        if split == "train":
            steps += [transforms.RandomCrop(input_size, input_size // 8), transforms.RandomHorizontalFlip()]
        steps += [transforms.Resize(size)] if size and size != input_size else []
        self.transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index]).convert("RGB")), self.labels[index]


class PlainClassifier(LightningModule):
    def __init__(self, settings: dict[str, Any], num_classes: int, fused: bool = False) -> None:
        super().__init__()
        self.lr = settings["lr"]
        self.fused = fused
        if settings["network"] == "googlenet":
            self.network = models.googlenet(num_classes=num_classes, aux_logits=False, init_weights=True)
        else:
            arguments = {"img_size": settings["image_size"], **settings["network_args"]}
            self.network = timm.create_model(settings["network"], num_classes=num_classes, **arguments)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test/accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), self.lr, weight_decay=0.05, fused=self.fused or None)
        factor = partial(
            compute_warmup_cosine_factor, total=self.trainer.estimated_stepping_batches, warmup=0.1
        )
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit_and_test(
    model: LightningModule, train_data: Any, test_data: Any, **options: Any
) -> tuple[float, float]:
    """Return the training duration in seconds and the test accuracy."""
    trainer = create_quiet_trainer(callbacks=[timer := TrainingTimer()], limit_val_batches=0, **options)
    trainer.fit(model, train_data)
    return timer.seconds, trainer.test(model, test_data, verbose=False)[0]["test/accuracy"]


def train_baseline(stage: Stage, data: ImageData, worker_count: int, **options: Any) -> tuple[float, float]:
    seed_everything(0, workers=True, verbose=False)
    settings = stage.config["model"]["init_args"]
    train_data, test_data = (
        PlainImages(data, split, settings.get("image_size")) for split in ("train", "test")
    )
    loader = DataLoader(
        train_data, data.batch_size, True, num_workers=worker_count, persistent_workers=worker_count > 0
    )
    return fit_and_test(
        PlainClassifier(settings, data.num_classes), loader, DataLoader(test_data, 256), **options
    )


def measure_stage(stage: Stage) -> list[object]:
    data = stage.build_data(Path())
    epoch_count = stage.config["trainer"]["max_epochs"]
    # The baseline uses the worker count that is fastest on this machine.
    run_trial = partial(train_baseline, stage, data, max_steps=TRIAL_STEP_COUNT, limit_test_batches=1)
    worker_count = min(WORKER_COUNTS, key=lambda count: run_trial(count)[0])
    baseline_seconds, baseline_accuracy = train_baseline(stage, data, worker_count, max_epochs=epoch_count)

    seed_everything(0, verbose=False)
    model, _ = stage.build_model(data, Path())
    device = create_quiet_trainer().strategy.root_device
    precision = select_precision(model, create_example_batch(data, data.batch_size), device)
    seconds, accuracy = fit_and_test(model, data, data, max_epochs=epoch_count, precision=precision)

    image_count = epoch_count * len(data.datasets["train"])
    return [
        stage.name,
        f"{image_count / baseline_seconds:,.0f} ({worker_count} workers)",
        f"{image_count / seconds:,.0f} ({precision})",
        f"{baseline_seconds / seconds:.2f}×",
        f"{baseline_accuracy:.1%}",
        f"{accuracy:.1%}",
    ]


def main(recipe: str = "googlenet_vit", path: str = "sample") -> None:
    stages = Recipe.read(recipe, {"data.path": path}).resolve_stages()
    rows = [measure_stage(Stage(name, config)) for name, config in stages.items() if name != "mix"]
    print_table(
        ["Network", "Plain, images/s", "nflkit, images/s", "Ratio", "Plain accuracy", "nflkit accuracy"], rows
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
