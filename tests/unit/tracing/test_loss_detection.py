import pytest
import torch
from torch import nn
from torch.nn import functional as F

from nflkit.functional.paths import Paths
from tests.helpers.traced_steps import create_causal_model, trace_step


@pytest.mark.parametrize("is_auxiliary_first", [False, True])
@pytest.mark.parametrize(
    "compute_auxiliary_loss",
    [
        lambda logits, batch: F.mse_loss(logits, torch.zeros_like(logits)),
        lambda logits, batch: F.cross_entropy(logits, batch[0][:, :3].softmax(1)),
        lambda logits, batch: F.cross_entropy(logits, logits.argmax(1)),
        lambda logits, batch: F.cross_entropy(logits, batch[1].view(-1)),
    ],
)
def test_auxiliary_loss_keeps_main_targets(compute_auxiliary_loss, is_auxiliary_first):
    model = nn.Linear(6, 3)
    labels = torch.arange(12) % 3

    def compute_loss(batch):
        logits = model(batch[0])
        if is_auxiliary_first:
            return compute_auxiliary_loss(logits, batch) + F.cross_entropy(logits, batch[1])
        return F.cross_entropy(logits, batch[1]) + compute_auxiliary_loss(logits, batch)

    [(_, target)] = trace_step(model, (torch.randn(12, 6), labels), compute_loss).targets
    assert torch.equal(target, labels)


def test_auxiliary_loss_keeps_targets_of_inner_loss():
    model = create_causal_model()

    def compute_loss(tokens):
        output = model(input_ids=tokens, labels=tokens)
        return output.loss + F.mse_loss(output.logits, torch.zeros_like(output.logits))

    step = trace_step(model, torch.tensor([[1, 2, 3], [4, 5, 6]]), compute_loss)
    assert step.targets[0][1].tolist() == [[2, 3, -100], [5, 6, -100]]


def compute_info_nce(first, second):
    return F.cross_entropy(F.normalize(first) @ F.normalize(second).T / 0.1, torch.arange(len(first)))


def compute_masked_nt_xent(first, second):
    first = F.normalize(first)
    second = F.normalize(second)
    off_diagonal = ~torch.eye(len(first), dtype=torch.bool)
    negatives = torch.einsum("nc,mc->nm", first, first)[off_diagonal].view(len(first), -1)
    logits = torch.cat([torch.einsum("nc,mc->nm", first, second), negatives], 1)
    return F.cross_entropy(logits, torch.arange(len(first)))


def compute_cosine_nt_xent(first, second):
    embeddings = torch.cat([first, second])
    similarities = F.cosine_similarity(embeddings[:, None], embeddings[None], dim=-1)
    return -similarities.log_softmax(1).diagonal(len(first)).mean()


def compute_memory_bank_loss(first, second):
    first = F.normalize(first)
    positives = torch.einsum("nc,nc->n", [first, F.normalize(second).detach()])
    logits = torch.cat([positives[:, None], first @ torch.eye(4)], 1)
    return F.cross_entropy(logits, torch.zeros(len(first), dtype=torch.long))


@pytest.mark.parametrize(
    "loss_fn", [compute_info_nce, compute_memory_bank_loss, compute_masked_nt_xent, compute_cosine_nt_xent]
)
def test_contrastive_loss_yields_unanchored_embedding(loss_fn):
    encoder = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    views = torch.randn(4, 6).expand(2, 4, 6)  # equal, since either view may be interpolated
    step = trace_step(encoder, list(views), lambda batch: loss_fn(*map(encoder, batch)))
    paths = Paths(torch.tensor([0]), torch.tensor([1]), torch.tensor([[0.5]]))
    assert step.targets == []
    torch.testing.assert_close(step.along(paths), F.normalize(encoder(views[0, :2].mean(0, keepdim=True))))


def test_similarity_to_class_prototypes_is_classification():
    encoder = nn.Linear(6, 4)
    class_features = torch.randn(3, 6)

    def compute_loss(batch):
        return F.cross_entropy(encoder(batch[0]) @ encoder(class_features).T, batch[1])

    step = trace_step(encoder, (torch.randn(5, 6), torch.randint(3, (5,))), compute_loss)
    assert step.outputs.shape == (5, 3)
    assert step.targets
