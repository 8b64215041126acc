"""A folder that keeps a study's finished replicates.

`study.safetensors` says which study it is. Each `replicates-<first index>.safetensors` holds a chunk's results.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from safetensors import SafetensorError
from torch import Tensor

from torchbvm.errors import ArgumentError, CheckpointError
from torchbvm.files import read_tensors, serialised, write_atomically
from torchbvm.text import listed

_FORMAT = "1"
_IDENTITY = "study.safetensors"
_ELSEWHERE = "Give checkpoint= another folder, or delete this one to start afresh."


class Checkpoint:
    """``labels`` and ``numbers`` tell one study from another. Their keys name the difference in an error."""

    def __init__(self, folder: str | os.PathLike[str], labels: Mapping[str, object], numbers: Mapping[str, Tensor]):
        if not isinstance(folder, str | os.PathLike):
            raise ArgumentError(f"checkpoint= takes the path of a folder, not {folder!r}.")
        self._folder = Path(folder)
        texts = {"format": _FORMAT} | {name: str(label) for name, label in labels.items()}
        if (self._folder / _IDENTITY).exists():
            self._require_same(texts, numbers)
        elif self._chunks():
            raise CheckpointError(f"The checkpoint {self._folder} has lost its {_IDENTITY}. {_ELSEWHERE}")
        else:
            self._write(_IDENTITY, serialised(numbers, texts))

    def finished(self) -> Iterator[dict[str, Tensor]]:
        return (_read(path)[0] for path in self._chunks())

    def keep(self, first: int, chunk: bytes) -> None:
        self._write(f"replicates-{first}.safetensors", chunk)

    def _chunks(self) -> list[Path]:
        return sorted(self._folder.glob("replicates-*.safetensors"))

    def _require_same(self, texts: Mapping[str, str], numbers: Mapping[str, Tensor]) -> None:
        kept_numbers, kept_texts = _read(self._folder / _IDENTITY)
        differences = [
            f"{name} ({kept_texts.get(name)} there, {text} here)"
            for name, text in texts.items()
            if kept_texts.get(name) != text
        ]
        # Not exactly, so that a study can go on on another device.
        differences = differences or [
            name
            for name, value in numbers.items()
            if not kept_numbers[name].allclose(value.cpu(), 1e-6, 0.0, equal_nan=True)
        ]
        if differences:
            raise CheckpointError(
                f"The checkpoint {self._folder} belongs to another study: it differs in its {listed(differences)}. "
                f"{_ELSEWHERE}"
            )

    def _write(self, name: str, content: bytes) -> None:
        try:
            write_atomically(self._folder / name, content)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write the checkpoint {self._folder}: {error}. It must be a folder with room to write in."
            ) from error


def _read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        return read_tensors(path)
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Delete that file, and run the study again.") from error
