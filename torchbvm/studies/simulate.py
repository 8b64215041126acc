"""Repeat the whole analysis on simulated data sets of several sizes."""

import functools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbvm.diagnostics.findings import VERDICTS
from torchbvm.errors import require_count
from torchbvm.inference.cascade import require_method
from torchbvm.model.checks import check_size
from torchbvm.model.designs import Design, Rule, checked_sizes
from torchbvm.model.problem import as_problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.samplers.contract import Method
from torchbvm.studies.checkpoint import Checkpoint
from torchbvm.studies.experiment import Experiment
from torchbvm.studies.outcomes import outcomes
from torchbvm.studies.runner import Runner
from torchbvm.studies.simulation import Simulation

_CPU_CHUNK_ENTRIES = 4_000_000  # of covariance matrices


@autograd_available()
def simulate(
    problem: Any,
    sizes: Iterable[int] | None = None,
    replicates: int = 200,
    truth: Any = None,
    design: Rule | None = None,
    method: Method | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    *,
    fixed_design: bool = False,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Simulation:
    """Runs `diagnose` on data drawn from a model or a `Problem` as it stands, or from another ``truth``.

    Args:
        sizes: the numbers of inputs. Without these and a design, the model's own inputs are kept.
        design: "uniform" (the default) or "sobol" in the box of the model's inputs; "expanding", which keeps their
            density; or a function of n and a ``torch.Generator`` that returns inputs (n, d).
        fixed_design: whether the replicates of one size share their inputs.
        executor, checkpoint, chunk_size: as for `bootstrap`.
    """
    require_count("seed", seed, 0)
    problem = as_problem(problem)
    problem.require_exact()
    require_method(method, len(problem.names))
    layout = Design.of(problem, "uniform" if design is None and sizes is not None else design)
    sizes = (layout.rows,) if sizes is None else checked_sizes(sizes)
    chunk_sizes = [_default_chunk_size(size, problem.device) if chunk_size is None else chunk_size for size in sizes]
    runner = Runner(replicates, chunk_sizes, executor, progress)
    check_size(problem.live.model, len(problem.names), problem.device, max(sizes))

    experiment = Experiment(problem, layout, fixed_design, truth, seed)
    numbers = _fingerprint(experiment, sizes)  # always, because it shows that every size can be simulated
    labels = {"kind": "simulate", "seed": seed, "sizes": sizes, "replicates": replicates, "method": method}
    labels |= {"parameters": problem.names, "coordinates": (problem.coordinates.base, *problem.coordinates.labels)}
    labels |= {"fixed_design": fixed_design, "use of truth": truth is not None}
    kept = None if checkpoint is None else Checkpoint(checkpoint, labels, numbers)
    rows = runner.run("Simulation", functools.partial(_outcomes, experiment, method, sizes, replicates), kept)
    results = {name: value.unflatten(0, (-1, replicates)) for name, value in rows.items()}
    verdict = np.array(VERDICTS)[results.pop("verdict").numpy()]
    return Simulation(experiment, sizes, verdict, **{name: value.to(problem.device) for name, value in results.items()})


def _default_chunk_size(size: int, device: torch.device) -> int:
    """Enough that a batch's fixed costs are a small part of it."""
    return 1024 if device.type != "cpu" else min(200, max(8, _CPU_CHUNK_ENTRIES // size**2))


@autograd_available()
def _outcomes(
    experiment: Experiment, method: Method | None, sizes: Sequence[int], replicates: int, indices: Sequence[int]
) -> dict[str, Tensor]:
    return outcomes(experiment, method, sizes[indices[0] // replicates], [index % replicates for index in indices])


def _fingerprint(experiment: Experiment, sizes: Sequence[int]) -> dict[str, Tensor]:
    """The first replicate of each size stands for the model, the design and the truth."""
    problem, points = experiment.problem, experiment.problem.scales.near_typical(3)
    points = torch.cat([points, problem.live.parameters.current[None]])
    values, priors = [], []
    for size in sizes:
        first = experiment.batch(size, [0]).problem
        values.append(first.natural_likelihood.value(points))
        priors += [first.priors.log_density(points), *first.priors.search_box]
    return {"model, design or truth": torch.cat(values), "priors": torch.cat(priors)}
