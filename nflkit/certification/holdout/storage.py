"""Reading a hold-out certificate with validation, and comparing it with a recomputed one.

A hold-out certificate bounds a model's loss from examples that it was not trained on. The file is untrusted,
so its size, the type of each field and the consistency of the values are checked before any use.
"""

import math
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

from nflkit.certification.certificate import Certificate
from nflkit.certification.holdout.certificate import METHOD, VERSION, HoldoutCertificate
from nflkit.certification.holdout.issuing import HoldoutConfig
from nflkit.certification.losses import CUSTOM_LOSS_NAME, create_loss, describe_loss
from nflkit.certification.record_comparison import are_values_close, pair_fields
from nflkit.certification.serialization import read_certificate
from nflkit.exceptions import StorageError, VerificationError
from nflkit.utils.io import from_record, get_stored_fields, read_versioned
from nflkit.utils.results import CERTIFICATE_FILE
from nflkit.utils.validation import format_list, get_first_line, require_choice

MAX_FILE_BYTES = 2**26
RELATIVE_TOLERANCE = 1e-6  # float32 outputs differ slightly between machines
MAX_LISTED_DIFFERENCES = 10


def is_holdout_certificate(directory: Path) -> bool:
    """Return whether `directory` has a `certificate.json` whose method is "holdout"."""
    path = directory / CERTIFICATE_FILE
    return path.is_file() and _read_record(path).get("method") == METHOD


def read_any_certificate(directory: Path) -> Certificate | HoldoutCertificate:
    """Read the certificate in `directory`, whichever method issued it."""
    if is_holdout_certificate(directory):
        return read_holdout_certificate(directory)
    return read_certificate(directory)


def read_holdout_certificate(directory: str | Path) -> HoldoutCertificate:
    """Read what `HoldoutCertificate.save` wrote, or raise `StorageError` if it is missing or malformed."""
    path = Path(directory).expanduser() / CERTIFICATE_FILE
    if not path.is_file():
        raise StorageError(f"{directory} holds no {CERTIFICATE_FILE}. Pass the directory of a certificate.")
    record = _read_record(path)
    if record.get("method") != METHOD:
        raise StorageError(f"{path} is not a hold-out certificate: its method is {record.get('method')!r}.")
    del record["version"]
    try:
        certificate = from_record(HoldoutCertificate, record)
        _validate_field_types(certificate)
        _validate_values(certificate)
    except (KeyError, TypeError, ValueError) as error:
        raise StorageError(f"{path} is damaged ({get_first_line(error)}).") from error
    return certificate


def compare_certificates(stored: HoldoutCertificate, recomputed: HoldoutCertificate) -> None:
    """Raise `VerificationError`, naming the fields, unless every field of the two certificates agrees."""
    differences = []
    for key, actual, expected in pair_fields(stored.to_dict(), recomputed.to_dict(), expand_lists=True):
        if not are_values_close(actual, expected, RELATIVE_TOLERANCE):
            differences.append(f"{key} is {expected!r}, not {actual!r}")
    if differences:
        listing = format_list(differences, MAX_LISTED_DIFFERENCES)
        raise VerificationError(f"The certificate differs from its recomputation: {listing}.")


def _read_record(path: Path) -> dict[str, Any]:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise StorageError(f"{path} has {size:,} bytes, larger than the limit of {MAX_FILE_BYTES:,} bytes.")
    return read_versioned(path.read_bytes(), path, VERSION)


def _validate_field_types(instance: Any) -> None:
    """Raise `TypeError` unless each field of the dataclass `instance` matches its annotation."""
    for key, field in get_stored_fields(instance).items():
        annotation = get_args(field.type)[0]
        if not _has_type(getattr(instance, field.name), annotation):
            raise TypeError(f"{key} must have the type {annotation}, and be finite")


def _has_type(value: Any, annotation: Any) -> bool:
    """Match a JSON `value` against a union, list, dict, dataclass or scalar `annotation`."""
    arguments = get_args(annotation)
    if isinstance(annotation, UnionType):
        return any(_has_type(value, member) for member in arguments)
    if get_origin(annotation) is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if get_origin(annotation) is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if is_dataclass(value):
        _validate_field_types(value)
    if annotation is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is annotation


def _validate_values(certificate: HoldoutCertificate) -> None:
    """Raise if a value is out of range. The config and the loss are built only for their validation."""
    HoldoutConfig(certificate.delta, certificate.candidates, delta_fraction=certificate.delta_fraction)
    if certificate.loss["name"] != CUSTOM_LOSS_NAME:
        create_loss(certificate.loss)
    describe_loss(certificate.loss)
    require_choice(certificate.inequality, ("clopper_pearson", "betting"), "inequality")
    if (certificate.test_error is None) != (certificate.test_count is None):
        raise ValueError("test_error and test_n must both be numbers, or both be null")
    min_loss, max_loss = certificate.loss_range
    is_in_range = min_loss <= certificate.bound <= max_loss or math.isclose(certificate.bound, max_loss)
    if not is_in_range:
        raise ValueError(f"bound must be in [{min_loss}, {max_loss}], got {certificate.bound}")
    if certificate.n < 1:
        raise ValueError(f"n must be at least 1, got {certificate.n}")
    class_count = len(certificate.class_bounds)
    if class_count != len(certificate.classes):
        raise ValueError("classes must have distinct labels")
    for target, prediction, count in certificate.confusion:
        if not (0 <= target < class_count and -1 <= prediction < class_count and count > 0):
            raise ValueError(f"confusion has the invalid cell {[target, prediction, count]}")
