"""The columns that a table classifier relies on, found by permuting each one."""

import numpy as np
import torch
from torch import Tensor

from nflkit.certification.evaluation import call_module
from nflkit.data.tabular.encoding import EncodedRows, TableEncoder
from nflkit.runs.predict import StoredClassifier
from nflkit.utils import portable_rng

MAX_SAMPLE_SIZE = 1_000
MIN_SAMPLE_SIZE = 100
MAX_EVALUATED_ROWS = 50_000  # over all columns


def compute_column_importances(classifier: StoredClassifier, encoded: EncodedRows) -> dict[str, float]:
    """Return each column's fraction of the total change in the probabilities, in descending order.

    A column that changes nothing is omitted.
    """
    assert isinstance(classifier.input_format, TableEncoder)
    input_columns = np.array(classifier.input_format.get_input_columns())
    names = list(dict.fromkeys(input_columns.tolist()))
    sample_size = min(MAX_SAMPLE_SIZE, max(MIN_SAMPLE_SIZE, MAX_EVALUATED_ROWS // len(names)))
    rows = portable_rng.draw_permutation("importance", len(encoded.ranks))[:sample_size]
    inputs = encoded.create_inputs(rows)
    shifted_inputs = inputs.roll(1, dims=0)
    probabilities = _compute_probabilities(classifier, inputs)
    changes = {}
    for name in names:
        permuted_inputs = torch.where(torch.from_numpy(input_columns == name), shifted_inputs, inputs)
        change = (_compute_probabilities(classifier, permuted_inputs) - probabilities).abs().sum()
        if change > 0:
            changes[name] = float(change)
    total_change = sum(changes.values())
    return {name: changes[name] / total_change for name in sorted(changes, key=lambda name: -changes[name])}


@torch.inference_mode()
def _compute_probabilities(classifier: StoredClassifier, inputs: Tensor) -> Tensor:
    return call_module(classifier.model, inputs.to(classifier.device)).softmax(1)
