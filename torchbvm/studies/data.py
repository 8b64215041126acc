"""Simulated targets. A replicate's depend on nothing but the seed and its index."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchbvm.model.problem import Problem
from torchbvm.numerics.likelihood import Likelihood


@torch.no_grad()
def simulated(problem: Problem, natural: Tensor, seed: int, indices: Sequence[int]) -> Likelihood:
    """The likelihood of these replicates, drawn from the model at ``natural`` (p,) on its own design."""
    likelihood = problem.natural_likelihood
    mean, covariance = likelihood.moments(natural[None])
    # NumPy's generators take a seed of several numbers. Torch's keep 32 bits of one, so replicates could collide.
    normal = np.stack([np.random.default_rng([seed, i]).standard_normal(likelihood.columns.shape[1:]) for i in indices])
    noise = torch.einsum("bij,rbjk->rbik", torch.linalg.cholesky(covariance[0]), torch.from_numpy(normal).to(mean))
    return replace(likelihood, columns=problem.live.observations.without_gaps(mean[..., None] + noise))
