"""The files at the top of a hold-out run's directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nflkit.certification.holdout.certificate import HoldoutCertificate
from nflkit.certification.serialization import write_refusal
from nflkit.exceptions import CertificationError
from nflkit.utils.results import NOTES_KEY, REFUSAL_FILE, write_result

STAGE_NAME = "main"


def write_holdout_result(directory: Path, certificate: HoldoutCertificate, notes: list[str]) -> None:
    """Write the certificate, and then `result.json`, which marks the run as finished."""
    certificate.save(directory)
    write_result(directory, {"stages": {STAGE_NAME: certificate.get_metrics()}, NOTES_KEY: notes})


@contextmanager
def record_refusal(directory: Path) -> Iterator[None]:
    """Store the reason of a `CertificationError` beside the run's model, which stays usable."""
    stage_directory = directory / STAGE_NAME
    (stage_directory / REFUSAL_FILE).unlink(missing_ok=True)
    try:
        yield
    except CertificationError as error:
        write_refusal(stage_directory, str(error))
        raise
