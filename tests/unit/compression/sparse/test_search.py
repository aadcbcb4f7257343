import pytest
import torch
from torch.nn import functional as F

from nflkit.certification.bound_config import BoundConfig
from nflkit.compression.sparse.codec import HeadShape
from nflkit.compression.sparse.objective import MAX_COUPLED_CLASSES, Objective
from nflkit.compression.sparse.search import SparseSearch


def create_search(features, labels):
    config = BoundConfig("untrained")
    objective = Objective(features.contiguous(), labels, HeadShape(int(labels.max()) + 1, len(features)))
    return SparseSearch(objective, lambda error, bits: config.estimate_bound(error, len(labels), bits), 1000)


@pytest.mark.parametrize(("category_count", "row_count"), [(100, 1000), (300, 1800)])
def test_search_finds_rule_of_high_cardinality_column(category_count, row_count):
    generator = torch.Generator().manual_seed(0)
    columns = torch.randint(category_count, (3, row_count), generator=generator)
    indicators = F.one_hot(columns.T, category_count).flatten(1).float()
    category_labels = torch.randperm(category_count, generator=generator) % 2
    search = create_search(indicators.T, category_labels[columns[1]])
    list(search.run_rounds(15))
    metrics = search.evaluate_message(search.select_best_message())
    assert metrics.error < 0.01
    assert metrics.bits < 3 * category_count


def test_search_finds_one_feature_per_class_among_many_classes():
    class_count = MAX_COUPLED_CLASSES + 2
    labels = torch.arange(10 * class_count) % class_count
    noise = torch.randn(class_count, len(labels), generator=torch.Generator().manual_seed(0))
    search = create_search(F.one_hot(labels).T + 0.1 * noise, labels)
    list(search.run_rounds(6))
    metrics = search.evaluate_message(search.select_best_message())
    assert metrics.error < 0.01
    assert metrics.weight_count < 1.1 * class_count


@pytest.mark.parametrize("class_count", [2, MAX_COUPLED_CLASSES + 2])
def test_search_on_random_labels_stops_early(class_count):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(class_count, (1500,), generator=generator)
    search = create_search(torch.randn(40, 1500, generator=generator), labels)
    assert len(list(search.run_rounds(60))) < 10
