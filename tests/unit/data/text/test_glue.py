from pathlib import Path

import huggingface_hub
import pandas as pd
import pytest

from nflkit import InputError, TextData
from tests.helpers.glue import GLUE_FORMATS, create_reviews, write_glue_directory
from tests.helpers.tiny_models import WORDS


@pytest.mark.parametrize("task", GLUE_FORMATS)
def test_glue_files_are_read_completely(task):
    header, row_template, metrics, column_count = GLUE_FORMATS[task]
    data = TextData(write_glue_directory(header, row_template), val_fraction=0, batch_size=16)
    test_dataset = data.datasets["test"]
    assert (data.metrics, test_dataset.texts.shape, len(data.datasets["train"])) == (
        metrics,
        (120, column_count),
        120,
    )
    assert sorted(zip(test_dataset.texts[:, 0], test_dataset.labels.tolist(), strict=True)) == sorted(
        zip(*create_reviews(seed=1), strict=True)
    )


def test_named_task_is_downloaded_with_published_labels(monkeypatch):
    def download_split(repository, file, **options):
        assert (repository, options["repo_type"], file.split("/")[0]) == ("nyu-mll/glue", "dataset", "rte")
        texts, labels = create_reviews(40 if "train" in file else 30)
        pd.DataFrame({"sentence1": texts, "sentence2": "x", "label": labels, "idx": 0}).to_parquet(
            Path(file).name
        )
        return Path(file).name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_split)
    data = TextData("RTE", val_fraction=0)
    assert data.classes == ["entailment", "not_entailment"]
    assert len(data.datasets["test"]) == 30
    train_dataset = data.datasets["train"]
    assert [WORDS[label] for label in train_dataset.labels] == [
        text.split()[1] for text in train_dataset.texts[:, 0]
    ]


def test_directory_of_multiple_tasks_is_rejected():
    write_glue_directory(*GLUE_FORMATS["RTE"][:2], name="RTE")
    with pytest.raises(InputError, match="Pass one task's directory: RTE"):
        TextData(".").prepare_data()
