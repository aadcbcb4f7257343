"""Storage of a certificate with its message and prior.

The prior is the state of the module before training, and the message encodes the trained weights. Together
they determine the classifier, and the certificate has the SHA-256 of both. A refusal is a file that records
why no certificate was issued. All files are untrusted, so their sizes and fields are checked when read.
"""

import hashlib
import math
import operator
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from nflkit.certification import prior as priors
from nflkit.certification.certificate import Certificate
from nflkit.certification.losses import describe_loss
from nflkit.certification.migration import migrate_version_1
from nflkit.certification.prior import PriorState
from nflkit.compression import bitstream
from nflkit.compression.codec import read_message
from nflkit.exceptions import InputError, StorageError, VerificationError
from nflkit.utils.io import read_versioned, write_atomically, write_versioned
from nflkit.utils.results import CERTIFICATE_FILE, REFUSAL_FILE
from nflkit.utils.validation import get_first_line

MESSAGE_FILE = "model.nfl"
PRIOR_FILE = "prior.safetensors"
VERSION = 2
REFUSAL_VERSION = 1
MAX_BYTES = {
    CERTIFICATE_FILE: 2**20,
    REFUSAL_FILE: 2**20,
    MESSAGE_FILE: bitstream.MAX_BYTES,
    PRIOR_FILE: 2**34,
}
_OPTIONAL_FIGURES = (
    "test_error",
    "test_bound",
    "majority_error",
    "prior_bound",
    "log_loss",
    "log_loss_bound",
)


def write_certificate(directory: Path, certificate: Certificate, message: bytes, prior: bytes) -> None:
    """Write the three files. The certificate is last, so that its existence implies that of the others."""
    _write_file(directory, PRIOR_FILE, prior)
    _write_file(directory, MESSAGE_FILE, message)
    write_versioned(directory / CERTIFICATE_FILE, certificate.to_dict(), VERSION)
    (directory / REFUSAL_FILE).unlink(missing_ok=True)


def copy_certificate(source: Path, destination: Path) -> None:
    """Copy the three files unchanged, so that the certificate keeps its format version."""
    for name in (PRIOR_FILE, MESSAGE_FILE, CERTIFICATE_FILE):
        _write_file(destination, name, _read_file(source, name))


def write_refusal(directory: Path, reason: str) -> None:
    """Record why no certificate was issued."""
    directory.mkdir(parents=True, exist_ok=True)
    write_versioned(directory / REFUSAL_FILE, {"reason": reason}, REFUSAL_VERSION)


def check_no_refusal(directory: Path) -> None:
    """Raise `VerificationError` with the reason if `directory` or one of its stages has a refusal."""
    for file in [directory / REFUSAL_FILE, *sorted(directory.glob(f"*/{REFUSAL_FILE}"))]:
        if file.is_file():
            refusal = read_versioned(_read_file(file.parent, REFUSAL_FILE), file, REFUSAL_VERSION)
            raise VerificationError(f"{file} records: {refusal.get('reason')!r}")


def _write_file(directory: Path, name: str, content: bytes) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with write_atomically(directory / name) as path:
        path.write_bytes(content)


def _read_file(directory: Path, name: str) -> bytes:
    path = directory / name
    if not path.is_file():
        raise StorageError(f"{directory} holds no {name}. Pass the directory of a certified run.")
    if path.stat().st_size > MAX_BYTES[name]:
        raise StorageError(
            f"{path} has {path.stat().st_size:,} bytes, larger than the limit of {MAX_BYTES[name]:,} bytes."
        )
    return path.read_bytes()


def read_certificate(directory: Path) -> Certificate:
    """Read the certificate in `directory`, converted to the current format."""
    certificate, _ = _read_versioned_certificate(directory)
    return certificate


def _read_versioned_certificate(directory: Path) -> tuple[Certificate, int]:
    """Return the certificate in the current format, and the version in which it was stored."""
    file = directory / CERTIFICATE_FILE
    stored = read_versioned(_read_file(directory, CERTIFICATE_FILE), file, VERSION)
    try:
        certificate = Certificate.from_dict(stored)
        _check_field_types(certificate)
        if stored["version"] < VERSION:
            certificate = migrate_version_1(certificate)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{file} is damaged ({get_first_line(error)}).") from error
    return certificate, stored["version"]


def _check_field_types(certificate: Certificate) -> None:
    """Raise `KeyError`, `TypeError` or `ValueError` for a field that computations cannot use."""
    for name in ("message", "prior", "data"):
        if name not in certificate.sha256:
            raise KeyError(name)
    config = certificate.terms
    for count in (config.allowance, config.subsample or 1, config.candidates, certificate.test_n or 1):
        operator.index(count)
    record = certificate.to_dict()
    optional_keys = [key for key in _OPTIONAL_FIGURES if record[key] is not None]
    for key in ["bound", "errors", *optional_keys]:
        if not math.isfinite(record[key]):
            raise ValueError(f"{key} must be finite, got {record[key]}")
    if certificate.loss is not None:
        describe_loss(certificate.loss)
    if certificate.loss_range is not None:
        min_loss, max_loss = certificate.loss_range
        if not -math.inf < min_loss < max_loss < math.inf:
            raise ValueError(f"loss_range must be a finite interval, got {certificate.loss_range}")


def _read_prior(path: Path) -> PriorState:
    """Read a prior, and check that it has every tensor that its metadata names."""
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            metadata = read_versioned(header.get("nflkit", ""), path, priors.VERSION)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        prior = PriorState(
            tensors,
            encoded_names=metadata["trained"],
            calibrated_layers=metadata["calibrated"],
            card=metadata["card"],
        )
        statistic_names = [f"{layer}.running_mean" for layer in prior.calibrated_layers]
        for name in [*prior.encoded_names, *statistic_names]:
            if name not in tensors:
                raise KeyError(name)
    except (SafetensorError, KeyError, TypeError) as error:
        raise StorageError(f"{path} is damaged ({get_first_line(error)}).") from error
    return prior


@dataclass(frozen=True)
class CertificateBundle:
    """A certificate, with the message and the prior from which its classifier is decoded."""

    certificate: Certificate
    message: bytes
    prior: PriorState
    version: int = VERSION  # of the format in which the certificate was stored

    @classmethod
    def read(cls, directory: Path) -> "CertificateBundle":
        """Read the three files, and check the digests and that the message can be decoded."""
        certificate, version = _read_versioned_certificate(directory)
        message = _read_file(directory, MESSAGE_FILE)
        for name, file, content in [
            ("message", MESSAGE_FILE, message),
            ("prior", PRIOR_FILE, _read_file(directory, PRIOR_FILE)),
        ]:
            if hashlib.sha256(content).hexdigest() != certificate.sha256[name]:
                raise VerificationError(
                    f"{directory / file} is not the {name} that was certified: its SHA-256 differs."
                )
        prior = _read_prior(directory / PRIOR_FILE)
        try:
            read_message(message, prior.encoded_tensors)
        except InputError as error:
            raise StorageError(f"{directory / MESSAGE_FILE} cannot be read: {error}") from error
        return cls(certificate, message, prior, version)
