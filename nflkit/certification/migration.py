"""Conversion of a version 1 certificate to the current format."""

import math
from dataclasses import replace

from scipy.optimize import brentq
from scipy.special import rel_entr
from scipy.stats import beta

from nflkit.certification.certificate import Certificate

MAX_TEST_COUNT = 10**10


def migrate_version_1(certificate: Certificate) -> Certificate:
    """Add `test_n`, and retract the bounds that did not pay for the selection in a sweep."""
    config = certificate.terms
    certificate = replace(certificate, test_n=_infer_test_count(certificate))
    if not config.selection_bits:
        return certificate
    if certificate.test_error is not None and certificate.test_n is not None:
        test_bound = config.compute_holdout_bound(certificate.test_error, certificate.test_n)
        certificate = replace(certificate, test_bound=test_bound)
    unsound_names = []
    if config.subsample is not None:
        unsound_names.append("bound")
    if certificate.prior_bound is not None:
        unsound_names.append("prior_bound")
    retractions = [
        f"Its {name} does not pay for the selection among {config.candidates:,} trials, so it fails more "
        f"often than delta={config.delta:g}. Run the sweep again in a new directory."
        for name in unsound_names
    ]
    return replace(certificate, retractions=retractions)


def _infer_test_count(certificate: Certificate) -> int | None:
    """Invert version 1's hold-out bound, which decreases with the number of test examples."""
    error = certificate.test_error
    bound = certificate.test_bound
    delta = certificate.terms.delta
    if error is None or bound is None:
        return None
    if not 0 <= error < bound < 1:  # an error rate of 1 has the bound 1 for any count
        return None
    if certificate.terms.balanced:
        divergence = rel_entr(error, bound) + rel_entr(1 - error, 1 - bound)
        return max(1, round(-math.log(delta) / divergence))

    def compute_excess(count: float) -> float:
        return beta.isf(delta, error * count + 1, (1 - error) * count) - bound

    min_count = 0.5
    if not compute_excess(min_count) > 0 > compute_excess(MAX_TEST_COUNT):
        return None
    return max(1, round(brentq(compute_excess, min_count, MAX_TEST_COUNT)))
