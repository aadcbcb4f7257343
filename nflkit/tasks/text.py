"""Fine-tuning of a transformers encoder on single texts or text pairs.

`on_before_batch_transfer` tokenizes each batch on the CPU, so the step methods always receive a mapping of
token tensors and `labels`. Classification minimizes the cross-entropy, and regression the mean squared error.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric, MetricCollection, classification, regression

from nflkit.models.huggingface import silence_transformers
from nflkit.models.text_encoders import (
    get_max_input_length,
    load_encoder,
    restrict_to_first_token,
)
from nflkit.tasks.classification import check_classes, get_datamodule, log_loss
from nflkit.tasks.optimization import check_schedule, create_optimizer_and_scheduler
from nflkit.utils.validation import require, require_choice

TextColumns = Sequence[Sequence[str]]  # one list of texts, or two for pairs
MIN_TOKEN_LIMIT = 8
TOKENIZATION_CHUNK_SIZE = 4096


class _GlueMatthewsCorrCoef(classification.MulticlassMatthewsCorrCoef):
    """Returns exactly 0 for a constant prediction, as GLUE does. TorchMetrics returns a value near 0."""

    def compute(self) -> Tensor:
        predicted_class_count = self.confmat.sum(dim=0).count_nonzero()
        return super().compute() * (predicted_class_count > 1)


CLASSIFICATION_METRICS: dict[str, Callable[[int], Metric]] = {
    "accuracy": lambda class_count: classification.MulticlassAccuracy(class_count, average="micro"),
    "f1": lambda _: classification.BinaryF1Score(),
    "macro_f1": classification.MulticlassF1Score,
    "matthews": _GlueMatthewsCorrCoef,
}
REGRESSION_METRICS: dict[str, Callable[[int], Metric]] = {
    "pearson": lambda _: regression.PearsonCorrCoef(),
    "spearman": lambda _: regression.SpearmanCorrCoef(),
}


class TextClassifier(LightningModule):
    """Fine-tunes a transformers encoder for classification or regression on texts or text pairs.

    `model` is a standard transformers model, and `tokenizer` is its tokenizer. A batch is either
    `(one list of texts per column, labels)`, which is padded to its longest text, or an already tokenized
    mapping that includes `labels`.

    Args:
        classes: Class names, or an empty sequence for regression. A recipe infers them from the data.
        network: Name of a model on the Hugging Face Hub, or its local directory.
        metrics: Metrics to log: any of "accuracy", "f1", "macro_f1" and "matthews" for classification, or
            "pearson" and "spearman" for regression. The default is "accuracy" or "pearson".
        max_length: Number of tokens to which texts or pairs are truncated, from 8 to the model's limit.
        pretrained: Whether to load the model's pretrained weights.
        lr: Peak learning rate of AdamW, at least 0. After the warmup, it decays to zero on a cosine schedule.
        weight_decay: Weight decay coefficient of AdamW, at least 0.
        warmup: Fraction of the training steps with linear learning rate warmup, in [0, 1].
        download: Whether to download a model that is not cached.

    Raises:
        SettingError: If an argument is out of range, a metric is unknown, or "f1" is requested without
            exactly 2 classes.
        InputError: If `network` cannot be loaded.

    Examples:
        >>> from nflkit import TextClassifier
        >>> model = TextClassifier(["negative", "positive"], max_length=64)  # doctest: +SKIP
        >>> model(**model.tokenize([["a great film", "a dull film"]])).shape  # doctest: +SKIP
        torch.Size([2, 2])
    """

    exports_with_run = True

    def __init__(
        self,
        classes: Sequence[str],
        network: str = "google-bert/bert-base-uncased",
        metrics: Sequence[str] = (),
        max_length: int = 128,
        pretrained: bool = True,
        lr: float = 2e-5,
        weight_decay: float = 0.01,
        warmup: float = 0.1,
        download: bool = True,
    ) -> None:
        super().__init__()
        check_schedule(lr, weight_decay, warmup)
        metric_factories = CLASSIFICATION_METRICS if classes else REGRESSION_METRICS
        self.save_hyperparameters(logger=False)
        metrics = metrics or list(metric_factories)[:1]
        for name in metrics:
            require_choice(name, metric_factories, "metrics")
        require(
            "f1" not in metrics or len(classes) == 2,
            "metrics",
            f"f1 needs two classes, got {len(classes)}. Use macro_f1.",
        )
        self.model, self.tokenizer = load_encoder(network, list(classes) or ["score"], pretrained, download)
        length_limit = get_max_input_length(self.model, self.tokenizer)
        require(
            MIN_TOKEN_LIMIT <= max_length <= length_limit,
            "max_length",
            f"must be from {MIN_TOKEN_LIMIT} to {length_limit:,} for {network}, got {max_length}.",
        )
        self.max_length = max_length
        self.has_classes = bool(classes)
        collection = MetricCollection(
            {name: metric_factories[name](len(classes)) for name in metrics}, compute_groups=False
        )
        self.scores = nn.ModuleDict({split: collection.clone(f"{split}/") for split in ("val", "test")})

    def standalone_args(self) -> dict[str, Any]:
        """Return the arguments that rebuild this model without its pretrained weights, in any directory."""
        arguments: dict[str, Any] = {"pretrained": False}
        directory = Path(self.hparams["network"]).expanduser()
        if directory.is_dir():
            arguments["network"] = str(directory.resolve())
        return arguments

    def check_setup(self, data: Any, trainer: Any) -> None:
        check_classes(self.hparams["classes"], data)

    def setup(self, stage: str) -> None:
        self.check_setup(get_datamodule(self.trainer), self.trainer)

    def tokenize(self, columns: TextColumns) -> dict[str, Tensor]:
        """Return the model's inputs by name, each of shape `(n, tokens)` and padded to the longest text."""
        text_lists = [list(texts) for texts in columns]
        encoded = self.tokenizer(
            *text_lists, truncation=True, max_length=self.max_length, padding=True, return_tensors="pt"
        )
        return dict(encoded)

    def count_tokens(self, columns: TextColumns) -> list[int]:
        """Return the number of tokens of each example after truncation."""
        token_counts: list[int] = []
        for start in range(0, len(columns[0]), TOKENIZATION_CHUNK_SIZE):
            chunk = [list(texts[start : start + TOKENIZATION_CHUNK_SIZE]) for texts in columns]
            encoded = self.tokenizer(*chunk, truncation=True, max_length=self.max_length)
            token_counts.extend(len(tokens) for tokens in encoded["input_ids"])
        return token_counts

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Mapping[str, Tensor]:
        if isinstance(batch, Mapping):
            return batch
        texts, labels = batch
        columns = [texts] if isinstance(texts[0], str) else texts
        return self.tokenize(columns) | {"labels": labels}

    def forward(self, **tokens: Tensor) -> Tensor:
        """Return the logits, or predictions of shape `(n,)` for regression."""
        with restrict_to_first_token(self.model):
            logits = self.model(**tokens).logits
        return logits if self.has_classes else logits.squeeze(1)

    def _compute_outputs(self, batch: Mapping[str, Tensor]) -> Tensor:
        tokens = {name: tensor for name, tensor in batch.items() if name != "labels"}
        return self(**tokens).float()

    def _run_step(self, split: str, batch: Mapping[str, Tensor]) -> Tensor:
        """Log and return the loss of a tokenized batch. In evaluation, also update the metrics."""
        outputs = self._compute_outputs(batch)
        labels = batch["labels"]
        loss = F.cross_entropy(outputs, labels) if self.has_classes else F.mse_loss(outputs, labels.float())
        log_loss(self, split, loss, len(labels))
        if split != "train":
            metrics: Any = self.scores[split]
            metrics.update(outputs.argmax(1) if self.has_classes else outputs, labels)
            self.log_dict(metrics, prog_bar=split == "val")
        return loss

    def training_step(self, batch: Mapping[str, Tensor]) -> Tensor:
        return self._run_step("train", batch)

    def validation_step(self, batch: Mapping[str, Tensor]) -> None:
        self._run_step("val", batch)

    def test_step(self, batch: Mapping[str, Tensor]) -> None:
        self._run_step("test", batch)

    def predict_step(self, batch: Mapping[str, Tensor]) -> Tensor:
        outputs = self._compute_outputs(batch)
        return outputs.softmax(dim=1) if self.has_classes else outputs

    def export(self, folder: str | Path) -> None:
        """Write the model and tokenizer to `folder/transformers`, for `from_pretrained` and `pipeline`."""
        with silence_transformers():
            self.model.save_pretrained(Path(folder, "transformers"))
        self.tokenizer.save_pretrained(Path(folder, "transformers"))

    def configure_optimizers(self) -> Any:
        settings = {name: self.hparams[name] for name in ("lr", "weight_decay", "warmup")}
        return create_optimizer_and_scheduler(self.trainer, self.parameters(), "adamw", **settings)
