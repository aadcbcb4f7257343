"""Certification in plain torch: snapshot the prior, check for leaks, and issue from a message.

The prior is the module's state before training. The message is a bit string that encodes the trained weights
relative to the prior. With probability 1 − δ, every classifier with a message of b bits has a risk of at most
about `empirical_error + √((b·ln 2 + ln(1/δ)) / 2n)`, where n is the number of counted examples; `bounds.py`
has the tighter forms that are used. A leak is any dependence on those examples that bypasses the message.

The examples pass through these stages:

1. The *input set* is the data that `check_leaks` receives.
2. The *independent set*, `data.examples`, keeps one example of each group or of each set of exact copies.
3. It is split into the *calibration set*, for BatchNorm statistics, and the *counted set*.
4. Errors are evaluated on the counted set, or on a random *subsample* of it.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from nflkit.certification.bound_config import BoundConfig, ErrorCounts
from nflkit.certification.certificate import Certificate
from nflkit.certification.checked_data import CheckedData
from nflkit.certification.contradiction import ContradictedBoundError, find_contradiction
from nflkit.certification.counted_examples import select_counted_examples
from nflkit.certification.evaluation import Predict, call_module, evaluate_model, get_device
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.evidence import gather_evidence, select_examples
from nflkit.certification.label_code import LabelCode, compress_labels
from nflkit.certification.leakage import find_leaks
from nflkit.certification.loss_records import resolve_loss
from nflkit.certification.losses import BoundedLoss, LossSpec
from nflkit.certification.module_snapshot import (
    DEPENDS_ON_ORIGINAL_MESSAGE,
    are_logits_close,
    compute_batch_logits,
    copy_module,
    depends_on_original,
    find_changed_attributes,
)
from nflkit.certification.prior import (
    PriorState,
    check_no_sync_batch_norm,
    get_module_state,
    set_module_state,
)
from nflkit.certification.serialization import CertificateBundle, write_certificate
from nflkit.compression.codec import Message, read_message
from nflkit.compression.subspace.compressor import check_no_lazy_parameters
from nflkit.exceptions import CertificationError
from nflkit.utils import portable_rng
from nflkit.utils.io import from_record, to_record
from nflkit.utils.random import fork_all_rngs
from nflkit.utils.validation import format_list, require_choice

Data = Dataset | DataLoader | EvaluationSet
ESTIMATE_SAMPLE_SIZE = 2048
# Evaluation uses forked RNGs, to leave training unaffected. The seeds differ, so that a random transform
# gives other data when the certificate is issued than it did in the checks, and is detected.
CHECK_SEED = 0
ISSUE_SEED = 1
CHANGED_STATE_MESSAGE = (
    "The data, or module state other than parameters and buffers, changed since training began."
)


@dataclass(frozen=True)
class BoundEstimate:
    """Estimate of a certificate's fields from a sample of the examples. It is not a guarantee."""

    bound: float
    empirical_error: float
    bits: int
    is_contradicted: bool = False  # by a sample of the test data


class Certifier:
    """Certifies the classifier that a message decodes to, in any training loop.

    Create it before training, because it stores the current state of `module` as the prior. Then call
    `check_leaks`, train, and call `issue_certificate`.

    Args:
        module: The classifier, without a wrapper of DDP or Fabric.
        encoded_names: Names of the parameters that the message encodes, in the message's order, or a mapping
            from those names to initial values that `module` must still have. Pass the `prior` of a
            `SubspaceCompressor` or a `SparseHeadSearch`, which is such a mapping.
        config: Settings of the bound.
        predict: Function that maps the module and a batch's inputs to logits. By default, the module is
            called.
        loss: The loss to certify, chosen before seeing the data: a `BoundedLoss`, a name, or a mapping such
            as `{"name": "top_k", "k": 3}`. None certifies the error of a single-label classifier.

    Attributes:
        module: The module in training. Only `issue_certificate` writes its weights.
        certified_copy: The copy that is evaluated. `check_leaks` resets it to the prior, and the methods
            that compute a bound decode a message into it.
        prior: The state of `module` at construction. `load_state_dict` replaces it.

    Raises:
        InputError: If a name is unknown, or `module` has lazy or SyncBatchNorm layers or cannot be copied.

    Examples:
        >>> import torch, nflkit
        >>> inputs = torch.randn(200, 4, generator=torch.manual_seed(0))
        >>> data = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())
        >>> model = torch.nn.Linear(4, 2)
        >>> search = nflkit.SparseHeadSearch(model, rounds=2)
        >>> certifier = nflkit.Certifier(model, search.prior, nflkit.BoundConfig("untrained"))
        >>> certifier.check_leaks(data)
        >>> certifier.issue_certificate(search.find_message(certifier)).bound < 0.5
        True
    """

    def __init__(
        self,
        module: nn.Module,
        encoded_names: Iterable[str] | Mapping[str, Tensor],
        config: BoundConfig,
        predict: Predict = call_module,
        *,
        loss: LossSpec | None = None,
    ) -> None:
        check_no_lazy_parameters(module)
        check_no_sync_batch_norm(module)
        self.module = module
        self.config = config
        self.predict = predict
        self.loss = resolve_loss(loss, config)
        # Computes the logits for certificates. `set_cached_predict` replaces it with a faster equivalent.
        self._issuing_predict = predict
        self.prior = PriorState.from_module(module, list(encoded_names))
        for name in self.prior.encoded_names:
            require_choice(name, self.prior.tensors, "encoded_names")
        if isinstance(encoded_names, Mapping):
            self.prior.check_initial_values(encoded_names)
        # This copy is certified, so that it has no state from training other than the message.
        self.certified_copy = copy_module(module)
        self._prior_logits: Tensor | None = None
        self._data: CheckedData | None = None
        self._bundle: CertificateBundle | None = None

    @property
    def data(self) -> CheckedData:
        """The data of the last successful `check_leaks`."""
        if self._data is None:
            raise CertificationError("Certifier has no checked data. Call check_leaks(data) before training.")
        return self._data

    def set_cached_predict(self, predict: Predict) -> None:
        """Issue with `predict`, which must give the same logits as `self.predict` on the checked data."""
        self._issuing_predict = predict

    def clear_cached_predict(self) -> None:
        """Undo `set_cached_predict`, which releases any features that its function holds."""
        self._issuing_predict = self.predict

    def check_leaks(
        self,
        data: Data,
        test_data: Data | None = None,
        prior_data: Data | None = None,
        *,
        groups: Any = None,
        device: torch.device | None = None,
        known_problems: Iterable[str] = (),
        broadcast: Callable[[list[str]], list[str]] | None = None,
    ) -> None:
        """Set the data to certify on, and check for conditions that would invalidate the certificate.

        Args:
            data: Examples on which the errors are counted, without augmentation.
            test_data: Examples for the test error that is reported with the bound.
            prior_data: Examples on which the prior was trained, which must not overlap `data`.
            groups: The group of each example of `data`'s dataset, such as a patient. One random example of
                each group is counted, and the bound is on new groups. Exact copies count once without it.
            device: Device for the evaluation. Defaults to that of the module.
            known_problems: Problems that the caller has found, to report with the others.
            broadcast: Function that returns rank 0's argument on every rank, such as `fabric.broadcast`.

        Raises:
            CertificationError: If a leak is found, or the examples are not independent. The message has the
                remedies.
        """
        self._data = None
        self.clear_cached_predict()
        device = device or get_device(self.module)
        input_set = _convert_data(data)
        test_set = None if test_data is None else _convert_data(test_data)
        prior_set = None if prior_data is None else _convert_data(prior_data)
        problems = [*known_problems, *self._find_problems(input_set, prior_set, device)]
        if broadcast is not None:
            # Use rank 0's result: DDP overwrites the weights of the other ranks, which is not leakage.
            problems = broadcast(problems)
        if problems:
            raise CertificationError("\n- ".join(["A certificate would not be valid:", *problems]))
        # Restore the prior again, because the checks run the copy and may modify its tensors.
        self.prior.restore_module(self.certified_copy)
        self._data = self._create_checked_data(input_set, test_set, groups, device)

    def _find_problems(
        self, input_set: EvaluationSet, prior_set: EvaluationSet | None, device: torch.device
    ) -> list[str]:
        """Reset `certified_copy` to the prior, and return a description of each leak."""
        with fork_all_rngs(CHECK_SEED, device):
            self.prior.restore_module(self.certified_copy.to(device))
            first_batch = next(input_set.iterate_target_batches(device))
            state_problems = self._find_external_state(first_batch, device)
            leaks = find_leaks(
                self.certified_copy,
                self.predict,
                self.prior,
                self.config,
                data=input_set,
                prior_data=prior_set,
                loss=self.loss,
            )
        return [*state_problems, *leaks]

    def _create_checked_data(
        self, input_set: EvaluationSet, test_set: EvaluationSet | None, groups: Any, device: torch.device
    ) -> CheckedData:
        """Select the independent set, and record its digest so that later changes are detected."""
        with fork_all_rngs(CHECK_SEED, device):
            selection = select_counted_examples(input_set, test_set, self.config, groups)
            independent_set = selection.examples
            first_batch = next(independent_set.iterate_target_batches(device))
            return CheckedData(selection, independent_set.compute_sha256(), first_batch, device)

    def _find_external_state(self, batch: tuple[Any, Tensor], device: torch.device) -> list[str]:
        """Return the problems that show the copy's output to depend on more than the prior."""
        logits = compute_batch_logits(self.certified_copy, self.predict, batch)
        if self._prior_logits is None:  # the first check records the reference for a resumed run
            self._prior_logits = logits
        problems = []
        if not are_logits_close(logits, self._prior_logits):
            problems.append(CHANGED_STATE_MESSAGE)
        if self._does_copy_call_module(batch, logits, device):
            problems.append(DEPENDS_ON_ORIGINAL_MESSAGE)
        return problems

    def _does_copy_call_module(self, batch: tuple[Any, Tensor], logits: Tensor, device: torch.device) -> bool:
        with fork_all_rngs(CHECK_SEED, device):
            repeated_logits = compute_batch_logits(self.certified_copy, self.predict, batch)
        if not are_logits_close(logits, repeated_logits):  # `find_leaks` reports random predictions
            return False
        return depends_on_original(self.certified_copy, self.module, self.predict, batch)

    def estimate_bound(self, message: Message) -> BoundEstimate:
        """Estimate the bound of `message` from at most 2,048 examples. The module is not modified."""
        # A stratified split would read every label, and an estimate does not need exact balance.
        calibration_set, counted_set = self.prior.split_calibration_set(self.data.examples, balanced=False)
        example_count = len(counted_set)
        test_examples = self.data.test_examples
        with fork_all_rngs(CHECK_SEED, self.data.device):
            self.prior.decode_into(self.certified_copy, message, self.predict, calibration_set)
            counts = self._evaluate_sample(counted_set)
            test_counts = self._evaluate_sample(test_examples) if test_examples else None
        bits = 8 * len(message.to_bytes()) + sum(self.config.extra_bits.values())
        config = replace(self.config, subsample=None)
        bound = config.compute_risk_bound(
            error_count=counts.error_rate * example_count,
            sample_count=example_count,
            example_count=example_count,
            bits=bits,
            loss_range=counts.loss_range,
        )
        contradiction = None
        if test_counts is not None:
            contradiction = find_contradiction(
                bound, test_counts.error_rate, test_counts.example_count, test_counts.loss_range
            )
        return BoundEstimate(bound, counts.error_rate, bits, is_contradicted=contradiction is not None)

    def _evaluate_sample(self, examples: EvaluationSet) -> ErrorCounts:
        order = portable_rng.draw_permutation("progress", len(examples))
        sample = examples.select(order[:ESTIMATE_SAMPLE_SIZE])
        return evaluate_model(self.certified_copy, self.predict, sample, self.loss)

    def issue_certificate(self, message: Message | bytes, card: dict[str, Any] | None = None) -> Certificate:
        """Certify the classifier that `message` decodes to, and load that classifier into the module.

        Args:
            message: The encoded weights, or their serialization.
            card: Description from which nflkit can build the module, which is stored with the prior.

        Returns:
            The certificate. `save_certificate` writes it.

        Raises:
            CertificationError: If `check_leaks` has not succeeded, the data has changed since then, or the
                module's predictions depend on state that the message does not encode.
            ContradictedBoundError: If the test data contradicts the bound. The module still holds the
                decoded classifier.
        """
        self._bundle = None
        data = self.data
        content = message if isinstance(message, bytes) else message.to_bytes()
        prior = replace(self.prior, card=card)
        with fork_all_rngs(ISSUE_SEED, data.device):
            data.check_unchanged()
            hashes = {"prior": hashlib.sha256(prior.to_bytes()).hexdigest()} | data.compute_digests()
            evidence = gather_evidence(
                self.certified_copy,
                predict=self._issuing_predict,
                prior=prior,
                message=content,
                config=self.config,
                data=data.counted,
                hashes=hashes,
                loss=self.loss,
            )
        set_module_state(self.module, get_module_state(self.certified_copy))
        self._check_module_matches_copy()
        certificate = evidence.issue_certificate(self.config)
        if certificate.contradiction is not None:
            raise ContradictedBoundError(f"No certificate was issued. {certificate.contradiction}")
        self._bundle = CertificateBundle(certificate, content, prior)
        return certificate

    def _check_module_matches_copy(self) -> None:
        """Raise if the module predicts differently from the copy, although their tensors are equal."""
        data = self.data
        module_copy = copy_module(self.module).to(data.device)
        module_logits = compute_batch_logits(module_copy, self.predict, data.first_batch)
        certified_logits = compute_batch_logits(self.certified_copy, self._issuing_predict, data.first_batch)
        if are_logits_close(module_logits, certified_logits):
            return
        names = find_changed_attributes(self.certified_copy, module_copy)
        details = f" Changed attributes: {format_list(names, 5)}." if names else ""
        raise CertificationError(
            f"{type(self.module).__name__} learned state outside its weights, which the message does not "
            f"encode.{details} Make that state a constant or a parameter, or do not use it in eval mode."
        )

    def _get_bundle(self) -> CertificateBundle:
        if self._bundle is None:
            raise CertificationError("Certifier has no certificate. Call issue_certificate(message) first.")
        return self._bundle

    def compress_labels(self, code_bits: int = 0) -> LabelCode:
        """Encode the counted labels with the classifier that `issue_certificate` has just decoded.

        Args:
            code_bits: Size of the decoder's source code in bits, which is only reported.
        """
        _, counted_set = self.prior.split_calibration_set(self.data.examples, self.config.balanced)
        model_bits = self._get_bundle().certificate.bits
        return compress_labels(
            self.certified_copy,
            self._issuing_predict,
            counted_set,
            model_bits=model_bits,
            code_bits=code_bits,
        )

    def compute_loss_bound(self, loss: BoundedLoss, delta: float) -> float:
        """Bound the expectation of `loss` for the classifier of the last certificate.

        The bound uses that certificate's `bits` and counted examples. The certificate does not change.

        Args:
            loss: The per-example loss. It must be chosen without reference to the counted examples.
            delta: Probability that this bound fails, in the open interval (0, 1). It holds jointly with the
                certificate's bound with probability `1 − delta − certificate.delta`.

        Returns:
            An upper bound on the mean loss on new data, within `loss.get_range`.

        Raises:
            InputError: If there is no certificate, the data has changed since it was issued, `delta` is out
                of range, or `loss` has an invalid range or a value outside it.
        """
        bundle = self._get_bundle()
        certificate = bundle.certificate
        config = replace(certificate.terms, delta=delta)
        data = self.data
        if data.sha256 != certificate.sha256["data"]:
            raise CertificationError(
                "check_leaks received other data after issuing. Call issue_certificate again."
            )
        with fork_all_rngs(ISSUE_SEED, data.device):
            data.check_unchanged()
            calibration_set, subsample, example_count = select_examples(
                bundle.prior, config, data.examples, certificate.sha256
            )
            # Decode again, because `check_leaks` and `estimate_bound` overwrite the copy's weights.
            message = read_message(bundle.message, bundle.prior.encoded_tensors)
            bundle.prior.decode_into(self.certified_copy, message, self._issuing_predict, calibration_set)
            counts = evaluate_model(self.certified_copy, self._issuing_predict, subsample, loss)
        return config.compute_risk_bound(
            error_count=counts.error_count,
            sample_count=counts.example_count,
            example_count=example_count,
            bits=certificate.bits,
            loss_range=counts.loss_range,
        )

    def save_certificate(self, output_directory: str | Path) -> None:
        """Write the last certificate, its message and its prior for `nflkit.verify`, replacing any others."""
        bundle = self._get_bundle()
        write_certificate(Path(output_directory), bundle.certificate, bundle.message, bundle.prior.to_bytes())

    def state_dict(self) -> dict[str, Any]:
        """Return the prior, for a checkpoint."""
        return {"prior": to_record(self.prior), "logits": self._prior_logits}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the prior from a checkpoint. `check_leaks` must be called again."""
        self.prior = from_record(PriorState, state_dict["prior"])
        self._prior_logits = state_dict["logits"]
        self._data = None


def _convert_data(data: Data) -> EvaluationSet:
    return data if isinstance(data, EvaluationSet) else EvaluationSet.from_data(data)
