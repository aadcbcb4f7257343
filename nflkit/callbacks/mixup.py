"""Mixup (Zhang et al. 2018), a baseline for Effective Degree."""

from nflkit.callbacks.mixing import MixingCallback
from nflkit.tracing.mixing import Blend, LinearBlend


class Mixup(MixingCallback):
    """Trains on convex combinations of each batch with the same batch in reverse order.

    The network's inputs are mixed, and the step's loss is computed for both targets. Tensors that the step
    logs are weighted likewise, but a TorchMetrics metric receives only the original targets.

    Args:
        alpha: Parameter of the Beta(alpha, alpha) distribution from which one mixing weight per batch is
            sampled, greater than 0.

    Raises:
        SettingError: If `alpha` is not positive.
        UnsupportedModelError: During `fit`, if the step has no floating-point input, its loss reads no
            target, or no axis of the batch indexes the examples.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, ImageData, Mixup
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[Mixup(alpha=0.2)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> trainer.global_step
        2
    """

    stored_name = "Mixup"
    input_requirement = "a floating-point network input from the batch that is larger than any embeddings"

    def create_blend(self, fraction: float) -> Blend:
        return LinearBlend(max(fraction, 1 - fraction))
