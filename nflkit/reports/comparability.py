"""Checks that two stages were evaluated on the same data."""

from nflkit.reports.metric_selection import is_test_metric
from nflkit.reports.variants import StageRecord

SOURCE_SETTINGS = frozenset({"class_path", "path", "test_path", "target", "text", "game", "env", "prime"})
SPLIT_SETTINGS = frozenset({"val_fraction", "test_fraction", "folds", "balance"})
# The validation examples are taken from the training subset that these select.
TRAINING_SUBSET_SETTINGS = frozenset({"train_size", "train_part"})
# These do not change the examples on which a model is evaluated.
LOADER_SETTINGS = frozenset({"batch_size", "augment", "memory_gb", "download", "root", "fold"})


def list_data_differences(baseline: StageRecord, candidate: StageRecord) -> list[str]:
    """Return the data settings that differ and that may affect the evaluation examples."""
    keys = (baseline.data_settings.keys() | candidate.data_settings.keys()) - LOADER_SETTINGS
    if _has_same_content(baseline, candidate):  # such as a copy at another path
        keys -= SOURCE_SETTINGS
    return sorted(key for key in keys if baseline.data_settings.get(key) != candidate.data_settings.get(key))


def has_different_data(baseline: StageRecord, candidate: StageRecord, metric: str) -> bool:
    """Return whether `metric` is from different sources or splits, or from files that have changed."""
    if _has_same_content(baseline, candidate):
        return False
    differences = list_data_differences(baseline, candidate)
    if differences:
        decisive_settings = SOURCE_SETTINGS | SPLIT_SETTINGS
        if not is_test_metric(metric):
            decisive_settings |= TRAINING_SUBSET_SETTINGS
        return not decisive_settings.isdisjoint(differences)
    is_same_fold = baseline.repetition.fold == candidate.repetition.fold
    return is_same_fold and baseline.config.get("fingerprint") != candidate.config.get("fingerprint")


def is_fitted_on_validation_data(record: StageRecord) -> bool:
    return record.config["model"].get("class_path", "").endswith(".LogitMixture")


def _has_same_content(baseline: StageRecord, candidate: StageRecord) -> bool:
    fingerprint = baseline.config.get("fingerprint")
    return fingerprint is not None and fingerprint == candidate.config.get("fingerprint")
