"""Logging of Effective Degree during training.

Effective Degree (Zhang et al. 2026) measures how far a network is from a low-degree polynomial. The network
is evaluated at several positions (*nodes*) on a *path* between two examples, and a polynomial with
coefficients `c_k` is fitted to its outputs. The degree is `Σ k·|c_k|`. The *spectrum* is `|c_k|` as a
function of k, and a *slice* is a plot of the outputs along one path.

The monitor keeps fixed batches for each split. For each measurement it records `training_step` on them
without side effects (a *dry run*), and repeats the calls behind the prediction at the nodes.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.utils.data import DataLoader

from nflkit.callbacks.base import Callback, is_last_epoch, is_measurement_epoch
from nflkit.callbacks.steps.derived_weights import preserve_derived_weights
from nflkit.callbacks.steps.dry_run import trace_dry_run
from nflkit.callbacks.steps.sampling import BatchRecorder, is_indexable, iterate_loaders
from nflkit.callbacks.steps.transfer import transfer_batch
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.exceptions import DataError
from nflkit.functional.degree_plots import plot_slices, plot_spectrum
from nflkit.functional.effective_degree import Estimate, iterate_path_spectra
from nflkit.functional.paths import create_cosine_nodes, sample_pairs
from nflkit.functional.polynomial_fit import PolynomialFit, compute_spectrum_degree
from nflkit.functional.readout import Outputs
from nflkit.tracing.checks import check_row_independence
from nflkit.tracing.step import NetworkArgument, Step, TracingOverrides
from nflkit.utils.logging import UNSYNCED_LOG_OPTIONS
from nflkit.utils.module_state import disable_logging, use_eval_mode
from nflkit.utils.pytree import is_single_example, map_tensors
from nflkit.utils.random import fork_all_rngs
from nflkit.utils.validation import get_first_line, require

MAX_SLICE_COUNT = 4
MAX_SLICE_OUTPUTS = 1000


class _PathMeasurement(NamedTuple):
    spectrum: Tensor  # (1, degrees)
    values: Tensor  # (nodes, outputs), to plot


class EDMonitor(Callback):
    """Logs Effective Degree on fixed training and validation paths, with plots of its spectrum and slices.

    To infer the network, it runs `training_step` on separately sampled batches and then restores the module's
    state. It never iterates a loader or a sampler: for a stream or a custom sampler, it uses copies of the
    first batches of the fit.

    Args:
        num_paths: Number of paths for each of the two splits, at least 1. No two paths share an endpoint, so
            a small split yields fewer.
        num_nodes: Number of nodes per path, at least 2.
        max_degree: Degree of the fitted polynomial, from 1 to `num_nodes - 1`. Defaults to `num_nodes // 2`.
        every_n_epochs: Number of epochs between measurements, at least 1. The last epoch is always measured.
            Figures are logged at the 1st, 2nd, 4th, ... measurement and at the last.
        network: Name of a submodule, or a function that returns the predictions. See `Regularizer`.
        layer: Name of the submodule whose output is interpolated. See `Regularizer`.
        outputs: Interpretation of the predictions. See `Regularizer`.

    Raises:
        SettingError: If an argument is out of range.
        UnsupportedModelError: During `fit`, if the network cannot be inferred or the weights are sharded.
        DataError: During `fit`, if batches have fewer than 2 examples.

    Examples:
        >>> from lightning import Trainer
        >>> from nflkit import Classifier, EDMonitor, ImageData
        >>> data = ImageData("sample", train_size=64, batch_size=32)
        >>> trainer = Trainer(
        ...     callbacks=[EDMonitor(num_paths=8)], max_epochs=1, limit_val_batches=0,
        ...     accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
        ...     enable_model_summary=False,
        ... )
        >>> trainer.fit(Classifier("mlp", 10, data.input_shape), data)
        >>> bool(trainer.callback_metrics["ed/train/raw"] > 0)
        True
    """

    requires_unsharded_weights = True

    def __init__(
        self,
        num_paths: int = 64,
        num_nodes: int = 32,
        max_degree: int | None = None,
        every_n_epochs: int = 1,
        network: NetworkArgument = None,
        layer: str | None = None,
        outputs: Outputs | None = None,
    ) -> None:
        require(num_paths > 0, "num_paths", f"must be at least 1, got {num_paths}.")
        require(every_n_epochs > 0, "every_n_epochs", f"must be at least 1, got {every_n_epochs}.")
        if max_degree is None:
            max_degree = num_nodes // 2
        self.fit = PolynomialFit.create(
            num_nodes, max_degree, "chebyshev", random_nodes=False, components=None
        )
        self.nodes = create_cosine_nodes(num_nodes)
        self.num_paths = num_paths
        self.every_n_epochs = every_n_epochs
        self.tracing_overrides = TracingOverrides(network, layer, outputs)
        self._batches: dict[str, list] = {}
        self._recorders: dict[str, BatchRecorder] = {}  # for the splits whose loaders cannot be indexed
        self._disable_noise = False
        self._has_checked_network = False

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Sample the training examples, and fail early if the network cannot be inferred."""
        self._batches = {}
        self._recorders = {}
        self._disable_noise = False
        self._has_checked_network = False
        self._prepare_split(pl_module, "train", trainer.train_dataloader)
        self._check_network(pl_module)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if "train" in self._recorders:
            self._recorders["train"].record_batch(batch)
            self._check_network(pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit" or trainer.sanity_checking or "val" in self._batches:
            return
        loaders = trainer.val_dataloaders
        # Validation loaders are combined into one batch only if the training loaders are.
        if not isinstance(trainer.train_dataloader, type(loaders)):
            loaders = next(iterate_loaders(loaders))
        self._prepare_split(pl_module, "val", loaders)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if "val" in self._recorders and dataloader_idx == 0:
            self._recorders["val"].record_batch(batch)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if "val" in self._recorders:
            self._recorders["val"].stop_recording()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if "train" in self._recorders:
            self._recorders["train"].stop_recording()
        if not is_measurement_epoch(trainer, self.every_n_epochs):
            return
        spectra = {}
        slices = {}
        for split in self._batches:
            measurements = self._measure_split(pl_module, split)
            if measurements:
                spectra[split] = torch.cat([path.spectrum for path in measurements[: self.num_paths]])
                slices[split] = _stack_slices(measurements)
                _log_degrees(pl_module, split, spectra[split])
        if self._is_figure_epoch(trainer):
            self._log_figures(trainer, spectra, slices)

    def _is_figure_epoch(self, trainer: Any) -> bool:
        measurement_count = (trainer.current_epoch + 1) // self.every_n_epochs
        is_power_of_two = measurement_count.bit_count() == 1
        return (
            trainer.is_global_zero and bool(trainer.loggers) and (is_power_of_two or is_last_epoch(trainer))
        )

    def _prepare_split(self, module: Any, split: str, loaders: Any) -> None:
        """Sample the split's batches now, or arrange to record them from the Trainer's loop."""
        if all(map(is_indexable, iterate_loaders(loaders))):
            with fork_all_rngs(0, module.device):
                self._batches[split] = self._sample_combined_batches(loaders)
        else:
            self._recorders[split] = BatchRecorder(2 * self.num_paths)
            self._batches[split] = self._recorders[split].batches

    def _sample_combined_batches(self, loaders: Any) -> list:
        """Sample batches with the structure that the Trainer produces for a collection of loaders."""
        batches_by_loader = {loader: self._sample_batches(loader) for loader in iterate_loaders(loaders)}
        batch_count = min(map(len, batches_by_loader.values()))

        def combine_batches(index: int) -> Any:
            return apply_to_collection(loaders, DataLoader, lambda loader: batches_by_loader[loader][index])

        return [combine_batches(index) for index in range(batch_count)]

    def _sample_batches(self, loader: DataLoader) -> list:
        """Sample from the entire dataset, since an unshuffled loader may begin with a single class."""
        data = EvaluationSet.from_data(loader)
        sample = data.select(torch.randperm(len(data))[: 2 * self.num_paths])
        even_batch_size = max(2, data.batch_size - data.batch_size % 2)
        return list(DataLoader(data.dataset, even_batch_size, sampler=sample.rows, collate_fn=data.collate))

    def _check_network(self, module: Any) -> None:
        """Check the network on the first training batch, as soon as there is one."""
        if self._has_checked_network or not self._batches["train"]:
            return
        self._has_checked_network = True
        batch = self._batches["train"][0]
        with fork_all_rngs(0, module.device), self._trace_network(module, "train", batch) as step:
            if step.size < 2:
                raise DataError(
                    "EDMonitor samples paths between examples, so it requires a batch_size of 2 or more, "
                    f"got {step.size}."
                )
            check_row_independence(step.replay)
            self._disable_noise = step.replay.disable_noise

    @contextmanager
    def _trace_network(self, module: Any, split: str, batch: Any) -> Iterator[Step]:
        """Yield the dry run of `batch`. The block runs in eval mode, without gradients or logging."""
        with module.trainer.precision_plugin.forward_context(), preserve_derived_weights(module):
            if split in self._recorders:  # the Trainer has applied the transfer hooks
                batch = map_tensors(lambda tensor: tensor.to(module.device, copy=True), batch)
            else:
                batch = transfer_batch(module, batch)
            step = trace_dry_run(module, batch, self.tracing_overrides, self._disable_noise)
            with use_eval_mode(module), disable_logging(module), torch.no_grad():
                yield step

    def _measure_split(self, module: Any, split: str) -> list[_PathMeasurement]:
        """Measure all batches of `split`. Drop the validation split if `training_step` rejects it."""
        batches = self._batches[split]
        try:
            with fork_all_rngs(0, module.device):
                return [path for batch in batches for path in self._measure_batch(module, split, batch)]
        except (IndexError, KeyError, TypeError, ValueError) as error:
            if split == "train":
                raise
            reason = f"training_step does not accept its batches ({get_first_line(error)})"
            warnings.warn(f"EDMonitor skips the validation set: {reason}.", stacklevel=1)
            batches.clear()
            return []

    def _measure_batch(self, module: Any, split: str, batch: Any) -> list[_PathMeasurement]:
        """Pair the examples of `batch` at random, and measure the path between each pair."""
        measurements: list[_PathMeasurement] = []
        if is_single_example(batch):
            return measurements
        with self._trace_network(module, split, batch) as step:
            # Twice the batch size without gradients needs less memory than the training step.
            max_point_count = max(2 * step.size, self.nodes.shape[1])
            pairs = sample_pairs(step.size, step.size // 2)
            for spectra, values in iterate_path_spectra(
                step.along, pairs, self.nodes, step.readout, self.fit, max_point_count
            ):
                mean_spectra = spectra / values.shape[2]  # over positions, as in the penalty
                plotted_values = values.flatten(2)[..., :MAX_SLICE_OUTPUTS].cpu().clone()
                measurements += map(_PathMeasurement, mean_spectra.split(1), plotted_values)
        return measurements

    def _log_figures(self, trainer: Any, spectra: dict[str, Tensor], slices: dict[str, Tensor]) -> None:
        # A module may log "step" to override the x-axis.
        logging_step = int(trainer.callback_metrics.get("step", trainer.global_step))
        for logger in trainer.loggers:
            experiment: Any = getattr(logger, "experiment", None)
            if hasattr(experiment, "add_figure"):
                experiment.add_figure("ed/spectrum", plot_spectrum(spectra), logging_step, close=False)
                for split, values in slices.items():
                    figure = plot_slices(values, self.nodes, self.fit)
                    experiment.add_figure(f"ed/{split}/slices", figure, logging_step, close=False)


def _stack_slices(measurements: list[_PathMeasurement]) -> Tensor:
    """Stack the values of the first paths. Padded sequences from other batches may differ in shape."""
    slices = [path.values for path in measurements[:MAX_SLICE_COUNT]]
    return torch.stack([values for values in slices if values.shape == slices[0].shape])


def _log_degrees(module: Any, split: str, spectra: Tensor) -> None:
    for name, normalized in [("raw", False), ("normalized", True)]:
        estimate = Estimate.from_samples(compute_spectrum_degree(spectra, normalized))
        module.log(f"ed/{split}/{name}", estimate.mean, **UNSYNCED_LOG_OPTIONS)
        module.log(f"ed_standard_error/{split}/{name}", estimate.standard_error, **UNSYNCED_LOG_OPTIONS)
