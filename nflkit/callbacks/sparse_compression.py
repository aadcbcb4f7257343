"""Lightning adapter for `SparseHeadSearch`.

The head is the last linear layer, and the message is the bit string that encodes its sparse weights.
`PACBayesBound` calls `attach_to_module` at the start of a fit, `start_compression` after its leak checks, and
`create_message` to certify. The whole search runs in `start_compression`, which then stops the Trainer.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from rich.console import Console
from rich.progress import Progress, TimeRemainingColumn

from nflkit.callbacks.compression import CompressionCallback
from nflkit.callbacks.pac_bayes_bound import PACBayesBound
from nflkit.certification.certifier import Certifier
from nflkit.certification.head_search import SparseHeadSearch, check_search_arguments
from nflkit.compression.sparse.codec import HeadMessage
from nflkit.compression.sparse.search import SearchMetrics
from nflkit.exceptions import UnsupportedModelError


class SparseCompression(CompressionCallback):
    """Replaces the module's last linear layer by a sparse one with integer weights, for `PACBayesBound`.

    The search replaces training: no optimizer step is taken, and all other layers stay frozen in eval mode.
    The number of nonzero weights and their quantization are chosen to minimize the bound.

    Args:
        rounds: Maximum number of rounds of adding and pruning weights, at least 0.
        max_weights: Maximum number of nonzero weights in the layer, from 1 to 4096.
        layer: Name of the `nn.Linear` that produces the logits. Defaults to the module's last one.
        memory_gb: Memory budget of the search in GiB, greater than 0. If the layer's inputs exceed it, the
            search uses a sample of them, but the bound still uses all examples. Up to twice this amount is
            allocated on the module's device.

    Raises:
        InputError: If an argument is out of range or, during `fit`, if the Trainer has no `PACBayesBound`, a
            checkpoint is resumed, the layer is missing or shares its weights, a label is out of range, or a
            feature is not finite.

    Examples:
        >>> import nflkit
        >>> from lightning import Trainer
        >>> data = nflkit.TableData("sample")
        >>> model = nflkit.Classifier("thresholds", data.num_classes, data.input_shape)
        >>> compression = nflkit.SparseCompression(rounds=1, max_weights=4)
        >>> bound = nflkit.PACBayesBound(prior="untrained")
        >>> Trainer(
        ...     max_epochs=0, callbacks=[compression, bound], accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... ).fit(model, data)
        >>> len(compression.message) < 30
        True
    """

    def __init__(
        self, rounds: int = 60, max_weights: int = 1000, layer: str | None = None, memory_gb: float = 2.0
    ) -> None:
        check_search_arguments(rounds, max_weights, memory_gb)
        self.rounds = rounds
        self.max_weights = max_weights
        self.layer = layer
        self.memory_gb = memory_gb
        self._module: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage == "fit":
            if not any(isinstance(callback, PACBayesBound) for callback in trainer.callbacks):
                raise UnsupportedModelError(
                    "SparseCompression minimizes a bound, so it needs a PACBayesBound in the Trainer's "
                    "callbacks."
                )
            self.is_resuming = pl_module is self._module
            self.message = None

    def attach_to_module(self, trainer: Any, module: Any) -> None:
        self.reject_finders(trainer)
        if trainer.ckpt_path is not None:
            raise UnsupportedModelError(
                f"ckpt_path must be None, because SparseCompression does not train, got {trainer.ckpt_path}."
            )
        self._search = SparseHeadSearch(
            module,
            rounds=self.rounds,
            max_weights=self.max_weights,
            layer=self.layer,
            memory_gb=self.memory_gb,
        )
        self.prior = self._search.prior
        self._module = module

    def start_compression(self, trainer: Any, certifier: Certifier) -> None:
        self._best_message = self._search.find_message(
            certifier,
            log_round=self._log_round,
            track_progress=partial(_track_progress, trainer),
        )
        trainer.should_stop = True

    def create_message(self) -> HeadMessage:
        return self._best_message

    def _log_round(self, round_index: int, metrics: SearchMetrics) -> None:
        values = {
            "search/bound": metrics.bound,
            "search/error": metrics.error,
            "search/bits": metrics.bits,
            "search/weights": metrics.weight_count,
        }
        self.defer_metrics(values, round_index)


def _track_progress[Item](
    trainer: Any, items: Iterable[Item], total: int, description: str
) -> Iterator[Item]:
    is_disabled = trainer.progress_bar_callback is None or not trainer.is_global_zero
    columns = *Progress.get_default_columns()[:-1], TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, console=Console(stderr=True), disable=is_disabled) as progress:
        task = progress.add_task(description, total=total)
        for item in items:
            yield item
            progress.advance(task)
        progress.advance(task, total - progress.tasks[0].completed)
