"""Logging of the complexity measures that serve as baselines for Effective Degree.

*Sharpness* is the largest increase of a batch's loss under a weight perturbation of bounded L2 norm (Foret et
al. 2021). *Adaptive* sharpness measures the perturbation relative to each weight's magnitude (Kwon et al.
2021).
"""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from nflkit.callbacks.base import Callback, is_measurement_epoch
from nflkit.callbacks.steps.derived_weights import preserve_derived_weights
from nflkit.callbacks.steps.sampling import BatchRecorder, is_indexable
from nflkit.callbacks.steps.transfer import create_evaluation_set
from nflkit.certification.evaluation import Predict, call_module, compute_logits
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.functional.sharpness import (
    SHARPNESS_BATCH_SIZE,
    compute_plain_and_adaptive_sharpness,
    compute_weight_norm,
)
from nflkit.utils import portable_rng
from nflkit.utils.logging import UNSYNCED_LOG_OPTIONS
from nflkit.utils.module_state import disable_cudnn_for_rnns, disable_logging, use_eval_mode
from nflkit.utils.random import fork_all_rngs
from nflkit.utils.validation import require


class SharpnessMonitor(Callback):
    """Logs a classifier's sharpness, adaptive sharpness, weight norm, and training accuracy and loss.

    All are measured in eval mode, on fixed training examples without augmentation. For a stream or a custom
    sampler, the examples are copies of the first batches of the fit, with their size and their augmentation.

    Args:
        examples: Maximum number of examples for `fitted/accuracy` and `fitted/loss`, at least 1.
        sharpness_batches: Maximum number of batches of 32 of those examples over which both sharpness
            measures are averaged, at least 1.
        every_n_epochs: Number of epochs between measurements, at least 1. The last epoch is always measured.
        predict: Function that maps the module and a batch's inputs to logits. By default, the module is
            called.

    Raises:
        SettingError: If an argument is out of range.
        UnsupportedModelError: During `fit`, if the weights are sharded.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, ImageData, SharpnessMonitor
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[SharpnessMonitor(sharpness_batches=1)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> bool(trainer.callback_metrics["complexity/sharpness"] > 0)
        True
    """

    requires_unsharded_weights = True

    def __init__(
        self,
        examples: int = 10_000,
        sharpness_batches: int = 8,
        every_n_epochs: int = 1,
        predict: Predict = call_module,
    ) -> None:
        require(examples > 0, "examples", f"must be at least 1, got {examples}.")
        require(sharpness_batches > 0, "sharpness_batches", f"must be at least 1, got {sharpness_batches}.")
        require(every_n_epochs > 0, "every_n_epochs", f"must be at least 1, got {every_n_epochs}.")
        self.examples = examples
        self.sharpness_batches = sharpness_batches
        self.every_n_epochs = every_n_epochs
        self.predict = predict
        self._recorder: BatchRecorder | None = None  # if the training loader cannot be indexed

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if is_indexable(trainer.train_dataloader):
            self._recorder = None
            self._check_module(trainer, pl_module)
        else:
            self._recorder = BatchRecorder(self.examples)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._recorder is None:
            return
        is_first_batch = not self._recorder.batches
        self._recorder.record_batch(batch)
        if is_first_batch:
            self._check_module(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._recorder is not None:
            self._recorder.stop_recording()
        if is_measurement_epoch(trainer, self.every_n_epochs):
            with _isolate_evaluation(pl_module):
                metrics = self._compute_metrics(pl_module, self._sample_examples(trainer, pl_module))
            pl_module.log_dict(metrics, **UNSYNCED_LOG_OPTIONS)

    def _check_module(self, trainer: Any, module: Any) -> None:
        """Fail early if the module cannot be called on a batch."""
        with _isolate_evaluation(module), torch.no_grad():
            batches = self._sample_examples(trainer, module).iterate_batches(module.device)
            self._compute_logits(module, *next(batches))

    def _sample_examples(self, trainer: Any, module: Any) -> EvaluationSet:
        """Return the same examples in each epoch: the recorded batches, or a fixed sample of the dataset."""
        if self._recorder is not None:  # each item of this set is a whole batch
            batches = self._recorder.batches
            return EvaluationSet(batches, range(len(batches)), collate=_copy_only_item, batch_size=1)
        data = create_evaluation_set(module, trainer.train_dataloader)
        return data.select(portable_rng.draw_permutation("sharpness", len(data))[: self.examples])

    def _compute_logits(self, module: Any, inputs: Any, labels: Tensor) -> Tensor:
        return compute_logits(module, self.predict, inputs, len(labels))

    def _compute_loss(self, module: Any, inputs: Any, labels: Tensor) -> Tensor:
        return F.cross_entropy(self._compute_logits(module, inputs, labels), labels)

    def _compute_metrics(self, module: Any, data: EvaluationSet) -> dict[str, Tensor]:
        """Measure accuracy and loss on all of `data`, and sharpness on its first batches."""
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        losses = []
        is_correct = []
        with torch.no_grad():
            for inputs, labels in data.iterate_batches(module.device):
                logits = self._compute_logits(module, inputs, labels)
                losses.append(F.cross_entropy(logits, labels, reduction="none"))
                is_correct.append(logits.argmax(1) == labels)
        if self._recorder is None:
            data = replace(data, batch_size=SHARPNESS_BATCH_SIZE, workers=0)
        batches = islice(data.iterate_batches(module.device), self.sharpness_batches)
        with disable_cudnn_for_rnns(module):
            batch_sharpnesses = [
                compute_plain_and_adaptive_sharpness(partial(self._compute_loss, module, *batch), parameters)
                for batch in batches
            ]
        sharpness, adaptive_sharpness = torch.stack(batch_sharpnesses).mean(0)
        return {
            "fitted/accuracy": torch.cat(is_correct).float().mean(),
            "fitted/loss": torch.cat(losses).mean(),
            "complexity/sharpness": sharpness,
            "complexity/adaptive_sharpness": adaptive_sharpness,
            "complexity/weight_norm": compute_weight_norm(parameters),
        }


@contextmanager
def _isolate_evaluation(module: Any) -> Iterator[None]:
    """Run the block in eval mode, without effects on the random streams, the logs or pruned weights."""
    with (
        fork_all_rngs(0, module.device),
        use_eval_mode(module),
        disable_logging(module),
        preserve_derived_weights(module),
    ):
        yield


def _copy_only_item(items: list[Any]) -> Any:
    """Collate a list of one recorded batch. It is copied, since the module may modify it in place."""
    return deepcopy(items[0])
