"""LightningModules in the styles that the tracer supports, each with its reference penalty."""

import torch
import transformers
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from tests.helpers import create_quiet_trainer
from tests.helpers.reference_penalty import compute_reference_penalty, create_loader


def create_mlp(in_features=6, out_features=3):
    return nn.Sequential(nn.Linear(in_features, 12), nn.Tanh(), nn.Dropout(0.1), nn.Linear(12, out_features))


class PlainModule(LightningModule):
    """`compute_loss` is the user's code, and `compute_penalty` is the reference penalty for it."""

    expected_log = "softmax outputs of Sequential, along inputs (8, 6), anchored"
    regularizer_options = None
    class_weights = None

    def __init__(self, penalized=False):
        super().__init__()
        self.penalized = penalized
        self.build_layers()

    def build_layers(self):
        self.net = create_mlp()

    def create_example(self):
        return torch.randn(6), torch.randint(3, ())

    def compute_loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def compute_logits(self, x):
        return self.net(x)

    def compute_penalty(self, batch):
        return compute_reference_penalty(
            self,
            lambda x, *_: self.compute_logits(x).softmax(1),
            batch[0],
            F.one_hot(batch[1], 3),
            None if self.class_weights is None else [self.class_weights[label] for label in batch[1]],
        )

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        return {"loss": loss + self.compute_penalty(batch) if self.penalized else loss}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


class WithForward(PlainModule):
    expected_log = "of WithForward"

    def forward(self, x):
        return F.log_softmax(F.dropout(self.net(x), 0.2, self.training), 1)

    def compute_loss(self, batch):
        return F.nll_loss(self.forward(batch[0]), batch[1])


class Preprocesses(PlainModule):
    def create_example(self):
        return torch.randint(256, (2, 3), dtype=torch.uint8), torch.randint(3, ())

    def preprocess_pixels(self, pixels):
        return (pixels.view(len(pixels), -1) / 255).sqrt()

    def compute_loss(self, batch):
        return super().compute_loss((self.preprocess_pixels(batch[0]), batch[1]))

    def compute_penalty(self, batch):
        return super().compute_penalty((self.preprocess_pixels(batch[0]), batch[1]))


class LayersInTheStep(PlainModule):
    expected_log = "of Linear → BatchNorm1d → Linear"
    class_weights = (1, 2, 3)

    def build_layers(self):
        self.first = nn.Linear(6, 8)
        self.norm = nn.BatchNorm1d(4)
        self.last = nn.Linear(8, 3)
        self.drop = nn.Dropout(0.3)
        self.criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]))
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.skip = nn.Parameter(torch.randn(6, 3))

    def compute_logits(self, x):
        hidden = self.norm(self.first(x).view(len(x), 4, 2)).reshape((x.size(0), 8))
        total = torch.zeros(len(x), 3)
        total += self.last(self.drop(F.relu(hidden)))
        total[:, 0] = 2 * total[:, 0]
        return total / self.temperature.exp() + x @ self.skip

    def compute_loss(self, batch):
        return self.criterion(self.compute_logits(batch[0]), batch[1])


class FrozenBackbone(PlainModule):
    expected_log = "of Sequential → Linear"

    def build_layers(self):
        self.net = create_mlp(6, 5)
        self.head = nn.Linear(5, 3)

    def compute_logits(self, x):
        with torch.no_grad():
            features = self.net(x)
        return self.head(features)

    def compute_loss(self, batch):
        return F.cross_entropy(self.compute_logits(batch[0]), batch[1])


class DictsAndTuples(PlainModule):
    expected_log = "softmax outputs of DictsAndTuples"

    def create_example(self):
        return {
            "id": torch.randint(99, ()),
            "label": torch.randint(3, ()),
            "image": torch.randn(6),
            "file": "a.png",
        }

    def forward(self, batch):
        logits = self.net(batch["image"])
        return {"features": 2 * batch["image"], "heads": (-logits, logits)}

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch)["heads"][1], batch["label"])

    def compute_penalty(self, batch):
        return super().compute_penalty((batch["image"], batch["label"]))


class AuxiliaryHead(PlainModule):
    expected_log = "anchored to the targets"

    def forward(self, x):
        return (self.net(x), self.net(-x)) if self.training else self.net(x)

    def compute_loss(self, batch):
        return sum(F.cross_entropy(head, batch[1]) for head in self(batch[0]))


class CustomLoss(PlainModule):
    def compute_loss(self, batch):
        return -self.net(batch[0]).log_softmax(1).gather(1, batch[1][:, None]).mean()


class FeaturesFirst(PlainModule):
    expected_log = "softmax outputs of FeaturesFirst"

    class Focal(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("alpha", torch.tensor([1.0, 2.0, 3.0]))

        def forward(self, logits, y):
            return -self.alpha[y] * logits.log_softmax(-1).gather(1, y[:, None])[:, 0]

    def build_layers(self):
        self.net = create_mlp()
        self.criterion = self.Focal()
        self.teacher = create_mlp().requires_grad_(False)

    def forward(self, x):
        return self.net[0](x), self.net(x)

    def compute_loss(self, batch):
        return self.criterion(self(batch[0])[1], batch[1]).mean() + self.teacher(batch[0]).mean()


class ReconstructionFirst(PlainModule):
    def build_layers(self):
        self.net = create_mlp()
        self.decoder = create_mlp(6, 6)

    def compute_loss(self, batch):
        return 0.1 * F.mse_loss(self.decoder(batch[0]), batch[0]) + super().compute_loss(batch)


class IgnoresAClass(PlainModule):
    class_weights = (0, 1, 1)

    def compute_loss(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1], ignore_index=0, reduction="sum")


class SelectsRows(PlainModule):
    expected_log = "softmax outputs of Sequential, along inputs (8, 6), unanchored"

    def compute_loss(self, batch):
        row_mask = batch[0][:, 0] < 1
        return F.cross_entropy(self.net(batch[0])[row_mask], batch[1][row_mask])

    def compute_penalty(self, batch):
        return compute_reference_penalty(self, lambda x, *_: self.net(x).softmax(1), batch[0])


class LossInForward(PlainModule):
    expected_log = "softmax outputs of LossInForward"

    def forward(self, x, y):
        logits = self.net(x)
        return F.cross_entropy(logits, y), logits

    def compute_loss(self, batch):
        return self(*batch)[0]


class SoftLabels(PlainModule):
    def create_example(self):
        return torch.randn(6), torch.randn(3).softmax(0)

    def compute_penalty(self, batch):
        return compute_reference_penalty(self, lambda x, *_: self.net(x).softmax(1), *batch)


class CustomMixup(PlainModule):
    expected_log = "unanchored"

    def compute_loss(self, batch):
        logits = self.net(batch[0])
        return (F.cross_entropy(logits, batch[1]) + F.cross_entropy(logits, batch[1].flip(0))) / 2

    def compute_penalty(self, batch):
        return compute_reference_penalty(self, lambda x, *_: self.net(x).softmax(1), batch[0])


class OneLogit(PlainModule):
    expected_log = "sigmoid outputs"

    def build_layers(self):
        self.net = create_mlp(6, 1)

    def create_example(self):
        return torch.randn(6), torch.randint(2, ()).float()

    def compute_loss(self, batch):
        return F.binary_cross_entropy_with_logits(self.net(batch[0]).squeeze(1), batch[1])

    def compute_penalty(self, batch):
        return 2 * compute_reference_penalty(
            self, lambda x, *_: self.net(x).sigmoid(), batch[0], batch[1][:, None]
        )


class Segmentation(PlainModule):
    expected_log = "softmax outputs of Conv1d"

    def build_layers(self):
        self.net = nn.Conv1d(2, 3, 1)

    def create_example(self):
        return torch.randn(2, 5), torch.randint(3, (5,))

    def compute_penalty(self, batch):
        anchors = F.one_hot(batch[1], 3).flatten(1)
        return (
            compute_reference_penalty(
                self, lambda x, *_: self.net(x).softmax(1).mT.flatten(1), batch[0], anchors
            )
            / 5
        )


class DiceLoss(Segmentation):
    expected_log = "softmax outputs of Conv1d, along inputs (8, 2, 5), unanchored"

    def compute_loss(self, batch):
        return 1 - (self.net(batch[0]).softmax(1) * F.one_hot(batch[1], 3).mT).mean()

    def compute_penalty(self, batch):
        return compute_reference_penalty(self, lambda x, *_: self.net(x).softmax(1).flatten(1), batch[0]) / 5


class Regression(PlainModule):
    expected_log = "raw outputs of Sequential, along inputs (8, 6), unanchored"

    def create_example(self):
        return torch.randn(6), torch.randn(3)

    def compute_loss(self, batch):
        self.error = F.mse_loss(self.compute_logits(batch[0]), batch[1])
        return self.error

    def compute_penalty(self, batch):
        degree = (
            compute_reference_penalty(self, lambda x, *_: self.compute_logits(x), batch[0])
            / batch[1].shape[1]
        )
        return 0.1 * self.error.detach().sqrt() * degree


class Autoencoder(Regression):
    expected_log = "raw outputs of Sequential → Sequential"

    def build_layers(self):
        self.encoder = create_mlp(6, 2)
        self.decoder = create_mlp(2, 6)

    def forward(self, x):  # excludes the decoder, which is also trained
        return self.encoder(x)

    def compute_logits(self, x):
        return self.decoder(self.encoder(x))

    def compute_loss(self, batch):
        self.error = F.mse_loss(batch[0], self.compute_logits(batch[0]))
        return self.error

    def compute_penalty(self, batch):
        return super().compute_penalty((batch[0], batch[0]))


class Variational(Autoencoder):
    expected_log = "raw outputs of Variational"

    def forward(self, x):
        return self.decoder(torch.distributions.Normal(self.encoder(x), 0.5).rsample())

    def compute_loss(self, batch):
        self.error = F.mse_loss(self(batch[0]), batch[0])
        return self.error


class Tokens(PlainModule):
    """The sequence length equals the batch size, so shapes alone do not identify the batch axis."""

    expected_log = "along the output of its embeddings"

    def build_layers(self):
        self.embeddings = nn.Embedding(20, 8)
        self.positions = nn.Embedding(8, 8)
        self.head = nn.Linear(8, 3)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def create_example(self):
        return torch.randint(20, (8,)), torch.randint(3, ())

    def compute_logits(self, embedded):
        causal = torch.ones(8, 8, dtype=torch.bool).triu(1)
        return self.head(self.encoder(embedded + self.positions(torch.arange(8)), causal).mean(1))

    def compute_loss(self, batch):
        return F.cross_entropy(self.compute_logits(self.embeddings(batch[0])), batch[1])

    def compute_penalty(self, batch):
        return super().compute_penalty((self.embeddings(batch[0]), batch[1]))


class TokensTransposedInside(PlainModule):
    expected_log = "along the output of its embeddings"

    def build_layers(self):
        self.embeddings = nn.Embedding(20, 4)
        self.rnn = nn.GRU(4, 5)
        self.head = nn.Linear(5, 3)

    create_example = Tokens.create_example

    def compute_logits(self, embedded):
        return self.head(self.rnn(embedded.transpose(0, 1))[1][0])

    def forward(self, tokens):
        return self.head(self.rnn(self.embeddings(tokens.T))[1][0])

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def compute_penalty(self, batch):
        return super().compute_penalty((self.embeddings(batch[0]), batch[1]))


class HuggingFace(PlainModule):
    expected_log = (
        "softmax outputs of DistilBertForSequenceClassification, along the output of its embeddings"
    )

    def build_layers(self):
        sizes = {"vocab_size": 20, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "num_labels": 3}
        config = transformers.DistilBertConfig(**sizes, initializer_range=0.5)
        self.model = transformers.DistilBertForSequenceClassification(config)

    def create_example(self):
        mask = (torch.arange(6) < torch.randint(2, 7, ())).long()
        return {
            "input_ids": torch.randint(1, 20, (6,)) * mask,
            "attention_mask": mask,
            "labels": torch.randint(3, ()),
        }

    def compute_loss(self, batch):
        return self.model(**batch)[0]

    def compute_penalty(self, batch):
        def compute_probabilities(points, starts, ends):
            union_mask = batch["attention_mask"][starts] | batch["attention_mask"][ends]
            return self.model(inputs_embeds=points, attention_mask=union_mask).logits.softmax(1)

        embedded = self.model.get_input_embeddings()(batch["input_ids"])
        return compute_reference_penalty(self, compute_probabilities, embedded, F.one_hot(batch["labels"], 3))


class NamedLayer(PlainModule):
    expected_log = "along the output of lookup"
    regularizer_options = (("layer", "lookup"),)

    class Lookup(nn.Linear):
        def forward(self, tokens):
            return super().forward(F.one_hot(tokens, 20).float())

    def build_layers(self):
        self.lookup = self.Lookup(20, 6)
        self.net = create_mlp()

    def create_example(self):
        return torch.randint(20, ()), torch.randint(3, ())

    def compute_loss(self, batch):
        return super().compute_loss((self.lookup(batch[0]), batch[1]))

    def compute_penalty(self, batch):
        return super().compute_penalty((self.lookup(batch[0]), batch[1]))


class NamedNetwork(PlainModule):
    expected_log = "softmax outputs of Sequential, along inputs (8, 6), unanchored"
    regularizer_options = (("network", "net"), ("outputs", "softmax"))

    def build_layers(self):
        self.net = create_mlp()
        self.critic = create_mlp(6, 1)

    def compute_loss(self, batch):
        return F.mse_loss(self.critic(batch[0])[:, 0], batch[0][:, 0]) + self.net(batch[0]).exp().mean()

    def create_example(self):
        return torch.randn(6), torch.randn(())

    compute_penalty = CustomMixup.compute_penalty


class SequenceFirst(PlainModule):
    expected_log = "anchored to the targets"
    regularizer_options = (("network", lambda module, batch: module.compute_logits(batch[0])),)

    def build_layers(self):
        self.rnn = nn.GRU(2, 5)
        self.head = nn.Linear(5, 3)

    def create_example(self):
        return torch.randn(8, 2), torch.randint(3, ())

    def compute_logits(self, x):
        return self.head(self.rnn(x.transpose(0, 1))[0][-1])

    compute_loss = FrozenBackbone.compute_loss


def list_subclasses(cls):
    return [cls, *(descendant for child in cls.__subclasses__() for descendant in list_subclasses(child))]


# Excludes the subclasses that are defined below this line or in test files.
MODULE_STYLES = list_subclasses(PlainModule)


def train_style(cls, penalized=False, callbacks=(), batch_size=8, wrap=lambda module: module):
    torch.manual_seed(0)
    module = cls(penalized)
    examples = [module.create_example() for _ in range(24)]
    create_quiet_trainer(max_epochs=2, callbacks=list(callbacks)).fit(
        wrap(module), create_loader(examples, batch_size)
    )
    return module.state_dict()


class Checkpointed(PlainModule):
    reentrant = False

    def forward(self, x):
        return checkpoint(self.net, x.requires_grad_(), use_reentrant=self.reentrant)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Reentrant(Checkpointed):
    reentrant = True
