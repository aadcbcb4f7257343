"""The language-model probes against doing the same one sequence at a time with transformers."""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import measure_seconds, print_table
from nflkit.probes.bits import compute_string_probabilities
from nflkit.probes.trees import DIGITS, compute_digit_log_probabilities
from nflkit.sequences.models import DEFAULT_MODEL, LanguageModel, sample_tokens
from nflkit.sequences.random_init import RandomInitSampler
from nflkit.sequences.repetition import enumerate_bit_strings
from nflkit.sequences.trees import sequences_by_complexity, spelled

BASELINE_SAMPLE_COUNT = 16  # the baseline is timed on this many sequences, and extrapolated


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = LanguageModel.load(name := parser.parse_args().model)
    device = model.network.device
    generator = np.random.default_rng(0)
    baseline = AutoModelForCausalLM.from_pretrained(name).to(device)
    bit_tokens = model.get_token_ids("01")
    token_ids = dict(
        zip(DIGITS + ",", model.get_token_ids(DIGITS, spaced=True) + model.get_token_ids(","), strict=True)
    )

    def estimate_unbatched_seconds(sequences: list[list[int]]) -> float:
        samples = [
            torch.tensor([[model.start, *sequences[row]]])
            for row in generator.choice(len(sequences), BASELINE_SAMPLE_COUNT)
        ]
        baseline(samples[0].to(device))
        total_seconds = sum(
            measure_seconds(lambda row: baseline(row.to(device)).logits.log_softmax(2).cpu(), row)
            for row in samples
        )
        return total_seconds / BASELINE_SAMPLE_COUNT * len(sequences)

    def sample_with_explicit_weights() -> None:
        for parameter, std in sampler.stds.items():
            parameter.normal_(0, std)
        with LanguageModel(name, sampler.network, model.tokenizer).restrict_vocabulary(bit_tokens):
            sample_tokens(sampler.network, model.start, torch.tensor(bit_tokens, device=device), 1, 10)

    print(f"Enumerating trees to complexity 7: {measure_seconds(sequences_by_complexity):.1f} s\n")
    levels = sequences_by_complexity()
    timings = {}
    strings = np.array(bit_tokens)[enumerate_bit_strings(10)].tolist()
    timings["all 1,024 strings of 10 bits"] = (
        estimate_unbatched_seconds(strings),
        measure_seconds(compute_string_probabilities, model, 10),
    )
    sampled_sequences = np.concatenate(
        [generator.choice(level, min(100, len(level)), replace=False) for level in levels]
    )
    texts = [spelled(sequence.tolist()) for sequence in sampled_sequences]
    timings[f"{len(texts)} sequences of trees"] = (
        estimate_unbatched_seconds([[token_ids[character] for character in text] for text in texts]),
        measure_seconds(compute_digit_log_probabilities, model, texts),
    )
    sampler = RandomInitSampler(model)
    sample_count = 8 * sampler.estimate_batch_size(10)
    timings[f"{sample_count} fresh initializations, 10 bits each"] = (
        sum(measure_seconds(sample_with_explicit_weights) for _ in range(4)) / 4 * sample_count,
        sum(measure_seconds(sampler.sample_bits, sample_count // 8, 10) for _ in range(8)),
    )
    rows = [
        [
            job,
            f"{baseline_seconds:.1f} s",
            f"{nflkit_seconds:.1f} s",
            f"{baseline_seconds / nflkit_seconds:.1f}×",
        ]
        for job, (baseline_seconds, nflkit_seconds) in timings.items()
    ]
    print_table(["Job", "One at a time", "nflkit", "Ratio"], rows)


if __name__ == "__main__":
    main()
