"""How much wider predictions get once the hyperparameters' uncertainty is counted."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchbvm.inference.posterior import Posterior
from torchbvm.model.layout import present
from torchbvm.numerics.batching import in_chunks
from torchbvm.numerics.gaussian import Gaussian


class Widening(NamedTuple):
    """Standard deviations for each observation given the others, as multiples of those at the estimate."""

    median: float
    largest: float


def widening(posterior: Posterior, estimate: Tensor) -> Widening | None:
    """For the ``estimate`` (p,). Left out one at a time, the observations stand for new ones like them."""
    problem = posterior.problem
    naturals = torch.cat([problem.completed(estimate[None]), posterior.components()])
    whole = problem.with_coefficients.exact_part
    likelihood = whole.natural_likelihood

    @torch.no_grad()
    def left_out(natural: Tensor) -> tuple[Tensor, Tensor]:
        gaussian = Gaussian(likelihood.moments(natural), likelihood.columns, likelihood.replicates, overwrite=True)
        variances = 1 / gaussian.precision.diagonal(0, -2, -1)[..., None]
        return gaussian.weights * variances, variances

    errors, variances = in_chunks(left_out, naturals, entries=likelihood.entries)
    ratios = ((variances[1:].mean(0) + errors[1:].var(0, correction=0)) / variances[0]).sqrt()[present(whole) > 0]
    return Widening(float(ratios.median()), float(ratios.max())) if ratios.isfinite().all() else None
