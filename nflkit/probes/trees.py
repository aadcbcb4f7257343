"""Whether a language model prefers the sequences of small expression trees (Goldblum et al., section 4.3).

An expression tree with the leaves 2 and `i` and the operators +, × and // defines an integer sequence for
`i = 0, 1, ...`. A sequence's complexity is the fewest operators that produce it. Random sequences of each
complexity are written as comma-separated text, and scored by the log-probability of their first 30 digits.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from nflkit.probes.study import Study
from nflkit.sequences.models import DEFAULT_MODEL, LanguageModel
from nflkit.sequences.scoring import compute_log_probabilities
from nflkit.sequences.trees import sequences_by_complexity, spelled
from nflkit.utils.plotting import add_legend, create_panels, escape_label
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.validation import require

DIGITS = "0123456789"
SCORED_DIGIT_COUNT = 30


def study(
    models: Sequence[str] | None = None,
    max_complexity: int = 7,
    samples: int = 100,
    full_vocabulary: bool = False,
    seed: int = 0,
    track: ProgressTracker = iterate_without_progress,
) -> Study:
    """Score random sequences of each complexity, the same ones with each model.

    Args:
        models: Hugging Face model names or directories. Defaults to GPT-2.
        max_complexity: Largest number of operators in a tree, from 0 to 8.
        samples: Maximum number of sequences per complexity, at least 2.
        full_vocabulary: Whether the softmax is over all tokens instead of the ten digits.
        seed: Random seed for sampling the sequences.
        track: Function that wraps an iterable to report progress.
    """
    require(samples > 1, "samples", f"must be at least 2, got {samples}.")
    sequence_populations = sequences_by_complexity(max_complexity)
    generator = np.random.default_rng(seed)
    texts: list[str] = []
    scored_counts = []
    for population in sequence_populations:
        sequences = generator.choice(population, min(samples, len(population)), replace=False)
        texts.extend(spelled(sequence.tolist(), SCORED_DIGIT_COUNT) for sequence in sequences)
        scored_counts.append(len(sequences))
    population_sizes = [len(population) for population in sequence_populations]

    if isinstance(models, str):
        models = [models]
    scores: dict[str, Any] = {}
    for name in models or [DEFAULT_MODEL]:
        log_probabilities = compute_digit_log_probabilities(
            LanguageModel.load(name), texts, full_vocabulary, track
        )
        scores[name] = _summarize_scores(log_probabilities, scored_counts, population_sizes)

    result = {
        "sequences_per_complexity": population_sizes,
        "scored_per_complexity": scored_counts,
        "full_vocabulary": full_vocabulary,
        "log_probability": scores,
    }
    findings = [f"Mean log-probability of {SCORED_DIGIT_COUNT} digits, at complexity 0 to {max_complexity}:"]
    for name, statistics in scores.items():
        means = " ".join(f"{value:.1f}" for value in statistics["by_complexity"])
        findings.append(f"  {name}: {means}")
    return Study(result, {"trees": _plot_scores(scores)}, findings)


def _summarize_scores(
    log_probabilities: torch.Tensor, scored_counts: list[int], population_sizes: list[int]
) -> dict[str, list[float]]:
    """Average log-probabilities by complexity and by position.

    Args:
        log_probabilities: Tensor of shape `(texts, digits)`, in order of increasing complexity.
        scored_counts: Number of texts of each complexity.
        population_sizes: Number of sequences of each complexity, from which the texts were sampled.
    """
    totals_by_complexity = log_probabilities.sum(dim=1).split(scored_counts)
    means = []
    standard_errors = []
    for totals, population_size in zip(totals_by_complexity, population_sizes, strict=True):
        means.append(totals.mean().item())
        standard_errors.append(_compute_standard_error(totals, population_size))
    return {
        "by_complexity": means,
        "standard_error": standard_errors,
        "by_position": log_probabilities.mean(dim=0).tolist(),
    }


def _compute_standard_error(samples: torch.Tensor, population_size: int) -> float:
    """Return the standard error of the mean, which is 0 if `samples` is the whole population."""
    return samples.std().item() * math.sqrt(1 / len(samples) - 1 / population_size)


def compute_digit_log_probabilities(
    model: LanguageModel,
    texts: Sequence[str],
    full_vocabulary: bool = False,
    track: ProgressTracker = iterate_without_progress,
) -> torch.Tensor:
    """Return `(texts, digits)` log-probabilities, with the tokenization of the paper's appendix E.

    All `texts` must consist of commas and the same number of digits.
    """
    digit_ids = model.get_token_ids(DIGITS, spaced=True)
    [comma_id] = model.get_token_ids(",")
    token_ids = dict(zip(DIGITS, digit_ids, strict=True)) | {",": comma_id}
    sequences = [[token_ids[character] for character in text] for text in texts]
    return torch.stack(compute_log_probabilities(model, sequences, digit_ids, full_vocabulary, track))


def _plot_scores(scores: dict[str, Any]) -> Figure:
    figure, (complexity_axes, position_axes) = create_panels(2, size=(4.8, 3.3))
    for name, statistics in scores.items():
        means = statistics["by_complexity"]
        complexity_axes.errorbar(
            range(len(means)), means, statistics["standard_error"], marker=".", label=escape_label(name)
        )
        position_axes.plot(range(1, SCORED_DIGIT_COUNT + 1), statistics["by_position"], marker=".")
    complexity_axes.axhline(
        SCORED_DIGIT_COUNT * math.log(0.1), color="0.4", ls="--", lw=1, label="uniform digits"
    )
    position_axes.axhline(math.log(0.1), color="0.4", ls="--", lw=1)
    complexity_axes.set(
        xlabel="complexity: operators in the smallest tree",
        ylabel=f"log-probability of {SCORED_DIGIT_COUNT} digits",
    )
    position_axes.set(xlabel="position", ylabel="log-probability of the digit")
    add_legend(complexity_axes)
    return figure
