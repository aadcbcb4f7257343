from dataclasses import replace
from types import SimpleNamespace

import pytest

import nflkit
from nflkit.protocols import (
    CertificationDataProvider,
    DatasetInfo,
    FoldProvider,
    SplitProvenance,
    get_dataset_info,
    get_fingerprint,
    get_model_arguments,
    get_summary,
)

SPLIT = SplitProvenance("digest", test_fraction=0.2, val_fraction=0.1)


def get_training_rows(data):
    dataset = data.datasets["train"]
    return {image.numpy().tobytes() for image in dataset.images}


@pytest.mark.parametrize("train_part", [(0, 0.5), (0.4, 1), (0.5, 1)])
def test_training_overlap_matches_selected_images(train_part):
    first = nflkit.ImageData(train_size=200, train_part=(0, 0.5))
    second = nflkit.ImageData(train_size=200, train_part=train_part)
    expected = not get_training_rows(first).isdisjoint(get_training_rows(second))
    assert (
        get_dataset_info(first).provenance.may_overlap_training(get_dataset_info(second).provenance)
        == expected
    )


def test_disjoint_parts_of_different_subsets_may_overlap():
    first = replace(SPLIT, train_part=(0, 0.5))
    assert first.may_overlap_training(replace(SPLIT, train_part=(0.5, 1), train_size=100))


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, False),
        ({"val_fraction": 0.3}, False),
        ({"fold": None}, True),
        ({"fold": (1, 3)}, True),
        ({"train_size": 100}, True),
        ({"fold": None, "source": "other"}, False),
    ],
)
def test_fold_is_excluded_only_by_identical_selection(changes, expected):
    current = replace(SPLIT, fold=(0, 3))
    assert replace(current, **changes).may_overlap_fold(current) == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, False),
        ({"val_fraction": 0.0}, True),
        ({"is_balanced": True}, True),
        ({"fold": (0, 3)}, True),
        ({"val_fraction": 0.0, "source": "other"}, False),
    ],
)
def test_validation_set_is_excluded_only_by_identical_selection(changes, expected):
    assert replace(SPLIT, **changes).may_overlap_validation(SPLIT) == expected


def test_inheritance_flattens_ancestors_oldest_first():
    grandparent = SplitProvenance("grandparent")
    parent = SplitProvenance("parent")
    assert SPLIT.inherit_from(parent.inherit_from(grandparent)).inherited == (grandparent, parent)


def test_stored_form_with_fold_and_ancestor_round_trips():
    pool = {"test_fraction": 0.2, "train_size": None, "train_part": [0.0, 1.0]}
    fold_pool = pool | {"fold": [1, 3, pool]}
    record = {
        "source": "digest",
        **fold_pool,
        "held_out": [0.1, fold_pool | {"balance": False}],
        "inherited": [{"source": "parent", **pool, "held_out": None}],
    }
    split = replace(SPLIT, fold=(1, 3), is_balanced=False).inherit_from(SplitProvenance("parent", 0.2))
    assert split.to_dict() == record
    assert SplitProvenance.from_dict(record) == split


def test_unrelated_get_dataset_info_method_is_ignored():
    assert get_dataset_info(SimpleNamespace(get_dataset_info=lambda: {"rows": 3})) == DatasetInfo()


def test_attributes_that_depend_on_setup_are_omitted():
    class DeferredData:
        input_shape = (4,)
        num_classes = property(lambda self: len(self.dataset.classes))
        fingerprint = property(lambda self: self.dataset.digest)
        summary = property(lambda self: str(self.dataset))

    assert get_model_arguments(DeferredData()) == {"input_shape": (4,)}
    assert get_fingerprint(DeferredData()) is None
    assert get_summary(DeferredData()) is None


def test_bug_in_fingerprint_property_propagates():
    class MisspelledData:
        path = "images"
        fingerprint = property(lambda self: self.path.uper())

    with pytest.raises(AttributeError, match="uper"):
        get_fingerprint(MisspelledData())


def test_summary_that_is_no_string_is_ignored():
    class StatisticsData:
        summary = (0.5, 0.1)

    assert get_summary(StatisticsData()) is None


def test_members_delegated_through_getattr_are_found():
    class Source:
        fingerprint = "abc"

        def certification_loaders(self):
            raise NotImplementedError

    class Proxy:
        def __getattr__(self, name):
            return getattr(Source(), name)

    assert get_fingerprint(Proxy()) == "abc"
    assert isinstance(Proxy(), CertificationDataProvider)
    assert not isinstance(Proxy(), FoldProvider)
