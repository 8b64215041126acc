"""Files that are never seen half written, and tensors in them."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor

from torchbvm.errors import ArgumentError, FileError


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f'This takes a path, such as "results/first", not a {type(path).__name__}.')
    return Path(path)


def write_result(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except (OSError, ValueError) as error:
        raise FileError(f"Cannot write {str(path)!r}: {error}. Give a file in a writable folder.") from error


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Under its own name a file is always whole, whenever the process dies. Its folder is made if need be.

    An `OSError` leaves any earlier file as it was, and no partial one.
    """
    path = Path(path).resolve()  # or a link would be replaced, and its target left stale
    partial = path.parent / f"{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def serialised(tensors: Mapping[str, Tensor], texts: dict[str, str] | None = None) -> bytes:
    """As a safetensors file."""
    return safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in tensors.items()}, texts)


def read_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The inverse of `serialised`. Raises `OSError` or `SafetensorError`."""
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
