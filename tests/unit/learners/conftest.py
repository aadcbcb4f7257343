import pytest

from nflkit.models.serialization import ModelCard, load, save_model
from nflkit.tasks.classifier import Classifier


@pytest.fixture
def save_and_load(tmp_path):
    """A function that stores a candidate as a `Classifier` in `tmp_path`, and loads it again."""

    def save_and_load_candidate(candidate, **card_fields):
        classifier = Classifier(**candidate.classifier_args)
        classifier.load_state_dict(candidate.model.state_dict())
        spec = {"class_path": "nflkit.Classifier", "init_args": candidate.classifier_args}
        save_model(classifier, ModelCard(spec, **card_fields), tmp_path)
        return load(tmp_path)

    return save_and_load_candidate
