"""One simulated data set, and what its report says."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbvm.diagnostics import Report, diagnose
from torchbvm.diagnostics.findings import VERDICTS
from torchbvm.diagnostics.report import STATISTICS
from torchbvm.errors import ModelError
from torchbvm.model.problem import Problem
from torchbvm.numerics.tabulated import tabulated
from torchbvm.samplers.contract import Method
from torchbvm.studies.designs import Design

PER_PARAMETER = ("theta", "standard_error", "posterior_mean", "target", "wald_mass")
COVERAGES = ("wald_coverage", "credible_coverage")

_INPUTS, _TARGETS, _SAMPLER = range(3)


@dataclass(frozen=True)
class Experiment:
    problem: Problem
    design: Design
    fixed_design: bool
    truth: Any  # None for the model itself
    method: Method | None
    seed: int

    def replicate(self, size: int, index: int) -> Problem:
        inputs = self.design.inputs(size, self._entropy(_INPUTS, size, 0 if self.fixed_design else index))
        entropy = self._entropy(_TARGETS, size, index)
        return self.problem.simulated(
            inputs, self.truth, lambda shape: torch.from_numpy(entropy.standard_normal(tuple(shape)))
        )

    def outcome(self, size: int, index: int) -> dict[str, Tensor]:
        """Scalars, and vectors (p,)."""
        try:
            problem = self.replicate(size, index)
            if len(problem.names) == 1:
                space, box = problem.scales.search_space, problem.priors.search_box
                problem.natural_likelihood = tabulated(problem.natural_likelihood, space, box)
            seed = int(self._entropy(_SAMPLER, size, index).integers(2**31))
            return self._blank() | self._read(diagnose(problem, self.method, self.truth, seed, progress=False))
        except (ModelError, torch.linalg.LinAlgError):
            return self._blank()

    def _blank(self) -> dict[str, Tensor]:
        """The outcome of a replicate that failed."""
        vector = torch.full_like(self.problem.theta, math.nan)
        return {
            **dict.fromkeys((*PER_PARAMETER, *COVERAGES), vector),
            **dict.fromkeys(STATISTICS, vector[0]),
            "at_boundary": torch.zeros_like(vector, dtype=torch.bool),
            "failed": vector.new_tensor(True, dtype=torch.bool),
            "verdict": vector.new_tensor(VERDICTS.index("undetermined"), dtype=torch.long),
        }

    def _read(self, report: Report) -> dict[str, Tensor]:
        target = self.problem.theta if self.truth is None else report.information.theta
        wald, converged = report.wald, report.posterior.converged

        def covers(ends: Tensor) -> Tensor:
            """An interval that does not exist covers nothing."""
            return (ends[0] <= target) & (target <= ends[1]) & ends.isfinite().all(0)

        return {
            **{name: getattr(report, name) for name in report.errors},
            **({"posterior_mean": report.posterior.mean, "wald_mass": wald.mass} if converged else {}),
            "theta": report.mle.theta,
            "standard_error": wald.standard_error,
            "target": target,
            "wald_coverage": covers(wald.ends).double(),
            "credible_coverage": (covers(wald.posterior_ends) & converged).double(),
            "at_boundary": report.mle.at_boundary,
            "failed": target.new_tensor(False, dtype=torch.bool),
            "verdict": target.new_tensor(VERDICTS.index(report.verdict), dtype=torch.long),
        }

    def _entropy(self, purpose: int, size: int, index: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, purpose, size, index])
