"""Fine-tuning of CLIP's image tower with a linear head initialized from its zero-shot classifier.

The image tower is CLIP's image encoder. The head is a linear layer on its normalized features, whose rows
start as the text embeddings of prompts such as "a photo of a cat". Before training, the model is therefore
the zero-shot classifier. Testing follows WiSE-FT (Wortsman et al. 2022), and evaluates the weights
`(1 − α) · zero-shot + α · fine-tuned` for several α.

The tower is split into a frozen part and a tuned part. The frozen part's output, `hidden`, is cached for each
image that is not augmented, and is shared by all α in testing.
"""

import logging
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from nflkit import _compat
from nflkit.data.image.datasets import ImageDataset
from nflkit.exceptions import DataError, UnsupportedModelError
from nflkit.models import clip as clip_models
from nflkit.models.example_cache import ExampleCache
from nflkit.models.serialization import write_tensors
from nflkit.protocols import get_dataset_info
from nflkit.tasks.classification import ClassificationTask, check_classes, get_datamodule
from nflkit.tasks.optimization import check_schedule, create_optimizer_and_scheduler
from nflkit.tasks.wise import InterpolationCurve, plot_interpolation_curves
from nflkit.utils.logging import UNSYNCED_LOG_OPTIONS
from nflkit.utils.module_state import patch_attributes, use_eval_mode
from nflkit.utils.validation import require

log = logging.getLogger("lightning.pytorch.nflkit")

PIXEL_RANGE_TOLERANCE = 0.01


class CLIPFinetuner(ClassificationTask):
    """Fine-tunes CLIP's image tower and a linear head. It maps images in [0, 1] to logits.

    `clip` is a standard open_clip model, and `head` maps its image features to logits. Testing accepts one
    loader, or a dict of loaders whose first is in-distribution. Each loader is evaluated at every coefficient
    in `alphas` between the zero-shot and the fine-tuned weights, and the result is stored in `curve`.

    Args:
        classes: Class names. A recipe infers them from the data.
        network: Name of an open_clip model.
        pretrained: Pretrained tag of `network`, path of a weights file, or False for random initialization.
        tune: Parameters to train: "full" for the whole image tower, "linear" for the head only, or a number
            of final blocks, at least 1.
        templates: Prompt templates with {} for the class name, or the name of one of OpenAI's sets: "simple"
            (7 templates) or "imagenet" (80 templates).
        class_names: Mapping from class names to the names to use in prompts, for names that are not
            descriptive.
        lr: Peak learning rate of AdamW, at least 0. After the warmup, it decays to zero on a cosine schedule.
        head_lr: Peak learning rate of the head, at least 0. None uses `lr`.
        weight_decay: Weight decay coefficient of AdamW, at least 0.
        warmup: Fraction of the training steps with linear learning rate warmup, in [0, 1].
        alphas: Interpolation coefficients of the fine-tuned weights to test at, each in [0, 1]. 0 and 1 are
            always included.
        cache_gb: Capacity in GiB, at least 0, of the cache for frozen layers' outputs on unaugmented images.

    Attributes:
        zero_shot: The head's initial `(classes, features)` weights. They are zero until `setup` or the first
            forward pass computes them.
        cache: The frozen layers' outputs. The training, validation and test steps fill it.
        curve: The accuracy of each test set at each of `alphas`, or None until a test has ended.

    Raises:
        SettingError: If an argument is out of range, or `network`, `pretrained` or a key of `class_names` is
            unknown.
        InputError: If the weights cannot be loaded.
        DataError: If the first batch of images is not in [0, 1].

    Examples:
        >>> import torch
        >>> from nflkit import CLIPFinetuner
        >>> model = CLIPFinetuner(["cat", "dog"], tune="linear")  # doctest: +SKIP
        >>> model(torch.rand(4, 3, 224, 224)).shape  # doctest: +SKIP
        torch.Size([4, 2])
    """

    zero_shot: Tensor

    exports_with_run = True

    def __init__(
        self,
        classes: Sequence[str],
        network: str = "ViT-B-32-quickgelu",
        pretrained: str | bool = "openai",
        tune: clip_models.Tune = "full",
        templates: clip_models.Templates = "simple",
        class_names: dict[str, str] | None = None,
        lr: float = 3e-5,
        head_lr: float | None = None,
        weight_decay: float = 0.1,
        warmup: float = 0.1,
        alphas: Sequence[float] = (0.25, 0.5, 0.75),
        cache_gb: float = 4.0,
    ) -> None:
        super().__init__()
        check_schedule(lr, weight_decay, warmup)
        require(head_lr is None or head_lr >= 0, "head_lr", f"must be at least 0, got {head_lr}.")
        require(
            all(0 <= alpha <= 1 for alpha in alphas), "alphas", f"must each be in [0, 1], got {list(alphas)}."
        )
        require(cache_gb >= 0, "cache_gb", f"must be at least 0, got {cache_gb}.")
        clip_models.get_prompt_templates(templates)  # validate them before the model is loaded
        self.save_hyperparameters(logger=False)
        self.classes = list(classes)
        self.prompt_names = clip_models.get_prompt_names(classes, class_names or {})
        self.alphas = sorted({0.0, *map(float, alphas), 1.0})
        self.cache = ExampleCache(cache_gb)
        self.curve: InterpolationCurve | None = None

        self.network, self.clip = clip_models.load_clip(network, pretrained)
        self.tower = clip_models.ImageTower(self.clip.visual, tune)
        self.clip.requires_grad_(False)
        for parameter in self.tower.get_tuned_parameters():
            parameter.requires_grad_(True)
        self._initial_weights = _concatenate_tensors(self.tower.get_mutable_tensors())

        self.preprocessing = clip_models.create_preprocessing(self.clip)
        feature_count = clip_models.get_feature_count(self.clip)
        self.head = nn.Linear(feature_count, len(classes))
        self.zero_shot = nn.Buffer(torch.zeros(len(classes), feature_count))
        self._is_cache_enabled = False
        self._is_data_augmented = False
        self._is_head_initialized = False
        self._is_input_range_checked = False
        self.train()

    def get_extra_state(self) -> Tensor:
        """Return the initial values of the tuned tensors. DDP would broadcast a buffer at every step."""
        return self._initial_weights

    def set_extra_state(self, state: Tensor) -> None:
        require(
            state.shape == self._initial_weights.shape,
            "tune",
            f"must be the value that the weights were tuned with, got {self.tower.tune!r}, which tunes "
            f"{self._initial_weights.numel():,} values instead of {state.numel():,}.",
        )
        self._initial_weights = state.to(self._initial_weights, copy=True)

    def train(self, mode: bool = True) -> "CLIPFinetuner":
        super().train(mode)
        self.clip.eval()
        if self.tower.tune == "full":
            self.clip.visual.train(mode)
        return self

    def standalone_args(self) -> dict[str, Any]:
        return {"network": self.network, "pretrained": False}

    def check_setup(self, data: Any, trainer: Any) -> None:
        """Check that `data` has the model's classes, and resizes images as the network expects."""
        check_classes(self.classes, data)
        resize = self.clip.visual.preprocess_cfg.get("resize_mode", "shortest")
        input_size = self.preprocessing.size or (0, 0)
        image_format = get_dataset_info(data).image_format
        if image_format is None or image_format.resize == "quick":
            return
        require(
            image_format.resize == resize and image_format.shape[1:] == input_size,
            "data",
            f"{self.network} needs image_size: {input_size[0]} and resize: {resize}, "
            f"got {image_format.shape[1]} and {image_format.resize}.",
        )

    def setup(self, stage: str) -> None:
        data = get_datamodule(self.trainer)
        self.check_setup(data, self.trainer)
        self._is_data_augmented = get_dataset_info(data).is_augmented
        self._initialize_head(self.trainer.strategy.root_device)

    def _initialize_head(self, device: torch.device) -> None:
        """Initialize the head with the zero-shot weights, unless loaded weights already include them.

        This is deferred until first use, because encoding the prompts of 1,000 classes needs the accelerator.
        """
        if self._is_head_initialized:
            return
        if not self.zero_shot.any():
            templates = clip_models.get_prompt_templates(self.hparams["templates"])
            self.clip.to(device)
            with use_eval_mode(self.clip):
                weights = clip_models.compute_zero_shot_weights(
                    self.clip, self.network, self.prompt_names, templates
                )
            self.clip.to(self.zero_shot.device)
            self.zero_shot.copy_(weights)
            self.head.weight.data.copy_(self.zero_shot)
            self.head.bias.data.zero_()
        self._is_head_initialized = True

    def _run_frozen_part(self, images: Tensor) -> Tensor:
        """Map `(n, channels, height, width)` images to the tuned layers' inputs, cached if enabled."""
        self._initialize_head(self.zero_shot.device)
        if not self._is_input_range_checked:
            _check_pixel_range(images)
            self._is_input_range_checked = True

        def compute_hidden(images: Tensor) -> Tensor:
            return self.tower.run_frozen_part(self.preprocessing(images))

        if not self._is_cache_enabled or self.tower.tune == "full":
            return compute_hidden(images)
        return self.cache.apply(compute_hidden, images, self._get_cache_state(images.device.type))

    def _get_cache_state(self, device_type: str) -> Hashable:
        """Return a value that changes with the autocast settings and with any frozen weight."""
        precision = (torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type))
        frozen = [parameter for parameter in self.clip.visual.parameters() if not parameter.requires_grad]
        versions = tuple((parameter.dtype, _compat.get_tensor_version(parameter)) for parameter in frozen)
        return precision, versions

    def _compute_logits(self, hidden: Tensor) -> Tensor:
        features = self.tower.run_tuned_part(hidden)
        return self.head(F.normalize(features, dim=-1))

    def forward(self, images: Tensor) -> Tensor:
        return self._compute_logits(self._run_frozen_part(images))

    def _use_example_cache(self, enabled: bool = True) -> AbstractContextManager[None]:
        """Enable the cache for a step's own images only, not for images that callbacks pass afterwards."""
        return patch_attributes([(self, "_is_cache_enabled", enabled)])

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        trainable = {parameter for parameter in self.clip.visual.parameters() if parameter.requires_grad}
        if not trainable <= set(self.tower.get_tuned_parameters()):
            raise UnsupportedModelError(
                f"The image tower has trainable parameters that tune={self.tower.tune!r} does not include. "
                "Choose them with tune=, not with requires_grad."
            )

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        with self._use_example_cache(not self._is_data_augmented):
            logits = self(batch[0])
        loss = F.cross_entropy(logits, batch[1])
        self.log_scores("train", logits, batch[1], loss)
        return loss

    def validation_step(self, batch: Sequence[Tensor]) -> None:
        with self._use_example_cache():
            super().validation_step(batch)

    @contextmanager
    def interpolated(self, alpha: float) -> Iterator[None]:
        """Set the weights to `(1 − alpha) · zero-shot + alpha · fine-tuned` within the context."""
        self._initialize_head(self.zero_shot.device)
        tensors = [*self.tower.get_mutable_tensors(), self.head.weight, self.head.bias]
        zero_shot_tensors = self._get_zero_shot_tensors()
        tuned_tensors = [tensor.data for tensor in tensors]
        try:
            if alpha != 1:
                for tensor, zero_shot_tensor in zip(tensors, zero_shot_tensors, strict=True):
                    start = zero_shot_tensor.view(tensor.shape).to(tensor.data)
                    tensor.data = torch.lerp(start, tensor.data, alpha)
            yield
        finally:
            for tensor, tuned_tensor in zip(tensors, tuned_tensors, strict=True):
                tensor.data = tuned_tensor

    def _get_zero_shot_tensors(self) -> list[Tensor]:
        """Return the initial values of the tower's mutable tensors (flat), the head's weight and its bias."""
        self._initial_weights = self._initial_weights.to(self.zero_shot.device)
        sizes = [tensor.numel() for tensor in self.tower.get_mutable_tensors()]
        return [*self._initial_weights.split(sizes), self.zero_shot, torch.zeros_like(self.head.bias)]

    def on_test_start(self) -> None:
        loaders = _name_test_loaders(self.trainer.test_dataloaders)
        self._class_masks = {name: _get_class_mask(loader) for name, loader in loaders.items()}
        # One row per loader: the number of correct predictions at each alpha, then the number of examples.
        shape = (len(loaders), len(self.alphas) + 1)
        self._test_counts = torch.zeros(shape, dtype=torch.long, device=self.device)

    def test_step(self, batch: Sequence[Tensor], batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        images, labels = batch[:2]
        with self._use_example_cache():
            hidden = self._run_frozen_part(images)
        class_mask = list(self._class_masks.values())[dataloader_idx]
        counts = self._test_counts[dataloader_idx]
        for alpha_index, alpha in enumerate(self.alphas):
            # Autocast would otherwise reuse the first alpha's half-precision weights for all alphas.
            torch.clear_autocast_cache()
            with self.interpolated(alpha):
                logits = self._compute_logits(hidden)
            if class_mask is not None:  # restrict predictions to the classes in this test set
                logits = logits.where(class_mask.to(logits.device), -torch.inf)
            counts[alpha_index] += (logits.argmax(dim=1) == labels).sum()
        counts[-1] += len(labels)
        if dataloader_idx == 0:
            self.log_scores("test", logits, labels)  # the last alpha is 1, the fine-tuned model

    def on_test_epoch_end(self) -> None:
        counts = self.trainer.strategy.reduce(self._test_counts, reduce_op="sum").cpu().double()
        correct_counts, example_counts = counts.split([len(self.alphas), 1], dim=1)
        accuracies = (correct_counts / example_counts).tolist()
        self.curve = InterpolationCurve(self.alphas, dict(zip(self._class_masks, accuracies, strict=True)))

        (_, in_distribution), *shifted_columns = self.curve.columns.items()
        self.log("test/zero_shot_accuracy", in_distribution[0], **UNSYNCED_LOG_OPTIONS)
        for name, values in shifted_columns:
            self.log(f"test/{name}/zero_shot_accuracy", values[0], **UNSYNCED_LOG_OPTIONS)
            self.log(f"test/{name}/accuracy", values[-1], **UNSYNCED_LOG_OPTIONS)
        if self.trainer.is_global_zero:
            self._report_curve(self.curve)

    def _report_curve(self, curve: InterpolationCurve) -> None:
        log.info("From the zero-shot weights (α = 0) to the tuned ones:\n%s", curve.format_table())
        for logger in self.loggers:
            if isinstance(logger, TensorBoardLogger):
                figure = plot_interpolation_curves({"": curve})
                logger.experiment.add_figure("wise/curve", figure, self.global_step)

    def export(self, folder: str | Path) -> None:
        """Write the CLIP weights, the head's weights and, after testing, the curve to `folder`.

        `open_clip.create_model` accepts the CLIP weights file as `pretrained`.
        """
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        self._initialize_head(self.zero_shot.device)
        write_tensors(self.clip.state_dict(), folder / "open_clip.safetensors")
        write_tensors(self.head.state_dict(), folder / "head.safetensors")
        if self.curve is not None:
            self.curve.write_files(folder)

    def configure_optimizers(self) -> Any:
        settings = {name: self.hparams[name] for name in ("lr", "weight_decay", "warmup")}
        head_lr = self.hparams["head_lr"]
        if head_lr is not None:
            settings["lr_overrides"] = dict.fromkeys(self.head.parameters(), head_lr)
        return create_optimizer_and_scheduler(self.trainer, self.parameters(), "adamw", **settings)


def _concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    """Return a detached, flat copy of `tensors`, which may be an empty list."""
    flat_tensors = [tensor.detach().flatten() for tensor in tensors]
    return torch.cat([torch.zeros(0), *flat_tensors])


def _check_pixel_range(images: Tensor) -> None:
    if images.min() < -PIXEL_RANGE_TOLERANCE or images.max() > 1 + PIXEL_RANGE_TOLERANCE:
        raise DataError(
            "CLIPFinetuner expects images in [0, 1] and normalizes them itself, got values "
            f"from {images.min():.3g} to {images.max():.3g}."
        )


def _name_test_loaders(loaders: Any) -> Mapping[str, Any]:
    """Return `loaders` by name. Unnamed loaders are called "test", "set1", "set2", and so on."""
    if isinstance(loaders, Mapping):
        return loaders
    if not isinstance(loaders, list | tuple):
        loaders = [loaders]
    return {f"set{index}" if index else "test": loader for index, loader in enumerate(loaders)}


def _get_class_mask(loader: object) -> Tensor | None:
    """Return the `(classes,)` mask of the classes that occur in the loader's dataset, if it declares one."""
    dataset = loader.dataset if isinstance(loader, DataLoader) else None
    return dataset.class_mask if isinstance(dataset, ImageDataset) else None
