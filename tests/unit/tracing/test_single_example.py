import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit import EDRegularizedLoss, EDRegularizer
from nflkit.exceptions import UnsupportedModelError
from nflkit.functional.paths import Paths
from nflkit.tracing.single_example import ExamplePairer
from tests.helpers import create_quiet_trainer
from tests.helpers.module_styles import PlainModule, create_mlp
from tests.helpers.reference_penalty import create_loader
from tests.helpers.traced_steps import create_causal_model, trace_step

PATH = Paths(torch.tensor([0]), torch.tensor([1]), torch.tensor([[0.25, 0.75]]))


def pair_last_step(model, batches, compute_loss, seeds=None):
    pairer = ExamplePairer()
    for seed, batch in zip(seeds or range(len(batches)), batches, strict=True):
        step = trace_step(model, batch, compute_loss)
        step.seed = seed
        paired_step = pairer.pair_step(step)
    return paired_step


def pair_sequences(model, *sequences):
    batches = [
        {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([tokens])} for tokens in sequences
    ]
    return pair_last_step(model, batches, lambda batch: model(**batch).loss)


@pytest.mark.parametrize(
    ("previous", "resized"), [([7, 8, 9], [7, 8, 9, 7]), ([7, 8, 9, 10, 11, 12], [7, 8, 9, 10])]
)
def test_path_runs_to_resized_previous_sequence(previous, resized):
    model = create_causal_model()
    step = pair_sequences(model, previous, [1, 2, 3, 4])
    start, end = model.get_input_embeddings()(torch.tensor([[1, 2, 3, 4], resized]))
    expected = model(inputs_embeds=torch.stack([start.lerp(end, 0.25), start.lerp(end, 0.75)])).logits
    torch.testing.assert_close(step.along(PATH), expected)


def test_targets_beyond_previous_sequence_are_ignored():
    step = pair_sequences(create_causal_model(), [7, 8, 9], [1, 2, 3, 4])
    assert step.targets[0][1].tolist() == [[2, 3, 4, -100], [8, 9, -100, -100]]
    assert step.target_weights.tolist() == [[1, 1, 1, 0], [1, 1, 0, 0]]


def test_repeated_step_keeps_its_partner():
    model = nn.Linear(6, 3)
    first, second = ((torch.randn(1, 6), torch.tensor([label])) for label in (1, 2))
    step = pair_last_step(
        model, [first, second, second], lambda batch: F.cross_entropy(model(batch[0]), batch[1]), [5, 6, 6]
    )
    assert step.targets[0][1].tolist() == [2, 1]


def compute_gradient(model, compute_loss, batches, **options):
    regularized_loss = EDRegularizedLoss(model, compute_loss, 10, weight=0.8, random_nodes=False, **options)
    for batch_index, batch in enumerate(batches, start=10 - len(batches)):
        model.zero_grad()
        loss = regularized_loss(batch, batch_index)
    (loss - compute_loss(batch)).backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("loss_fn", "output_count", "targets"),
    [
        (F.cross_entropy, 3, torch.tensor([0, 2])),
        (lambda x, y: F.cross_entropy(x.squeeze(), y.squeeze()), 3, torch.tensor([0, 2])),
        (
            lambda x, y: F.binary_cross_entropy_with_logits(x.squeeze(), y.squeeze()),
            1,
            torch.tensor([0.0, 1]),
        ),
        (F.mse_loss, 2, torch.tensor([[0.5, 1], [2, -1]])),
    ],
)
def test_consecutive_examples_have_gradient_of_batch_of_two(loss_fn, output_count, targets):
    model = create_mlp(6, output_count).eval()
    inputs = torch.randn(2, 6)

    def compute_loss(batch):
        return loss_fn(model(batch[0]), batch[1])

    actual = compute_gradient(model, compute_loss, list(zip(inputs.split(1), targets.split(1), strict=True)))
    torch.testing.assert_close(actual, compute_gradient(model, compute_loss, [(inputs, targets)]))


def test_indexed_batch_axis_is_rejected():
    model = nn.Linear(6, 3)
    batch = torch.randn(1, 5, 6), torch.randint(3, (1, 5))
    step = pair_last_step(model, [batch], lambda batch: F.cross_entropy(model(batch[0])[0], batch[1][0]))
    with pytest.raises(UnsupportedModelError, match="Keep the batch axis"):
        step.along(PATH)


def test_network_that_mixes_rows_is_rejected():
    model = nn.Linear(6, 3)
    batch = torch.arange(0.0, 60, 10)[None], torch.tensor([1])
    with pytest.raises(UnsupportedModelError, match="adding a row"):
        compute_gradient(model, lambda batch: F.cross_entropy(model(batch[0]).flip(0), batch[1]), [batch])


class CausalModule(PlainModule):
    def build_layers(self):
        self.net = create_causal_model().train()

    def compute_loss(self, batch):
        return self.net(input_ids=batch, labels=batch).loss


def test_callback_regularizes_sequences_of_different_lengths_under_accumulation():
    def train_module(callbacks):
        torch.manual_seed(0)
        module = CausalModule()
        sequences = [torch.randint(20, (length,)) for length in (5, 9, 3, 7, 7, 4)]
        trainer = create_quiet_trainer(max_epochs=1, accumulate_grad_batches=3, callbacks=callbacks)
        trainer.fit(module, create_loader(sequences, batch_size=1))
        return module.net.lm_head.weight

    difference = train_module([EDRegularizer(weight=0.8)]) - train_module([])
    assert 1e-3 < difference.abs().max() < 1
