"""Computation of a certificate from a prior, a message and data, used both to issue and to verify it.

The prior is the module before training, and the message encodes the trained weights. The classifier is always
decoded from the bytes of the message, so that the certificate is for exactly the weights that were paid for.
"""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from nflkit.certification.bound_config import BoundConfig, ErrorCounts
from nflkit.certification.certificate import Certificate
from nflkit.certification.counted_examples import CountedExamples
from nflkit.certification.evaluation import Predict, evaluate_model
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.losses import BoundedLoss, serialize_loss
from nflkit.certification.prior import PriorState
from nflkit.compression.codec import read_message
from nflkit.utils import portable_rng


@dataclass(frozen=True)
class EvaluationResult:
    """Evaluation results. The field names are the keyword arguments of `Certificate.issue`."""

    counts: ErrorCounts
    prior_counts: ErrorCounts | None
    test_counts: ErrorCounts | None
    example_count: int
    message_bits: dict[str, int]
    calibration_count: int
    sha256: dict[str, str]
    data_assumptions: list[str]
    loss: dict[str, Any] | None = None
    checks: tuple[str, ...] = ()
    is_grouped: bool = False
    is_deduplicated: bool = False

    def issue_certificate(self, config: BoundConfig) -> Certificate:
        return Certificate.issue(config, **vars(self))


class SelectedExamples(NamedTuple):
    """The examples that calibrate BatchNorm, those that are evaluated, and their count before subsampling."""

    calibration_set: EvaluationSet
    counted_set: EvaluationSet
    example_count: int


def select_examples(
    prior: PriorState, config: BoundConfig, data: EvaluationSet, hashes: dict[str, str]
) -> SelectedExamples:
    """Split `data` for a certificate. The digests "message" and "data" in `hashes` seed any subsample."""
    calibration_set, counted_set = prior.split_calibration_set(data, config.balanced)
    example_count = len(counted_set)
    if config.subsample is not None:
        label = f"draws/{hashes['message']}/{hashes['data']}"
        counted_set = counted_set.select(portable_rng.draw_integers(label, config.subsample, example_count))
    return SelectedExamples(calibration_set, counted_set, example_count)


def gather_evidence(
    module: nn.Module,
    *,
    predict: Predict,
    prior: PriorState,
    message: bytes,
    config: BoundConfig,
    data: CountedExamples,
    hashes: dict[str, str],
    loss: BoundedLoss | None = None,
) -> EvaluationResult:
    """Decode `message` into `module` and count its errors. `hashes` has the digests of prior and data."""
    decoded = read_message(message, prior.encoded_tensors)
    hashes = hashes | {"message": hashlib.sha256(message).hexdigest()}
    calibration_set, counted_set, example_count = select_examples(prior, config, data.examples, hashes)
    prior_counts = None
    if config.prior != "untrained" and decoded.uses_prior_weights:
        prior_counts = evaluate_model(prior.restore_module(module), predict, counted_set, loss)
    prior.decode_into(module, decoded, predict, calibration_set)
    return EvaluationResult(
        counts=evaluate_model(module, predict, counted_set, loss, config.smoothing),
        prior_counts=prior_counts,
        test_counts=evaluate_model(module, predict, data.test_examples, loss) if data.test_examples else None,
        example_count=example_count,
        message_bits={name: len(bits) for name, bits in decoded.encode_parts().items()},
        calibration_count=len(calibration_set),
        sha256=hashes,
        data_assumptions=data.list_assumptions(),
        loss=None if loss is None else serialize_loss(loss),
        checks=data.checks,
        is_grouped=data.is_grouped,
        is_deduplicated=data.is_deduplicated,
    )
