"""Results in files: safetensors, with JSON and a checksum in its header."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from torchbvm.diagnostics.report import Report
from torchbvm.errors import ArgumentError, FileError
from torchbvm.files import as_path, read_tensors, serialised, write_result
from torchbvm.inference.posterior import Posterior
from torchbvm.interop.records import decoded, encoded
from torchbvm.interop.stored_problem import Description, StoredProblem
from torchbvm.model.problem import Problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.studies.bootstrap import Bootstrap
from torchbvm.studies.simulation import Simulation

_FORMAT, _VERSION = "torchbvm", "1"
_RESTORE = "Copy it again from where it came, or compute the result again."


@autograd_available()
def save(result: Posterior | Report | Bootstrap | Simulation, path: str | os.PathLike[str]) -> None:
    """Writes a result, without its model or data. Any earlier file stays whole until the new one replaces it."""
    problem, path = _problem_of(result), as_path(path)
    tensors: dict[str, Tensor] = {}
    parts = {"problem": Description.of(problem), "result": result}
    texts = {name: json.dumps(encoded(part, name, tensors), allow_nan=False) for name, part in parts.items()}
    texts |= {"format": _FORMAT, "version": _VERSION}
    write_result(path, serialised(tensors, texts | {"sha256": _checksum(tensors, texts)}))


@autograd_available()
def load(path: str | os.PathLike[str], model: Any = None) -> Any:
    """The result that `save` wrote. Nothing in the file is run as code.

    Args:
        model: the model or the `Problem` that it came from, whatever values its free parameters have now. The result
            is then on that device, and can predict. Without one it is on the CPU, with all its numbers.
    """
    tensors, texts = _verified(as_path(path))

    def part(name: str, problem: Problem | None = None) -> Any:
        try:
            return decoded(json.loads(texts[name]), tensors, problem)
        except LookupError as error:
            raise _too_new(path, f"holds {error}") from error

    description = part("problem")
    return part("result", StoredProblem(description) if model is None else description.rebuilt(model))


def _problem_of(result: object) -> Problem:
    match result:
        case Posterior() | Report():
            return result.problem
        case Bootstrap():
            return result.mle.problem
        case Simulation():
            return result.experiment.problem
    raise ArgumentError(
        f"save(result, path) takes a Posterior, a Report, a Bootstrap or a Simulation, not a {type(result).__name__}."
    )


def _verified(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    if not path.is_file():
        raise FileError(f"There is no file {path}. Give the path that torchbvm.save wrote to.")
    try:
        tensors, texts = read_tensors(path)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}. Check its permissions.") from error
    except SafetensorError as error:
        raise FileError(f"{path} is cut short, damaged, or not from torchbvm.save ({error}). {_RESTORE}") from error
    if texts.get("format") != _FORMAT:
        raise FileError(f"{path} holds tensors, but torchbvm.save did not write it. Read it with safetensors.")
    if texts.pop("sha256", None) != _checksum(tensors, texts):
        raise FileError(f"{path} is damaged: its contents do not match their checksum. {_RESTORE}")
    if texts["version"] != _VERSION:
        raise _too_new(path, f"has version {texts['version']} of the format")
    return tensors, texts


def _checksum(tensors: Mapping[str, Tensor], texts: Mapping[str, str]) -> str:
    """Of the contents, so that it does not depend on how safetensors lays them out."""
    digest = hashlib.sha256(json.dumps(dict(texts), sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(json.dumps([name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]).encode())
        digest.update(tensor.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _too_new(path: object, evidence: str) -> FileError:
    return FileError(f"{path} {evidence}, so a later release of torchbvm wrote it. Upgrade torchbvm to read it.")
