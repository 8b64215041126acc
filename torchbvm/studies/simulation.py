"""The result of a simulation study."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor

from torchbvm.diagnostics.assessment import STATISTICS
from torchbvm.diagnostics.findings import VERDICTS
from torchbvm.diagnostics.model_check import LEVEL
from torchbvm.errors import ArgumentError, require_count, require_level
from torchbvm.model.problem import Problem
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.isolation import autograd_available
from torchbvm.studies.experiment import Experiment
from torchbvm.studies.outcomes import COVERAGES, PER_PARAMETER
from torchbvm.text import listed, numbered, paragraph, rounded, table

_RESAMPLES = 2000


@dataclass(frozen=True, repr=False)
class Simulation:
    """R replicates of each of S sizes, in the problem's coordinates. What could not be computed is NaN."""

    experiment: Experiment
    sizes: tuple[int, ...]
    verdict: np.ndarray  # (S, R) strings
    failed: Tensor  # (S, R) booleans: the analysis raised an error
    # Each (S, R), as in `Report`.
    mean_gap: Tensor
    covariance_gap: Tensor
    mgf_gap: Tensor
    tail_probability: Tensor
    hellinger: Tensor
    total_variation: Tensor
    model_check: Tensor  # its p-value
    # Each (S, R, p).
    theta: Tensor  # the MLE
    standard_error: Tensor
    at_boundary: Tensor
    posterior_mean: Tensor
    wald_mass: Tensor
    target: Tensor  # what an interval should cover: the model's values or, under a truth, θ*
    wald_coverage: Tensor  # 1 if the 95% interval holds the target, and 0 if it misses or does not exist
    credible_coverage: Tensor
    sandwich_coverage: Tensor  # the same two once the sandwich has widened them; NaN without a truth
    adjusted_coverage: Tensor

    @property
    def names(self) -> tuple[str, ...]:
        return self.experiment.problem.names

    def average(self, name: str) -> Tensor:
        """(S,) or (S, p), over the replicates that have a finite value."""
        return self._finite(name).nanmean(1)

    def interval(self, name: str, level: float = 0.95) -> Tensor:
        """(2, S) or (2, S, p): a confidence interval for the `average`, by the percentile bootstrap.

        A coverage gets Clopper and Pearson's, since the bootstrap has no width where every replicate covers.
        """
        require_level(level)
        values, tails = self._finite(name), [(1 - level) / 2, (1 + level) / 2]
        if name in COVERAGES:
            hits, misses = ((values == outcome).sum(1).cpu().numpy() for outcome in (1, 0))
            lower = np.where(hits, scipy.special.betaincinv(hits, misses + 1, tails[0]), 0.0)
            upper = np.where(misses, scipy.special.betaincinv(hits + 1, misses, tails[1]), 1.0)
            return torch.from_numpy(np.stack([lower, upper])).to(values)

        def averages(resamples: Tensor) -> Tensor:
            count = values.shape[1]
            picks = np.stack([np.random.default_rng(seed).integers(count, size=count) for seed in resamples.tolist()])
            return values[:, torch.from_numpy(picks).to(values.device)].nanmean(2).movedim(1, 0)

        resampled = in_chunks(averages, torch.arange(_RESAMPLES, device=values.device), entries=values.numel())
        return resampled.nanquantile(values.new_tensor(tails), 0).where(values.isfinite().sum(1) > 1, torch.nan)

    @autograd_available()
    def replicate(self, size: int, index: int) -> Problem:
        """One data set again, to diagnose or to plot."""
        if size not in self.sizes:
            raise ArgumentError(f"The study has no size {size!r}. Choose from {self.sizes}.")
        require_count("index", index, 0)
        return self.experiment.replicate(size, index)

    @property
    def notes(self) -> tuple[str, ...]:
        """The replicates that need care, counted."""
        return tuple(self._doubts())

    def _finite(self, name: str) -> Tensor:
        if name not in (known := (*STATISTICS, *COVERAGES, *PER_PARAMETER)):
            raise ArgumentError(f"Unknown statistic {name!r}. Choose from {', '.join(known)}.")
        return getattr(self, name).nan_to_num(torch.nan, torch.nan, torch.nan)

    def _doubts(self) -> Iterator[str]:
        def counted(flags: Tensor) -> str:
            pairs = zip(self.sizes, flags.sum(1).tolist(), strict=True)
            return listed([f"{count} at n = {size}" for size, count in pairs if count], len(self.sizes))

        if self.failed.any():
            row, index = self.failed.nonzero()[0].tolist()
            yield (
                f"Some analyses failed ({counted(self.failed)}), and are left out of every average. "
                f"diagnose(study.replicate({self.sizes[row]}, {index})) shows why."
            )
        if (missing := self.standard_error.isinf().any(-1)).any():
            yield f"Some replicates lack a standard error ({counted(missing)}). That counts as a miss for Wald."
        if (missing := self.posterior_mean.isnan().any(-1) & ~self.failed).any():
            yield f"Some posteriors could not be computed ({counted(missing)}). Their intervals count as misses."
        for name in STATISTICS:
            if (missing := getattr(self, name).isnan() & ~self.failed).any():
                yield f"The average of {name} leaves out the replicates that did not resolve it ({counted(missing)})."

    def __repr__(self) -> str:
        rows = [["n", *map(str, self.sizes)]]
        counts = {verdict: (self.verdict == verdict).sum(1) for verdict in VERDICTS}
        counts |= {"on a boundary": self.at_boundary.any(-1).sum(1), "failed": self.failed.sum(1)}
        counts |= {"rejected by the model check": (self.model_check <= LEVEL).sum(1)}
        rows += [[label, *map(str, count.tolist())] for label, count in counts.items()]
        kinds = ["Wald", "credible", *(("sandwich", "adjusted") if self.experiment.truth is not None else ())]
        for name, kind in zip(COVERAGES, kinds, strict=False):
            cells = torch.cat([self.average(name)[None], self.interval(name)]).permute(2, 1, 0).tolist()
            for parameter, row in zip(self.names, cells, strict=True):
                rows.append([f"{kind} 95% covers {parameter}", *("{:.0%} [{:.0%}, {:.0%}]".format(*x) for x in row)])
        for name in STATISTICS:
            cells = torch.cat([self.average(name)[None], self.interval(name)]).T.tolist()
            rows.append([name, *map(_with_interval, cells)])
        heading = paragraph(
            f"Simulation of {self.failed.shape[1]:,} data sets of each size, in "
            f"{self.experiment.problem.coordinates.name} coordinates: counts, then averages with their 95% intervals."
        )
        return "\n\n".join([heading, table(rows), numbered(self.notes)]).rstrip()


def _with_interval(numbers: list[float]) -> str:
    return "-" if np.isnan(numbers).any() else "{} [{}, {}]".format(*(rounded(number, 0.0) for number in numbers))
