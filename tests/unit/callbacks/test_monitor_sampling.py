import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional as F
from torch.utils import data

from nflkit import EDMonitor, SharpnessMonitor
from tests.helpers import create_quiet_trainer
from tests.helpers.mlp_modules import MLPModule, assert_same_weights

INPUTS = torch.randn(32, 5, generator=torch.Generator().manual_seed(1))
LABELS = INPUTS[:, :3].argmax(1)
DATASET = data.TensorDataset(INPUTS, LABELS)
HELD_OUT = data.TensorDataset(torch.full((32, 5), torch.nan), LABELS)
PADDED_DATASET = data.ConcatDataset([HELD_OUT, DATASET])  # reading an index below 32 gives NaN


class CallableModule(MLPModule):
    def forward(self, inputs):
        return self.net(inputs)

    def compute_loss(self, batch):
        return super().compute_loss(batch["main"] if isinstance(batch, dict) else batch)

    def validation_step(self, batch):
        pass


class Stream(data.IterableDataset):
    def __init__(self):
        self.iterator = zip(INPUTS.repeat(2, 1), LABELS.repeat(2), strict=True)

    def __iter__(self):
        return self.iterator


class OffsetSampler(data.RandomSampler):
    def __iter__(self):
        return (index + 32 for index in super().__iter__())


class BatchedDataset(data.Dataset):
    def __len__(self):
        return 32

    def __getitems__(self, indices):
        return INPUTS[indices], LABELS[indices]


def create_generator():
    return torch.Generator().manual_seed(2)


def create_batch_sampler():
    return data.BatchSampler(data.SubsetRandomSampler(range(32, 64), create_generator()), 8, False)


LOADER_FACTORIES = {
    "stream": lambda: data.DataLoader(Stream(), 8),
    "iterator": lambda: iter(data.DataLoader(Stream(), 8)),
    "own generator": lambda: data.DataLoader(DATASET, 8, shuffle=True, generator=create_generator()),
    "sampler subclass": lambda: data.DataLoader(
        PADDED_DATASET, 8, sampler=OffsetSampler(DATASET, generator=create_generator())
    ),
    "batch sampler": lambda: data.DataLoader(PADDED_DATASET, batch_sampler=create_batch_sampler()),
    "list of batches": lambda: data.DataLoader(PADDED_DATASET, batch_sampler=list(create_batch_sampler())),
    "unbatched": lambda: data.DataLoader(DATASET, None, shuffle=False, sampler=[[0, 3, 5, 7], [9, 2, 4, 6]]),
    "subset": lambda: data.DataLoader(data.Subset(PADDED_DATASET, range(32, 64)), 8),
    "getitems": lambda: data.DataLoader(BatchedDataset(), 8, collate_fn=tuple),
    "persistent workers": lambda: data.DataLoader(
        Stream(), 8, num_workers=1, persistent_workers=True, multiprocessing_context="fork"
    ),
}


def train_module(train_loader, *callbacks, val_loader=None):
    torch.manual_seed(0)
    module = CallableModule()
    trainer = create_quiet_trainer(
        max_epochs=2,
        limit_train_batches=2,
        limit_val_batches=2,
        num_sanity_val_steps=0,
        callbacks=list(callbacks),
    )
    trainer.fit(module, train_loader, val_loader)
    return module


@pytest.mark.parametrize("loader_name", LOADER_FACTORIES)
def test_monitors_measure_training_data_without_consuming_it(loader_name):
    create_loader = LOADER_FACTORIES[loader_name]
    actual = train_module(create_loader(), EDMonitor(8, 8), SharpnessMonitor())
    assert_same_weights(actual, train_module(create_loader()))
    assert actual.trainer.callback_metrics["ed/train/raw"] > 0
    assert actual.trainer.callback_metrics["fitted/loss"] > 0


def test_monitor_does_not_consume_stream_among_combined_loaders():
    def create_loaders():
        return {"main": data.DataLoader(Stream(), 8), "other": data.DataLoader(DATASET, 4)}

    assert_same_weights(train_module(create_loaders(), EDMonitor(8, 8)), train_module(create_loaders()))


def test_monitor_does_not_consume_validation_stream():
    received = []
    record = LambdaCallback(
        on_validation_batch_start=lambda _, module, batch, index: received.append(batch[0])
    )
    module = train_module(
        data.DataLoader(DATASET, 8), EDMonitor(8, 8), record, val_loader=data.DataLoader(Stream(), 8)
    )
    assert torch.equal(received[0], INPUTS[:8])
    assert module.trainer.callback_metrics["ed/val/raw"] > 0


def test_sharpness_monitor_measures_first_batches_of_stream():
    module = train_module(data.DataLoader(Stream(), 8), SharpnessMonitor())
    expected = F.cross_entropy(module.eval()(INPUTS[:16]), LABELS[:16])
    assert module.trainer.callback_metrics["fitted/loss"].item() == pytest.approx(expected.item())
