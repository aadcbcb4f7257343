from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_breast_cancer

from nflkit import ImageData, TableData
from nflkit.certification.independence import examples
from nflkit.certification.independence.checks import check_independence, check_overlap
from nflkit.certification.independence.conversion import convert_inputs
from nflkit.exceptions import DataError
from tests.helpers import dependence
from tests.helpers.dependence import check_data


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def sample_images():
    loader, _ = ImageData("sample").certification_loaders()
    images, labels = loader.dataset.__getitems__(list(range(600)))
    return images[:, 0].numpy(), labels.numpy()


def list_findings(report):
    return [(finding.kind, finding.column, finding.flag) for finding in report.findings]


def test_changing_class_mix_of_breast_cancer_table_raises_no_alarm():
    assert check_data(*load_breast_cancer(return_X_y=True)).findings == []


@pytest.mark.parametrize("name", dependence.INDEPENDENT_GENERATORS)
def test_independent_data_raises_no_alarm(generator, name):
    for row_count in (100, 300, 1000):
        inputs, labels = dependence.INDEPENDENT_GENERATORS[name](generator, row_count)
        is_test = generator.random(row_count) < 0.2
        report = check_data(inputs[~is_test], labels[~is_test], (inputs[is_test], labels[is_test]))
        assert report.findings == []
        assert report.groups is None


def test_sample_table_raises_no_alarm():
    assert check_independence(TableData(test_fraction=0).datasets["counted"].get_table_rows()).findings == []


def test_sample_images_raise_no_alarm(sample_images):
    assert check_data(*sample_images).findings == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("noisy copies", ("near_copies", None, "--group")),
        ("SMOTE", ("interpolation", None, "--group")),
        ("subjects without an identifier", ("near_copies", None, "--group")),
        ("noisy subjects with an identifier", ("subjects", "patient", "--group")),
        ("noisy subjects with an unnamed identifier", ("subjects", "x", "--group")),
        ("drifting rate", ("drift", None, "--time")),
        ("reversed rule", ("drift", "sold", "--time")),
    ],
)
def test_dependence_is_found(generator, name, expected):
    assert expected in list_findings(check_data(*dependence.DEPENDENT_GENERATORS[name](generator, 1000)))


def test_augmented_images_are_found(generator, sample_images):
    report = check_data(*dependence.augment_images(generator, *sample_images))
    assert list_findings(report) == [("near_copies", None, "--group")]


def test_exact_copies_become_groups_in_the_order_of_the_rows(generator):
    sources = generator.integers(200, size=700)
    table = convert_inputs(pd.DataFrame(generator.normal(size=(200, 5))[sources]), sources % 2)
    report = check_independence(replace(table, positions=generator.permutation(700)))
    assert report.findings == []
    assert pd.factorize(report.groups)[0].tolist() == pd.factorize(sources)[0].tolist()


def test_copies_are_found_in_nested_batches_of_text():
    texts = [f"sentence {index % 40}" for index in range(100)]
    batch = ({"text": texts, "mask": torch.ones(100, 3)}, torch.arange(100) % 2)
    assert check_independence([batch]).groups.tolist() == [index % 40 for index in range(100)]


def test_declared_groups_allow_dependence_within_them(generator):
    frame, labels = dependence.draw_subjects(generator, 1000, id_column="patient")
    report = check_data(frame, labels, groups=frame.pop("patient"))
    assert report.findings == []


def test_groups_that_are_too_fine_do_not_hide_near_copies(generator):
    report = check_data(*dependence.draw_subjects(generator, 1000), groups=np.arange(1000))
    assert list_findings(report) == [("near_copies", None, "--group")]


def test_groups_of_wrong_length_are_rejected(generator):
    with pytest.raises(DataError, match=r"groups must have shape \(100,\).*\(2,\)"):
        check_data(*dependence.draw_gaussian(generator, 100), groups=[1, 2])


@pytest.mark.parametrize("noise", [0, 0.02])
def test_test_subset_of_training_data_is_found(generator, noise):
    features = generator.normal(size=(1000, 6))
    labels = dependence.draw_labels(generator, features)
    rows = generator.permutation(1000)[:100]
    test_features = features[rows] + noise * generator.normal(size=(100, 6))
    report = check_overlap([(features, labels)], [(test_features, labels[rows])])
    assert list_findings(report) == [("overlap", None, "--test")]


def test_sample_of_long_stream_is_bounded_and_aligned(monkeypatch):
    monkeypatch.setattr(examples, "MAX_SAMPLE_VALUES", 1000)
    inputs = torch.arange(10_000.0)[:, None]
    summary = examples.Examples.from_batches((batch, torch.zeros(len(batch))) for batch in inputs.split(100))
    assert 400 < summary.features.size <= 1000
    assert summary.features[:, 0].tolist() == summary.sample.tolist()
    assert len(set(summary.hashes)) == 10_000
