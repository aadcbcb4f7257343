"""A classifier as a compressor of its labels (Goldblum et al. 2024, section 3.1 and Theorem 3.1).

A range coder stores each label in about `−log2 p(label | input)` bits, where p is the classifier's
prediction. If the bits of the model and of the labels together are far fewer than random labels would need,
the labels depend on the inputs.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from constriction import stream
from torch import nn

from nflkit.certification.evaluation import Predict, compute_logits, get_device, use_float32_inference
from nflkit.certification.evaluation_set import EvaluationSet
from nflkit.compression import range_coding
from nflkit.exceptions import CertificationError
from nflkit.utils.io import Key

# Weight of the uniform distribution in each prediction, which limits the bits of a confident error.
SMOOTHING = 0.01


@dataclass(frozen=True)
class LabelCode:
    """Code lengths of the labels, compressed with a classifier.

    `uniform_bits` is n·log2(classes), and `permutation_bits` is log2 of the number of distinct orders of the
    labels. `log10_p` is the base-10 logarithm of an upper bound on the probability that randomly permuted
    labels compress to at most `model_bits + label_bits`. It excludes `code_bits`, because the decoder's
    source code is the same for all labels.
    """

    model_bits: Annotated[int, Key("model_bits")]
    label_bits: Annotated[int, Key("label_bits")]
    code_bits: Annotated[int, Key("code_bits")]
    uniform_bits: Annotated[float, Key("uniform_bits")]
    permutation_bits: Annotated[float, Key("permutation_bits")]
    log10_p: Annotated[float, Key("log10_p")]


def compress_labels(
    module: nn.Module,
    predict: Predict,
    data: EvaluationSet,
    *,
    model_bits: int,
    code_bits: int,
) -> LabelCode:
    """Encode the labels with `module`, which must be in eval mode, and verify the round trip."""
    model_family = stream.model.Categorical(perfect=False)
    encoder = stream.queue.RangeEncoder()
    class_counts: Counter[int] = Counter()
    for probabilities, labels in _iterate_probabilities(module, predict, data):
        encoder.encode(labels, model_family, probabilities)
        class_counts.update(labels.tolist())
    code = range_coding.finish_encoding(encoder)
    decoder = range_coding.create_decoder(code)
    if not all(
        np.array_equal(decoder.decode(model_family, batch_probabilities), labels)
        for batch_probabilities, labels in _iterate_probabilities(module, predict, data)
    ):
        raise CertificationError(
            "compress_labels needs deterministic logits, but the labels did not decode in a second pass."
        )

    # Given the class sizes, labels that are independent of the inputs are equally likely in every order.
    log_class_permutations = sum(math.lgamma(class_size + 1) for class_size in class_counts.values())
    permutation_bits = (math.lgamma(len(data) + 1) - log_class_permutations) / math.log(2)
    log10_p = min(0.0, (model_bits + len(code) - permutation_bits) * math.log10(2))
    return LabelCode(
        model_bits=model_bits,
        label_bits=len(code),
        code_bits=code_bits,
        uniform_bits=len(data) * math.log2(probabilities.shape[1]),
        permutation_bits=permutation_bits,
        log10_p=log10_p,
    )


def _iterate_probabilities(
    module: nn.Module, predict: Predict, data: EvaluationSet
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the smoothed probabilities `(batch_size, classes)` and the int32 labels of each batch."""
    for inputs, labels in data.iterate_batches(get_device(module)):
        with use_float32_inference(module):
            logits = compute_logits(module, predict, inputs, len(labels))
            probabilities = logits.softmax(1).nan_to_num().cpu().double()
        uniform_probability = probabilities.new_tensor(1 / probabilities.shape[1])
        smoothed = probabilities.lerp(uniform_probability, SMOOTHING)
        yield smoothed.numpy(), labels.int().cpu().numpy()
