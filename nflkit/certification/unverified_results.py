"""Rules for verifying a certificate's test results when the test data is not available."""

from nflkit.exceptions import VerificationError

# The checks that compare the test data with the training data. A verifier repeats every other check.
OVERLAP_CHECK_NAMES = (
    "test examples in the training data",
    "test examples near the training data",
    "test groups in the training data",
)


def require_separate_test(has_separate_test: bool) -> None:
    """Raise unless the stored settings of a certificate with test results have test data of its own path."""
    if not has_separate_test:
        raise VerificationError(
            "The certificate claims a test_error, but its stored settings have no test data. If test data "
            "exists, pass it with --test or test_data."
        )
