"""Examples per second of the CLIP and text tasks, beside plain open_clip and transformers loops.

python -m benchmarks.finetuning clip
python -m benchmarks.finetuning rte mrpc cola    # names, or directories
"""

import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import open_clip
import torch
import transformers
from lightning.pytorch import LightningDataModule, LightningModule
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import nflkit
from benchmarks.common import TrainingTimer, create_quiet_trainer, print_table

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
SCALE = 1 if DEVICE.type == "cpu" else 8
CLIP_NETWORK = "ViT-B-32-quickgelu"
CLIP_WEIGHTS = "openai"
CLIP_IMAGE_SIZE = 224
ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def measure_baseline_seconds(
    model: nn.Module, batches: Iterable, compute_loss: Callable[..., Tensor], epoch_count: int
) -> float:
    optimizer = torch.optim.AdamW([p for p in model.to(DEVICE).train().parameters() if p.requires_grad], 1e-5)
    start_time = time.perf_counter()
    for _ in range(epoch_count):
        for batch in batches:
            loss = compute_loss(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    loss.item()
    return time.perf_counter() - start_time


def measure_nflkit_seconds(model: LightningModule, data: LightningDataModule, epoch_count: int) -> float:
    create_quiet_trainer(max_epochs=epoch_count, callbacks=[timer := TrainingTimer()]).fit(model, data)
    return timer.seconds


def format_row(name: str, example_count: int, baseline_seconds: float, nflkit_seconds: float) -> list[str]:
    return [
        name,
        f"{example_count / baseline_seconds:.1f}",
        f"{example_count / nflkit_seconds:.1f}",
        f"{baseline_seconds / nflkit_seconds:.2f}×",
    ]


def measure_clip(tune: str | int, epoch_count: int) -> list[str]:
    """The baseline gets its images preprocessed and in memory."""
    data = nflkit.ShiftedImageData(
        "sample", image_size=CLIP_IMAGE_SIZE, batch_size=32, train_size=64 * SCALE, val_fraction=0
    )
    model, _, preprocess = open_clip.create_model_and_transforms(CLIP_NETWORK, CLIP_WEIGHTS)
    visual = model.visual
    head = nn.Linear(model.visual.output_dim, 10)
    train_dataset = data.datasets["train"]
    visual.requires_grad_(tune == "full")
    if isinstance(tune, int):
        for layer in (visual.transformer.resblocks[-tune:], visual.ln_post, visual.proj):
            layer.requires_grad_(True)
    examples = [
        (preprocess(Image.fromarray(pixels[0].numpy())), label)
        for pixels, label in zip(train_dataset.images, train_dataset.labels, strict=True)
    ]

    def compute_loss(batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(head(F.normalize(visual(batch[0].to(DEVICE)))), batch[1].to(DEVICE))

    baseline_seconds = measure_baseline_seconds(
        nn.ModuleList([visual, head]), DataLoader(examples, 32, shuffle=True), compute_loss, epoch_count
    )
    finetuner = nflkit.CLIPFinetuner(data.classes, CLIP_NETWORK, CLIP_WEIGHTS, tune=tune, templates=["{}"])
    nflkit_seconds = measure_nflkit_seconds(finetuner, data, epoch_count)
    return format_row(
        f"CLIP, tune: {tune}, {epoch_count} epoch(s)",
        epoch_count * len(examples),
        baseline_seconds,
        nflkit_seconds,
    )


def measure_text(task: str) -> list[str]:
    """The baseline gets its texts tokenized, and pads each random batch to its longest text."""
    data = nflkit.TextData(task, batch_size=16, train_size=400 * SCALE, val_fraction=0)
    train_dataset = data.datasets["train"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    examples = [
        {**tokenizer(*texts, truncation=True, max_length=128), "labels": int(label)}
        for texts, label in zip(train_dataset.texts, train_dataset.labels, strict=True)
    ]
    loader = DataLoader(
        examples, 16, shuffle=True, collate_fn=transformers.DataCollatorWithPadding(tokenizer)
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER)
    baseline_seconds = measure_baseline_seconds(
        model, loader, lambda batch: model(**batch.to(DEVICE)).loss, 1
    )
    nflkit_seconds = measure_nflkit_seconds(nflkit.TextClassifier(data.classes, ENCODER), data, 1)
    return format_row(f"MiniLM, {Path(task).name}", len(examples), baseline_seconds, nflkit_seconds)


def main() -> None:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    rows = []
    for name in sys.argv[1:] or ["clip", "rte", "mrpc", "cola"]:
        rows += (
            [measure_clip("full", 1), measure_clip(2, 3), measure_clip("linear", 3)]
            if name == "clip"
            else [measure_text(name)]
        )
    print_table(["Task", "Plain loop, per second", "nflkit", "Ratio"], rows)


if __name__ == "__main__":
    main()
