import json
import math

import pytest
import torch

from nflkit import DataError, SettingError
from nflkit.certification.losses import create_loss, serialize_loss

ABSOLUTE_ERROR = {"name": "absolute_error", "clip": 2}
CASES = [
    (
        {"name": "top_k", "k": 2},
        [[3, 2, 1], [3, 2, 1], [1, 1, 1], [9, 0, math.nan]],
        [1, 2, 0, 0],
        [0, 1, 1, 1],
    ),
    ("hamming", [[1, -1], [1, 1], [math.nan, -1]], [[1, 0], [0, 0], [0, 0]], [0, 1, 0.5]),
    ("subset", [[1, -1], [1, 1], [math.nan, -1]], [[1, 0], [1, 0], [0, 0]], [0, 1, 1]),
    (ABSOLUTE_ERROR, [[1.5], [9], [math.nan]], [1, 1, 1], [0.5, 2, 2]),
    ({"name": "squared_error", "clip": 2}, [[1.5], [9], [math.inf]], [1, 1, 1], [0.25, 4, 4]),
    ({"name": "tolerance", "tolerance": 1}, [[2], [2.5], [math.nan]], [1, 1, 1], [0, 1, 1]),
]


def compute_losses(spec, outputs, targets):
    loss = create_loss(spec)
    outputs = torch.tensor(outputs, dtype=torch.float32)
    targets = torch.tensor(targets)
    scores = loss.score_batch(outputs, targets).double()
    return loss.compute_losses(scores, targets.double().reshape(len(targets), -1), outputs.shape[1]).tolist()


@pytest.mark.parametrize(("spec", "outputs", "targets", "expected"), CASES)
def test_losses_match_their_definitions(spec, outputs, targets, expected):
    assert compute_losses(spec, outputs, targets) == expected


@pytest.mark.parametrize("spec", [case[0] for case in CASES] + ["log_loss"])
def test_a_builtin_loss_survives_serialization(spec):
    loss = create_loss(spec)
    assert create_loss(json.loads(json.dumps(serialize_loss(loss)))) == loss


@pytest.mark.parametrize(
    ("spec", "targets"),
    [("hamming", [[1, 2]]), ("hamming", [1]), (ABSOLUTE_ERROR, [[0, math.nan]]), (ABSOLUTE_ERROR, [0])],
)
def test_invalid_targets_are_rejected(spec, targets):
    with pytest.raises(DataError):
        compute_losses(spec, [[1, 1]], targets)


@pytest.mark.parametrize(
    "spec",
    [
        "mse",
        "absolute_error",
        {"name": "top_k", "k": 0},
        {"name": "tolerance", "tolerance": -1},
        torch.nn.MSELoss(),
    ],
)
def test_invalid_specs_are_rejected(spec):
    with pytest.raises(SettingError):
        create_loss(spec)
