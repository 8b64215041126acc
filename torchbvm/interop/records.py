"""Results as JSON and named tensors. Decoding makes nothing but plain values and the classes listed here."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbvm.diagnostics.findings import Finding
from torchbvm.diagnostics.model_check import ModelCheck
from torchbvm.diagnostics.report import Report, Row
from torchbvm.diagnostics.wald import Wald
from torchbvm.diagnostics.widening import Widening
from torchbvm.errors import FileError
from torchbvm.inference.cascade import Attempt
from torchbvm.inference.determined import Determined
from torchbvm.inference.information import Information
from torchbvm.inference.mle import MLE, Optimum
from torchbvm.inference.posterior import Posterior
from torchbvm.interop.fingerprint import Fingerprint
from torchbvm.interop.stored_experiment import StoredExperiment
from torchbvm.interop.stored_priors import StoredPrior
from torchbvm.interop.stored_problem import Description, Variable
from torchbvm.model.coordinates import Powers
from torchbvm.model.priors import Box
from torchbvm.model.problem import Problem
from torchbvm.model.vecchia import Vecchia
from torchbvm.numerics.weighted import WeightedPoints
from torchbvm.studies.bootstrap import Bootstrap
from torchbvm.studies.experiment import Experiment
from torchbvm.studies.simulation import Simulation

# These keys, and the names of each class's fields, are in users' files. A class may move or be renamed, but its key
# stays. A new field needs a default, and a renamed one needs translating in `decoded`.
RECORDS: dict[str, type] = {
    "attempt": Attempt,
    "bootstrap": Bootstrap,
    "box": Box,
    "determined": Determined,
    "distribution": StoredPrior,
    "experiment": StoredExperiment,
    "finding": Finding,
    "fingerprint": Fingerprint,
    "information": Information,
    "mle": MLE,
    "model_check": ModelCheck,
    "optimum": Optimum,
    "points": WeightedPoints,
    "posterior": Posterior,
    "powers": Powers,
    "problem": Description,
    "report": Report,
    "row": Row,
    "simulation": Simulation,
    "variable": Variable,
    "vecchia": Vecchia,
    "wald": Wald,
    "widening": Widening,
}
_KEYS = {kind: key for key, kind in RECORDS.items()}


def encoded(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """JSON for a value. Its tensors go into ``tensors``, each named by its ``path``."""

    def each(items: Mapping[str, Any]) -> dict[str, Any]:
        return {name: encoded(item, f"{path}/{name}", tensors) for name, item in items.items()}

    value = StoredExperiment.of(value) if isinstance(value, Experiment) else value
    if type(value) in _KEYS:
        return {"record": _KEYS[type(value)], "fields": each({name: getattr(value, name) for name in _fields(value)})}
    match value:
        case Problem():
            return {"same_as": "problem"}
        case Tensor():
            tensors[path] = value.detach().cpu()
            return {"tensor": path}
        case np.ndarray():
            return {"array": value.tolist()}
        case np.generic():
            return encoded(value.item(), path, tensors)
        case Mapping():
            return {"dictionary": each(value)}
        case tuple() | list() if not hasattr(value, "_fields"):  # or a record that is not listed would lose its names
            return [encoded(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | int() | float() | str():
            return value
    raise FileError(f"A file cannot hold the {type(value).__name__} at {path}. Use a number or a tensor there.")


def decoded(node: Any, tensors: Mapping[str, Tensor], problem: Problem | None = None) -> Any:
    """The inverse, with tensors on the problem's device. Raises `LookupError` at what this release does not know."""

    def each(items: dict[str, Any]) -> dict[str, Any]:
        return {name: decoded(item, tensors, problem) for name, item in items.items()}

    match node:
        case {"record": key, "fields": fields}:
            if unknown := fields.keys() - _fields(RECORDS[key]):
                raise KeyError(f"{key}.{min(unknown)}")
            return RECORDS[key](**each(fields))
        case {"same_as": "problem"}:
            return problem
        case {"tensor": path}:
            return tensors[path].to(problem.device if problem else torch.device("cpu"))
        case {"array": values}:
            return np.array(values)
        case {"dictionary": items}:
            return each(items)
        case {"float": text}:
            return float(text)
        case dict():
            raise KeyError(*node)
        case list():
            return tuple(decoded(item, tensors, problem) for item in node)
    return node


def _fields(record: Any) -> list[str]:
    if dataclasses.is_dataclass(record):
        return [field.name for field in dataclasses.fields(record) if field.init]
    return list(record._fields)
