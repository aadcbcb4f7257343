"""Exceptions for invalid user input. The CLI prints them without a traceback."""


class InputError(ValueError):
    """An argument, setting or file that the user supplied is invalid.

    The message identifies the input and says how to fix it. The CLI prints it without a traceback.

    Examples:
        >>> import nflkit
        >>> try:
        ...     nflkit.report("missing")
        ... except nflkit.InputError as error:
        ...     print(type(error).__name__)
        StorageError
    """


class SettingError(InputError):
    """An invalid value at the dotted `key`, which lets a recipe report the file that set the value."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = key
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


class RecipeError(InputError):
    """A recipe file is missing or malformed, or a recipe file or flag sets an invalid value."""


class UsageError(InputError):
    """The command line cannot be parsed."""


class TrialError(InputError):
    """At least one trial of a sweep failed."""


class DataUnavailableError(InputError):
    """A known dataset or model is not available locally."""


class MissingDependencyError(InputError):
    """A feature needs an optional extra or a system library that is not installed."""


class DataError(InputError):
    """A data file, dataset or batch is malformed, or does not match what the model expects."""


class UnsupportedModelError(InputError):
    """A method cannot be applied to this model, training step or Trainer configuration."""


class CertificationError(InputError):
    """A certificate would not be valid for this model and data, so none is issued."""


class StorageError(InputError):
    """A run directory or a stored file is missing, damaged, of a later version, or belongs to another run."""


class DivergenceError(InputError):
    """The loss or the weights stopped being finite."""


class VerificationError(InputError):
    """The stored files, the data and the certificate's values are inconsistent."""
