"""A generalization certificate for the classifier that a compression callback produces.

The prior is the module's state before training, and the message is the bit string in which a compression
callback encodes the trained weights. The hooks run in this order:

1. `setup` finds the compression callback.
2. `on_fit_start` attaches it, and creates the `Certifier` or restores its prior.
3. `on_train_start` checks for leaks, which are dependences on the data that bypass the message, and starts
   the compression.
4. `on_train_epoch_end` logs an estimate of the bound.
5. `on_fit_end` issues and saves the certificate. It also does step 3 if no epoch ran.
"""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from nflkit.callbacks.base import Callback
from nflkit.callbacks.certified_model import create_model_card, create_prior_metadata
from nflkit.callbacks.compression import CompressionCallback, update_final_checkpoints
from nflkit.callbacks.steps.transfer import create_evaluation_set
from nflkit.certification import serialization
from nflkit.certification.bound_config import BoundConfig, Prior
from nflkit.certification.certificate import Certificate
from nflkit.certification.certifier import Certifier
from nflkit.certification.contradiction import ContradictedBoundError
from nflkit.certification.evaluation import Predict, call_module
from nflkit.certification.evaluation_set import EvaluationSet, get_certification_loaders
from nflkit.certification.label_code import LabelCode
from nflkit.certification.loss_records import resolve_loss
from nflkit.certification.losses import LossSpec
from nflkit.certification.module_snapshot import find_changed_tensors, snapshot_tensors
from nflkit.compression.subspace.compressor import check_no_lazy_parameters
from nflkit.exceptions import CertificationError, StorageError, UnsupportedModelError
from nflkit.models.decoder_size import count_code_bits
from nflkit.models.serialization import MODEL_FILE, ModelCard, save_model
from nflkit.protocols import get_dataset_info
from nflkit.utils.io import find_free_path, to_record
from nflkit.utils.logging import UNSYNCED_LOG_OPTIONS
from nflkit.utils.validation import format_list, require

log = logging.getLogger("lightning.pytorch.nflkit")

_LOGGED_FIELDS = ("bound", "empirical_error", "bits")
_CHANGED_BY_SETUP_ATTRIBUTE = "_nflkit_changed_by_setup"


class PACBayesBound(Callback):
    """Certifies the error of the classifier that is decoded from a compression callback's message.

    After `fit`, `certificate` holds the result and the module holds the decoded weights.

    Args:
        prior: Origin of the initial weights: "untrained", "other-data" or "held-out".
        delta: Maximum probability that the bound does not hold, in the open interval (0, 1).
        data: Examples on which the empirical error is evaluated, without augmentation. Defaults to the
            training data.
        test_data: Examples for the test error that is reported with the bound.
        prior_data: Examples on which the prior was trained, used to check that they do not overlap `data`.
        predict: Function that maps the module and a batch's inputs to logits. By default, the module is
            called.
        allowance: Number of bits added for the choice of architecture, initial weights and preprocessing, in
            [0, 2³²).
        balanced: Whether the classes were balanced beforehand, so that the bound is on the balanced error.
        subsample: Number of random draws on which to evaluate the error, from 1 to 10⁸. None evaluates every
            example.
        smoothing: Weight of the uniform distribution that is mixed into the predictions for an additional
            bound on the log loss, in the open interval (0, 1). None omits that bound.
        compress_labels: Whether to also encode the labels of `data` with the classifier. The result is in
            `label_code`.
        every_n_epochs: Number of epochs between logged estimates of the bound, at least 1.
        dirpath: Output directory for the certificate, the message, the prior and the model. Defaults to
            a new subdirectory of the log directory.
        loss: The loss to certify, chosen before seeing the data: a `BoundedLoss`, a name, or a mapping such
            as `{"name": "top_k", "k": 3}`. None certifies the error of a single-label classifier.
        groups: The group of each example of the counted dataset, such as a patient. One random example of
            each group is counted, and the bound is on new groups. Defaults to the groups of a `TableData`.
        assume_independent: Whether to skip the checks for copies, repeated subjects, drift and overlap with
            the test data. The certificate records this.

    Attributes:
        config: Settings of the bound. `setup` sets `balanced` if the DataModule balances the classes.
        label_code: Code lengths of the labels, which `on_fit_end` sets with `compress_labels`.

    Raises:
        InputError: If an argument is out of range or, during `fit`, if the Trainer does not have exactly one
            compression callback, `dirpath` already contains a certificate, or a check finds that the
            certificate would be invalid. If the test data contradicts the bound, the model is saved first.

    Examples:
        >>> import nflkit
        >>> from lightning import Trainer
        >>> data = nflkit.TableData("sample")
        >>> model = nflkit.Classifier("thresholds", data.num_classes, data.input_shape)
        >>> compression = nflkit.SparseCompression(rounds=1)
        >>> bound = nflkit.PACBayesBound(prior="untrained")
        >>> Trainer(
        ...     max_epochs=0, callbacks=[compression, bound], accelerator="cpu", logger=False,
        ...     enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ... ).fit(model, data)
        >>> bound.certificate.empirical_error < bound.certificate.bound < 0.5
        True
    """

    stored_name = "PACBayesBound"

    def __init__(
        self,
        prior: Prior,
        delta: float = 0.05,
        *,
        data: Dataset | DataLoader | None = None,
        test_data: Dataset | DataLoader | None = None,
        prior_data: Dataset | DataLoader | None = None,
        predict: Predict = call_module,
        allowance: int = 32,
        balanced: bool = False,
        subsample: int | None = None,
        smoothing: float | None = None,
        compress_labels: bool = False,
        every_n_epochs: int = 1,
        dirpath: str | Path | None = None,
        loss: LossSpec | None = None,
        groups: Any = None,
        assume_independent: bool = False,
    ) -> None:
        self.config = BoundConfig(
            prior=prior,
            delta=delta,
            allowance=allowance,
            balanced=balanced,
            subsample=subsample,
            smoothing=smoothing,
            assume_independent=assume_independent,
        )
        require(every_n_epochs > 0, "every_n_epochs", f"must be at least 1, got {every_n_epochs}.")
        self.loss = resolve_loss(loss, self.config)
        require(
            self.loss is None or not compress_labels,
            "compress_labels",
            "must be False if loss is set, got True.",
        )
        self.data = data
        self.test_data = test_data
        self.prior_data = prior_data
        self.groups = groups
        self.predict = predict
        self.compress_labels = compress_labels
        self.every_n_epochs = every_n_epochs
        self.dirpath = dirpath
        self.label_code: LabelCode | None = None
        self.card: ModelCard | None = None  # metadata for rebuilding the module, set by a recipe
        self._certificate: Certificate | None = None
        self._certifier: Certifier | None = None
        self._loaded_state: dict[str, Any] = {}  # from a checkpoint, until the next fit starts
        self._has_checked_leaks = False

    @property
    def certificate(self) -> Certificate:
        """The certificate of the last fit. Raises `InputError` if there is none."""
        if self._certificate is not None:
            return self._certificate
        if self.dirpath is not None:  # a spawned process may have written it
            serialization.check_no_refusal(Path(self.dirpath))
            return serialization.read_certificate(Path(self.dirpath))
        raise CertificationError(
            "PACBayesBound has no certificate until fit has ended. With ddp_spawn, also set dirpath."
        )

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            compressions = [
                callback for callback in trainer.callbacks if isinstance(callback, CompressionCallback)
            ]
            if len(compressions) != 1:
                raise UnsupportedModelError(
                    "PACBayesBound needs one SubspaceCompression or SparseCompression in the Trainer's "
                    f"callbacks, got {len(compressions)}."
                )
            self._compression = compressions[0]
            self._check_dirpath()
            if get_dataset_info(trainer.datamodule).is_balanced and self.data is None:
                self.config = replace(self.config, balanced=True)
            check_no_lazy_parameters(pl_module)
            # The module's `setup` runs next, and often fits feature scalers to the data.
            self._pre_setup_snapshot = snapshot_tensors(pl_module)

    def _check_dirpath(self) -> None:
        if self.dirpath is None:
            return
        if Path(self.dirpath, serialization.CERTIFICATE_FILE).exists():
            raise StorageError(f"dirpath {self.dirpath} already holds a certificate. Choose another dirpath.")
        is_recipe_stage = self.card is not None  # which replaces the model of an interrupted attempt
        if not is_recipe_stage and Path(self.dirpath, MODEL_FILE).exists():
            raise StorageError(f"dirpath {self.dirpath} already holds {MODEL_FILE}. Choose another dirpath.")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._compression.attach_to_module(trainer, pl_module)
        self._certificate = None
        self._has_checked_leaks = False
        self._compression.deferred_metrics = []
        state = self.state_dict()
        is_same_module = self._certifier is not None and self._certifier.module is pl_module
        is_resuming = bool(state) if trainer.ckpt_path is not None else is_same_module
        if is_resuming != self._compression.is_resuming:
            names = ["PACBayesBound", type(self._compression).__name__]
            resuming_name, new_name = names if is_resuming else names[::-1]
            raise CertificationError(
                f"{resuming_name} is resuming a fit, but {new_name} has no saved prior. Reuse both of its "
                "callbacks, or pass ckpt_path to Trainer.fit."
            )
        if self._certifier is None or not is_same_module:
            # Only the names are passed: a resumed module has trained weights, and the prior is loaded below.
            encoded_names = list(self._compression.prior)
            self._certifier = Certifier(pl_module, encoded_names, self.config, self.predict, loss=self.loss)
        self._certifier.config = self.config
        if is_resuming:
            self._certifier.load_state_dict(state)
        self._loaded_state = {}

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._prepare_certifier(trainer, pl_module)

    def _prepare_certifier(self, trainer: Any, module: Any) -> Certifier:
        """Check for leaks and start the compression, once per fit."""
        assert self._certifier is not None
        if not self._has_checked_leaks:
            data, test_data = self._get_data(trainer)
            self._certifier.check_leaks(
                data=create_evaluation_set(module, data),
                test_data=_create_optional_set(module, test_data),
                prior_data=_create_optional_set(module, self.prior_data),
                groups=self.groups,
                device=trainer.strategy.root_device,
                known_problems=self._find_setup_changes(module),
                broadcast=trainer.strategy.broadcast,
            )
            self._has_checked_leaks = True
            self._compression.start_compression(trainer, self._certifier)
        return self._certifier

    def _get_data(self, trainer: Any) -> tuple[Any, Any]:
        """Return the counted and test data. The callback's arguments override the Trainer's."""
        loaders = get_certification_loaders(trainer.datamodule)
        data, test_data = loaders or (trainer.train_dataloader, None)
        if self.data is not None:
            data = self.data
        if self.test_data is not None:
            test_data = self.test_data
        return data, test_data

    def _find_setup_changes(self, module: Any) -> list[str]:
        """Report the tensors that the module's `setup` changed, since they may come from the data."""
        names = set(vars(module).get(_CHANGED_BY_SETUP_ATTRIBUTE, ()))
        if not self._compression.is_resuming:
            names.update(find_changed_tensors(self._pre_setup_snapshot, module))
        if not names:
            return []
        # Mark the module, because a second `setup` writes the same values and would show no change.
        vars(module)[_CHANGED_BY_SETUP_ATTRIBUTE] = names
        return [
            f"The module's setup changed {format_list(sorted(names), 5)}, perhaps to fit the data. "
            "Start from a new module that sets them in __init__, without the counted examples."
        ]

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (trainer.current_epoch + 1) % self.every_n_epochs or not trainer.loggers:
            return
        certifier = self._prepare_certifier(trainer, pl_module)
        estimate = certifier.estimate_bound(self._compression.create_message())
        log_metric = partial(pl_module.log, **UNSYNCED_LOG_OPTIONS)
        log_metric("certificate/empirical_error", estimate.empirical_error)
        log_metric("certificate/bits", float(estimate.bits))
        if not estimate.is_contradicted:
            log_metric("certificate/bound", estimate.bound, prog_bar=True)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        certifier = self._prepare_certifier(trainer, pl_module)
        message = self._compression.finish_compression(trainer, pl_module)
        card = self.card or create_model_card(pl_module, trainer.datamodule)
        log_directory = Path(trainer.log_dir or trainer.default_root_dir)  # a collective call on all ranks
        output_directory = Path(self.dirpath or find_free_path(log_directory / "certificate"))
        try:
            certificate = certifier.issue_certificate(message, create_prior_metadata(card, pl_module))
        except ContradictedBoundError as error:
            trainer.callback_metrics.pop("certificate/bound", None)
            self._save_model(trainer, pl_module, card, output_directory)
            if trainer.is_global_zero:
                serialization.write_refusal(output_directory, str(error))
            trainer.strategy.barrier()
            raise ContradictedBoundError(f"{error} The trained model is in {output_directory}") from None
        self._certificate = certificate
        if self.compress_labels:
            self.label_code = certifier.compress_labels(count_code_bits())
        certifier.clear_cached_predict()
        self._log_results(trainer, certificate)
        self._save_model(trainer, pl_module, card, output_directory)
        if trainer.is_global_zero:
            certifier.save_certificate(output_directory)
            log.info("%s The certificate is in %s", certificate.statement, output_directory)

    def _save_model(self, trainer: Any, module: Any, card: ModelCard, output_directory: Path) -> None:
        """Store the certified state, whose buffers can differ from those at the end of training."""
        update_final_checkpoints(trainer, module, self._compression.copy_encoded_weights(module))
        if trainer.is_global_zero:
            output_directory.mkdir(parents=True, exist_ok=True)
            save_model(module, card, output_directory)

    def _log_results(self, trainer: Any, certificate: Certificate) -> None:
        """Log the final metrics, after those that the compression deferred."""
        record = certificate.to_dict()
        metrics = {f"certificate/{key}": record[key] for key in _LOGGED_FIELDS}
        if self.label_code is not None:
            metrics |= {f"labels/{name}": value for name, value in to_record(self.label_code).items()}
        for name, value in metrics.items():
            trainer.callback_metrics[name] = torch.tensor(value, dtype=torch.float64)
        if not trainer.is_global_zero:
            return
        for values, step in [*self._compression.deferred_metrics, (metrics, trainer.global_step)]:
            for logger in trainer.loggers:
                logger.log_metrics(values, step)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded_state or self._certifier is None:
            return self._loaded_state
        return self._certifier.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded_state = state_dict


def _create_optional_set(module: Any, data: Dataset | DataLoader | None) -> EvaluationSet | None:
    return None if data is None else create_evaluation_set(module, data)
