import torch
from torch import nn
from torch.utils.data import TensorDataset

from nflkit.certification.evaluation import call_module
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.certification.head_features import HeadFeatures
from tests.helpers.sparse_heads import SequentialModule, create_sparse_problem


def test_cache_applies_only_to_batches_of_its_evaluation_set():
    inputs, labels = create_sparse_problem(20)
    module = SequentialModule(nn.Linear(40, 5), nn.Linear(5, 3))
    data = EvaluationSet.from_data(TensorDataset(inputs, labels), batch_size=8)
    features = HeadFeatures(call_module, "layers.1", data)

    def compute_features(examples):
        return torch.cat(
            [
                features.compute_features(module, batch)
                for batch, _ in examples.iterate_batches(torch.device("cpu"))
            ]
        )

    first_pass = compute_features(data)
    nn.init.normal_(module.layers[0].weight)
    assert torch.equal(compute_features(data), first_pass)
    torch.testing.assert_close(compute_features(data.select(torch.arange(20))), module.layers[0](inputs))
    torch.testing.assert_close(features.compute_features(module, inputs[:8]), module.layers[0](inputs[:8]))
