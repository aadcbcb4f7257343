"""Supervised training of a classifier on images or table rows.

The inherited `training_step` calls `prepare_inputs`, `run_network`, `compute_loss` and
`log_training_metrics`, in that order. The first three are functions of tensors, so that a callback can run
the network on other inputs, or capture the step in a CUDA graph.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional as F

from nflkit.capture.task import FunctionalTask
from nflkit.exceptions import InputError, SettingError
from nflkit.models.factory import IDENTITY_NORMALIZATION, Backbone, create_backbone
from nflkit.models.preprocessing import Interpolation, Preprocessing
from nflkit.models.serialization import find_model
from nflkit.tasks.classification import ClassificationTask, compute_accuracy
from nflkit.tasks.optimization import OptimizerName, check_schedule, create_optimizer_and_scheduler
from nflkit.utils.validation import require, require_choice

AUXILIARY_LOSS_WEIGHT = 0.3  # as in the GoogLeNet paper
MAX_ERROR_LENGTH = 300


class Classifier(FunctionalTask, ClassificationTask):
    """Trains a network with cross-entropy. It maps images in [0, 1], or encoded table rows, to logits.

    Args:
        network: Name of a torchvision or timm model, one of "convnet", "mlp", "scattering" and "thresholds",
            or a custom module. The prefix "timm/" selects timm's model of that name. "fast_convnet" and
            "table_ensemble" are the networks that `nflkit certify` fits for a hold-out.
        num_classes: Number of outputs, required if `network` is a name. A recipe infers it from the data.
        input_shape: Shape of one input, `(channels, height, width)` for images or `(features,)` for a table.
            A recipe infers it from the data.
        pretrained: Whether to load the published weights. It requires `network` to be a name. A head for a
            different number of classes is randomly initialized.
        weights: Directory of a finished stage, whose weights initialize the model.
        network_args: Keyword arguments for the torchvision or timm constructor.
        image_size: Side length in pixels to which images are resized, at least 1. None uses the input size of
            a pretrained network, or else that of the data.
        interpolation: Interpolation mode for resizing images: torch's "bilinear" or "bicubic", or "pillow".
        normalization: Per-channel `(mean, std)`. None uses the statistics of a pretrained network, 0.5 and
            0.5 for other named networks, and no normalization for a custom module.
        optimizer: Optimizer to use, "adamw" or "sgd". SGD has momentum 0.9.
        lr: Peak learning rate, at least 0. After the warmup, it decays to zero on a cosine schedule.
        weight_decay: Weight decay coefficient as the optimizer defines it, at least 0. AdamW does not decay
            biases and normalization parameters.
        warmup: Fraction of the training steps with linear learning rate warmup, in [0, 1].
        numeric_inputs: Number of a table's input features that are numeric. A recipe infers it from the data.

    Raises:
        SettingError: If an argument is out of range, a named network is unknown or lacks `num_classes`,
            `pretrained` or `network_args` is set for a custom module, or `weights` cannot be loaded.

    Examples:
        >>> import torch
        >>> from nflkit import Classifier
        >>> model = Classifier("mlp", num_classes=10, input_shape=(1, 28, 28))
        >>> model(torch.rand(4, 1, 28, 28)).shape
        torch.Size([4, 10])
    """

    def __init__(
        self,
        network: str | nn.Module,
        num_classes: int | None = None,
        input_shape: Sequence[int] | None = None,
        pretrained: bool = False,
        weights: str | Path | None = None,
        network_args: dict[str, Any] | None = None,
        image_size: int | None = None,
        interpolation: Interpolation = "bilinear",
        normalization: tuple[list[float], list[float]] | None = None,
        optimizer: OptimizerName = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.05,
        warmup: float = 0.1,
        numeric_inputs: int | None = None,
    ) -> None:
        super().__init__()
        require_choice(optimizer, get_args(OptimizerName), "optimizer")
        require_choice(interpolation, get_args(Interpolation), "interpolation")
        check_schedule(lr, weight_decay, warmup)
        require(image_size is None or image_size > 0, "image_size", f"must be at least 1, got {image_size}.")
        ignored_arguments = ["weights"] if isinstance(network, str) else ["weights", "network"]
        self.save_hyperparameters(ignore=ignored_arguments, logger=False)

        if isinstance(network, str):
            require(num_classes is not None, "num_classes", f"is required to build {network!r}, got None.")
            assert num_classes is not None
            backbone = create_backbone(
                network, num_classes, pretrained, image_size, input_shape, network_args, numeric_inputs
            )
        else:
            require(not pretrained, "pretrained", f"must be False if network is a module, got {pretrained}.")
            require(
                not network_args, "network_args", f"must be None if network is a module, got {network_args}."
            )
            backbone = Backbone(network, image_size, IDENTITY_NORMALIZATION)
        self.normalization = normalization or backbone.normalization
        self.image_size = backbone.image_size
        self.preprocessing = self._create_preprocessing(input_shape, interpolation)
        self.network = backbone.network
        if weights is not None:
            self._load_weights(weights)

    def _create_preprocessing(
        self, input_shape: Sequence[int] | None, interpolation: Interpolation
    ) -> nn.Module:
        """Return the module that resizes and normalizes images, or the identity for table rows."""
        if input_shape is not None and len(input_shape) <= 1:
            return nn.Identity()
        output_size = None
        if self.image_size:
            output_size = (self.image_size, self.image_size)
        elif input_shape:
            output_size = (input_shape[1], input_shape[2])
        mean, std = self.normalization
        return Preprocessing(output_size, mean, std, interpolation)

    def _load_weights(self, path: str | Path) -> None:
        try:
            self.load_state_dict(load_file(find_model(path)))
        except (InputError, RuntimeError, SafetensorError) as error:
            single_line = " ".join(str(error).split())
            raise SettingError("weights", single_line[:MAX_ERROR_LENGTH]) from error

    def standalone_args(self) -> dict[str, Any]:
        """Return the arguments that rebuild this architecture without a download or another file."""
        return {
            "pretrained": False,
            "weights": None,
            "image_size": self.image_size,
            "normalization": self.normalization,
        }

    def forward(self, images: Tensor) -> Tensor:
        return self.run_network(self.preprocessing(images))[0]

    def prepare_inputs(self, batch: Sequence[Tensor]) -> Tensor:
        return self.preprocessing(batch[0])

    def run_network(self, inputs: Tensor) -> Sequence[Tensor]:
        """Return the logits, followed by those of any auxiliary heads."""
        outputs = self.network(inputs)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    def get_targets(self, batch: Sequence[Tensor]) -> Tensor:
        return batch[1]

    def compute_loss(self, outputs: Sequence[Tensor], batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the loss, including that of auxiliary heads, and the detached `[loss, accuracy]` to log."""
        logits, *auxiliary_logits = outputs
        labels = self.get_targets(batch)
        loss = F.cross_entropy(logits, labels)
        with torch.no_grad():
            metrics = torch.stack([loss, compute_accuracy(logits, labels)])
        for head_logits in auxiliary_logits:
            loss = loss + AUXILIARY_LOSS_WEIGHT * F.cross_entropy(head_logits, labels)
        return loss, metrics

    def log_training_metrics(self, metrics: Tensor, batch: Sequence[Tensor]) -> None:
        loss, accuracy = metrics.unbind()
        self._log_loss_and_accuracy("train", loss, accuracy, len(batch[0]))

    def configure_optimizers(self) -> Any:
        settings = {name: self.hparams[name] for name in ("lr", "weight_decay", "warmup")}
        return create_optimizer_and_scheduler(
            self.trainer, self.parameters(), self.hparams["optimizer"], **settings
        )
