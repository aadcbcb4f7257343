"""The data of a `Certifier`, and detection of changes to it during training."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nflkit.certification.counted_examples import CountedExamples
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.leakage import RANDOM_DATA_MESSAGE, flatten_batch
from nflkit.exceptions import CertificationError


@dataclass(frozen=True)
class CheckedData:
    """Data that passed the leak checks, with the values that detect a later change."""

    counted: CountedExamples
    sha256: str
    first_batch: tuple[Any, Tensor]
    device: torch.device

    @property
    def examples(self) -> EvaluationSet:
        return self.counted.examples

    @property
    def test_examples(self) -> EvaluationSet | None:
        return self.counted.test_examples

    def check_unchanged(self) -> None:
        """Raise `CertificationError` if the examples or their transfer hooks now give other values."""
        if self.examples.compute_sha256() != self.sha256:
            raise CertificationError(RANDOM_DATA_MESSAGE)
        first_batch = next(self.examples.iterate_target_batches(self.device))
        if not torch.equal(flatten_batch(first_batch), flatten_batch(self.first_batch)):
            raise CertificationError(
                "The output of a batch transfer hook changed during training, and the message does not "
                "encode that state. Make on_before_batch_transfer, transfer_batch_to_device and "
                "on_after_batch_transfer depend only on the batch unless trainer.training is true."
            )

    def compute_digests(self) -> dict[str, str]:
        digests = {"data": self.sha256}
        if self.test_examples:
            digests["test"] = self.test_examples.compute_sha256()
        return digests
