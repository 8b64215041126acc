"""The exceptions. Each message names the cause and the fix."""

import contextlib
from collections.abc import Iterator
from numbers import Real
from typing import Any


class Error(Exception):
    """The base of every error that torchbvm raises."""


class ModelError(Error):
    """The model or its training data cannot be analysed."""


class ArgumentError(Error, ValueError):
    """An argument has the wrong type, shape or value."""


class TooLargeError(Error):
    """The job would not fit in memory."""


class CheckpointError(Error):
    """A checkpoint belongs to another study, or cannot be read or written."""


class FileError(Error):
    """A result cannot be saved, or a file holds none that can be loaded."""


class IntegrandError(Error):
    """A function that was being integrated failed. The evaluations so far are in ``nodes`` and ``values``."""

    def __init__(self, message: str, nodes: Any = None, values: Any = None, returned: Any = None) -> None:
        super().__init__(message)
        self.nodes, self.values, self.returned = nodes, values, returned


def require_count(name: str, value: object, minimum: int, maximum: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if maximum is not None and value > maximum:
        raise TooLargeError(f"{name} is {value:,}, and the limit is {maximum:,}. Ask for fewer.")


def require_level(level: object) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ArgumentError(f"level must be a number between 0 and 1, such as 0.95, not {level!r}.")


@contextlib.contextmanager
def needing(extra: str, library: str) -> Iterator[None]:
    """Around the import of an optional library, so that its absence is answered with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise Error(f'This needs {library}. In the project\'s folder, run: pip install ".[{extra}]"') from error
