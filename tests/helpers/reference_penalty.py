"""A reference implementation of the Effective Degree penalty that shares no code with nflkit."""

import copy
import math

import numpy as np
import torch
from numpy.polynomial.chebyshev import chebvander
from torch import nn
from torch.utils.data import DataLoader

WEIGHT = 0.7
NUM_PATHS = 4
REGULARIZER_OPTIONS = {"weight": WEIGHT, "num_paths": NUM_PATHS, "start": 0.25, "ramp": 0.3}


def sample_paths(trainer, row_count, anchored):
    """Return the index pairs and nodes that EDRegularizer samples for the current batch."""
    position = [torch.initial_seed(), trainer.global_rank, trainer.fit_loop.epoch_loop.total_batch_idx]
    seed = np.random.SeedSequence([*position, *b"EDRegularizer"]).generate_state(1)[0]
    generator = torch.Generator().manual_seed(int(seed))
    half = row_count // 2
    pairs = []
    while len(pairs) < NUM_PATHS:
        order = torch.randperm(row_count, generator=generator).tolist()
        pairs += zip(order[:half], order[half : 2 * half], strict=True)
    offsets = torch.rand(NUM_PATHS, 4, generator=generator, dtype=torch.float64).numpy()
    nodes = (1 - np.cos((np.arange(4) + offsets) * np.pi / 4)) / 2
    if anchored:
        nodes[:, 0], nodes[:, -1] = 0, 1
    return pairs[:NUM_PATHS], nodes


def compute_reference_penalty(module, compute_outputs, inputs, anchors=None, weights=None):
    """Return the penalty for the current batch, multiplied by its scheduled weight.

    `compute_outputs(points, starts, ends)` returns a tensor of shape `(points, outputs)`. `weights`
    holds the loss's weight of each example.
    """
    if len(inputs) < 2:
        return 0.0
    pairs, nodes = sample_paths(module.trainer, len(inputs), anchors is not None)
    if weights is not None:  # each row has a share of the ends in proportion to its integer weight
        repeated_rows = np.repeat(np.arange(len(inputs)), weights)
        rows = [
            repeated_rows[math.ceil((i + 0.5) * len(repeated_rows) / len(inputs)) - 1]
            for i in range(len(inputs))
        ]
        pairs = [(rows[i], rows[j]) for i, j in pairs]
    evaluated_nodes = nodes if anchors is None else nodes[:, 1:-1]
    path_points = [
        (i, j, float(a)) for (i, j), alphas in zip(pairs, evaluated_nodes, strict=True) for a in alphas
    ]
    points = torch.stack([inputs[i].lerp(inputs[j], a) for i, j, a in path_points])

    training_flags = {submodule: submodule.training for submodule in module.modules()}
    batchnorm_buffers = {
        submodule: copy.copy(submodule._buffers)
        for submodule in training_flags
        if isinstance(submodule, nn.BatchNorm1d)
    }
    for submodule in training_flags:
        submodule.training = submodule.training and submodule in batchnorm_buffers
    for submodule in batchnorm_buffers:
        submodule._buffers.update({name: buffer.clone() for name, buffer in submodule._buffers.items()})
    values = compute_outputs(points, [i for i, _, _ in path_points], [j for _, j, _ in path_points])
    for submodule, flag in training_flags.items():
        submodule.training = flag
    for submodule, buffers in batchnorm_buffers.items():
        submodule._buffers.update(buffers)

    total = 0
    for (i, j), alphas, path_values in zip(pairs, nodes, values.double().chunk(NUM_PATHS), strict=True):
        if isinstance(anchors, torch.Tensor):
            path_values = torch.cat([anchors[i][None], path_values, anchors[j][None]])
        basis = chebvander(2 * alphas - 1, 3)
        solver = np.linalg.solve(basis.T @ basis + np.diag([0, 1e-3, 1e-3, 1e-3]), basis.T)
        total = total + (torch.from_numpy(solver) @ path_values).abs().sum(1) @ torch.arange(4.0).double()
    trainer = module.trainer
    batch_count = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
    ramp_batch_count = max(0, trainer.fit_loop.epoch_loop.total_batch_idx + 1 - batch_count // 4)
    progress = ramp_batch_count / max(1, 0.3 * batch_count)
    if trainer.max_steps > 0:  # as lr_find sets it
        progress = 1
    return WEIGHT * math.sin(math.pi / 2 * min(1, progress)) * (total / NUM_PATHS).float()


def create_loader(examples, batch_size=8):
    return DataLoader(examples, batch_size=batch_size)


def assert_matches_reference(actual, expected, unpenalized, tolerance=1e-5):
    """Assert that `actual` is within `tolerance` of `expected`, and `unpenalized` is over 10 times as far."""
    actual, expected, unpenalized = (
        torch.cat([value.flatten().double() for value in state.values()])
        for state in (actual, expected, unpenalized)
    )
    assert (actual - expected).abs().max() <= tolerance
    assert (unpenalized - expected).abs().max() > 10 * tolerance
