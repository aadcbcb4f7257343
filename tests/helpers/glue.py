"""Synthetic reviews in the file formats of GLUE tasks."""

from pathlib import Path

import numpy as np

from tests.helpers.tiny_models import WORDS


def create_reviews(review_count=120, seed=0):
    """Return texts and labels. Each text has an unclosed quote and a word that determines its label."""
    generator = np.random.default_rng(seed)
    labels = generator.integers(2, size=review_count)
    texts = [
        " ".join(['"', WORDS[label], *generator.choice(WORDS[2:], generator.integers(2, 30))])
        for label in labels
    ]
    return texts, labels


def write_glue_directory(header, row_template, name="task", prefix=""):
    Path(name).mkdir()
    for seed, split in enumerate(["train", "dev"]):
        lines = [
            row_template.format(text=text, label=label, size=len(text) / 30)
            for text, label in zip(*create_reviews(seed=seed), strict=True)
        ]
        Path(name, f"{split}.tsv").write_text(
            prefix + "\n".join([header] * bool(header) + lines) + "\n", "utf-8"
        )
    return name


GLUE_FORMATS = {
    "RTE": ("index\tsentence1\tsentence2\tlabel", "0\t{text}\tthe film\tclass{label}", ["accuracy"], 2),
    "MRPC": (
        "\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String",
        "{label}\t1\t2\t{text}\tthe film",
        ["f1", "accuracy"],
        2,
    ),
    "CoLA": ("", "gj04\t{label}\t\t{text}", ["matthews", "accuracy"], 1),
    "SST-2": ("sentence\tlabel", "{text} \t{label}", ["accuracy"], 1),
}
