"""Whether language models, trained or not, prefer repetitive bit strings (Goldblum et al., section 4.4).

A string's complexity is its shortest period. Each model is evaluated as two sources of strings: with its
pretrained weights, and with a new random initialization for each string. For 10-bit strings, the study
reports the mean probability at each complexity. For 100-bit strings, it tests whether the mean complexity of
samples is below that of uniformly random strings.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.stats import ttest_ind

from nflkit.probes.study import Study
from nflkit.sequences.models import DEFAULT_MODEL, LanguageModel, sample_tokens
from nflkit.sequences.onednn import use_onednn_linear
from nflkit.sequences.random_init import RandomInitSampler, UnsupportedArchitectureError
from nflkit.sequences.repetition import (
    compute_frequencies,
    compute_next_bit_accuracy,
    compute_repetition_complexity,
    enumerate_bit_strings,
)
from nflkit.sequences.scoring import compute_log_probabilities
from nflkit.utils.plotting import add_legend, create_panels, escape_label
from nflkit.utils.progress import ProgressTracker, iterate_without_progress
from nflkit.utils.random import fork_torch_rng
from nflkit.utils.validation import require, require_choice

Context = Literal["full", "one"]
SHORT_LENGTH = 10
LONG_LENGTH = 100
UNIFORM_SAMPLE_COUNT = 100_000
SAMPLING_BATCH_SIZE = 64


def study(
    models: Sequence[str] | None = None,
    samples: int = 5000,
    long_samples: int = 200,
    context: Context = "full",
    seed: int = 0,
    track: ProgressTracker = iterate_without_progress,
) -> Study:
    """Evaluate each model, pretrained and randomly initialized, on strings of 10 and 100 bits.

    Args:
        models: Hugging Face model names or directories. Defaults to GPT-2.
        samples: Number of 10-bit strings sampled from random initializations, at least 1. The probabilities
            under a pretrained model are computed exactly.
        long_samples: Number of 100-bit strings sampled from each of the two variants, at least 2.
        context: "full", or "one" for the random models of the paper's code (see `RandomInitSampler`).
        seed: Random seed for sampling.
        track: Function that wraps an iterable to report progress.
    """
    require(samples > 0, "samples", f"must be at least 1, got {samples}.")
    require(long_samples > 1, "long_samples", f"must be at least 2, got {long_samples}.")
    require_choice(context, get_args(Context), "context")
    generator = np.random.default_rng(seed)
    uniform_strings = generator.integers(2, size=(UNIFORM_SAMPLE_COUNT, LONG_LENGTH), dtype=np.int8)
    uniform_complexities = compute_repetition_complexity(uniform_strings)

    if isinstance(models, str):
        models = [models]
    sources: dict[str, Any] = {}
    skip_messages = []
    for name in models or [DEFAULT_MODEL]:
        model = LanguageModel.load(name)
        with fork_torch_rng(seed, model.network.device):
            try:
                sources[f"{name}, initialized"] = _evaluate_random_init(
                    model,
                    short_sample_count=samples,
                    long_sample_count=long_samples,
                    context=context,
                    uniform_complexities=uniform_complexities,
                    track=track,
                )
            except UnsupportedArchitectureError as error:
                skip_messages.append(f"Skipped the random initialization of {name}, because {error}.")
            sample_batch = partial(sample_bits, model, length=LONG_LENGTH)
            long_strings = _sample_in_batches(sample_batch, long_samples, SAMPLING_BATCH_SIZE, track, name)
        probabilities = compute_string_probabilities(model, SHORT_LENGTH, track)
        summary = _summarize_by_complexity(probabilities)
        sources[f"{name}, trained"] = summary | _run_t_test(long_strings, uniform_complexities)

    short_complexities = compute_repetition_complexity(enumerate_bit_strings(SHORT_LENGTH))
    string_counts = np.bincount(short_complexities)[1:]  # the lowest complexity is 1
    result = {
        "strings_per_complexity": string_counts.tolist(),
        "uniform_mean_complexity": uniform_complexities.mean(),
        "samples": {"short": samples, "long": long_samples, "uniform": UNIFORM_SAMPLE_COUNT},
        "context": context,
        "sources": sources,
    }
    findings = _format_findings(sources, long_samples, uniform_complexities.mean())
    return Study(result, {"bits": _plot_results(sources)}, findings + skip_messages)


def _format_findings(sources: dict[str, Any], long_sample_count: int, uniform_mean: float) -> list[str]:
    findings = [
        f"Mean complexity of {long_sample_count:,} strings of {LONG_LENGTH} bits. "
        f"Uniform ones have {uniform_mean:.2f}."
    ]
    for name, statistics in sources.items():
        findings.append(
            "  {}: {mean_complexity:.2f} (t = {t:.1f}, one-sided p = {p:.2g})".format(name, **statistics)
        )
    return findings


def _evaluate_random_init(
    model: LanguageModel,
    short_sample_count: int,
    long_sample_count: int,
    context: Context,
    uniform_complexities: np.ndarray,
    track: ProgressTracker,
) -> dict[str, Any]:
    """Return the statistics of random initializations: by complexity, and of the t-test."""
    sampler = RandomInitSampler(model, one_token_context=context == "one")

    def sample_strings(sample_count: int, length: int) -> np.ndarray:
        sample_batch = partial(sampler.sample_bits, length=length)
        batch_size = sampler.estimate_batch_size(length)
        return _sample_in_batches(sample_batch, sample_count, batch_size, track, model.name)

    short_strings = sample_strings(short_sample_count, SHORT_LENGTH)
    long_strings = sample_strings(long_sample_count, LONG_LENGTH)
    summary = _summarize_by_complexity(compute_frequencies(short_strings))
    return summary | _run_t_test(long_strings, uniform_complexities)


def compute_string_probabilities(
    model: LanguageModel, length: int, track: ProgressTracker = iterate_without_progress
) -> np.ndarray:
    """Return the probability of each row of `enumerate_bit_strings`, with only "0" and "1" as tokens."""
    tokens = model.get_token_ids("01")
    sequences = np.array(tokens)[enumerate_bit_strings(length)]
    scores = compute_log_probabilities(model, sequences.tolist(), tokens, track=track)
    log_probabilities = torch.stack(scores).double()  # (strings, length)
    return log_probabilities.sum(dim=1).exp().numpy()


def sample_bits(model: LanguageModel, sample_count: int, length: int) -> torch.Tensor:
    """Sample `(sample_count, length)` bits from the pretrained `model`."""
    tokens = model.get_token_ids("01")
    token_tensor = torch.tensor(tokens, device=model.network.device)
    with use_onednn_linear(model.network), model.restrict_vocabulary(tokens):
        return sample_tokens(model.network, model.start, token_tensor, sample_count, length)


def _sample_in_batches(
    sample_batch: Callable[[int], torch.Tensor],
    sample_count: int,
    max_batch_size: int,
    track: ProgressTracker,
    name: str,
) -> np.ndarray:
    """Return `(sample_count, length)` bits, from calls of `sample_batch` with nearly equal batch sizes."""
    batch_count = math.ceil(sample_count / max_batch_size)
    batch_sizes = [len(part) for part in np.array_split(range(sample_count), batch_count)]
    description = f"Sampling {sample_count:,} strings from {name}"
    batches = [sample_batch(batch_size) for batch_size in track(batch_sizes, description)]
    return torch.cat(batches).numpy()


def _summarize_by_complexity(probabilities: np.ndarray) -> dict[str, list[float]]:
    """Average the `probabilities` of all 10-bit strings, and their next-bit accuracies, by complexity.

    Log-probabilities would be infinite for the strings that were never sampled.
    """
    complexity = compute_repetition_complexity(enumerate_bit_strings(SHORT_LENGTH))
    accuracy = compute_next_bit_accuracy(probabilities)
    groups = [complexity == level for level in range(1, SHORT_LENGTH + 1)]
    return {
        "probabilities": probabilities.tolist(),
        "mean_probability": [probabilities[group].mean() for group in groups],
        "next_bit_accuracy": [accuracy[group].mean() for group in groups],
    }


def _run_t_test(strings: np.ndarray, uniform_complexities: np.ndarray) -> dict[str, float]:
    """Run a one-sided Welch's t-test of whether `strings` are less complex than uniform strings."""
    complexity = compute_repetition_complexity(strings)
    test = ttest_ind(complexity, uniform_complexities, equal_var=False, alternative="less")
    standard_error = complexity.std(ddof=1) / math.sqrt(len(strings))
    return {
        "mean_complexity": complexity.mean(),
        "standard_error": standard_error,
        "t": test.statistic,
        "p": test.pvalue,
    }


def _plot_results(sources: dict[str, Any]) -> Figure:
    figure, (probability_axes, accuracy_axes) = create_panels(2, size=(4.8, 3.3))
    for name, statistics in sources.items():
        probability_axes.plot(
            range(1, SHORT_LENGTH + 1), statistics["mean_probability"], marker=".", label=escape_label(name)
        )
        accuracy_axes.plot(range(1, SHORT_LENGTH + 1), statistics["next_bit_accuracy"], marker=".")
    probability_axes.set_yscale("log", nonpositive="mask")  # a complexity may have no sampled strings
    probability_axes.axhline(2.0**-SHORT_LENGTH, color="0.4", ls="--", lw=1, label="uniform bits")
    accuracy_axes.axhline(0.5, color="0.4", ls="--", lw=1)
    probability_axes.set(
        xlabel="complexity: shortest period", ylabel=f"mean probability of a {SHORT_LENGTH}-bit string"
    )
    accuracy_axes.set(xlabel="complexity: shortest period", ylabel="next-bit accuracy")
    add_legend(probability_axes)
    return figure
