"""The posterior against N(MLE, D0⁻²). ``estimate`` is the MLE (..., p), and ``information`` is D0² (..., p, p)."""

import math

import torch
from torch import Tensor

from torchbvm.diagnostics.resolution import as_probability
from torchbvm.numerics.weighted import Estimate, WeightedPoints


def mean_gap(points: WeightedPoints, estimate: Tensor, information: Tensor) -> Estimate:
    """T4 = ‖D0 (mean - MLE)‖²."""

    def squared_norm(vectors: Tensor) -> Tensor:
        return ((vectors.unsqueeze(-2) @ information).squeeze(-2) * vectors).sum(-1).clamp_min(0)

    value, error = points.estimate(squared_norm(points.means - estimate))
    # Noise in the mean adds to a squared norm even where the true gap is nil.
    floor = points.error_from(squared_norm(points.means[1:] - points.means[0]).sqrt()).square()
    return Estimate(value, error.hypot(floor))


def covariance_gap(points: WeightedPoints, information: Tensor) -> Estimate:
    """T5 = |I - D0 Σ D0|, in the spectral norm."""
    values, vectors = torch.linalg.eigh(information.nan_to_num(0.0, 0.0, 0.0))
    root = vectors * values.clamp_min(0).sqrt().unsqueeze(-2)
    scaled = (root.mT @ points.covariances @ root).nan_to_num(0.0, 0.0, 0.0)
    value = (1 - torch.linalg.eigvalsh(scaled[0])).abs().amax(-1)
    # The norm of the noise bounds both the scatter of an extreme eigenvalue and its bias.
    return Estimate(value, points.error_from(torch.linalg.eigvalsh(scaled[1:] - scaled[0]).abs().amax(-1)))


def total_variation(points: WeightedPoints, estimate: Tensor, information: Tensor) -> Estimate:
    """The most by which the two differ on the probability of any event. NaN if D0² is singular."""
    factor, singular = torch.linalg.cholesky_ex(information)
    log_height = factor.diagonal(0, -2, -1).log().sum(-1, keepdim=True) - factor.shape[-1] / 2 * math.log(2 * math.pi)
    log_normal = log_height - 0.5 * ((points.points - estimate.unsqueeze(-2)) @ factor).square().sum(-1)
    # As E (1 - normal / posterior)₊, whose terms are bounded and which needs no points where the posterior has none.
    excess = -(log_normal - points.log_density + points.log_totals[..., None]).clamp_max(0).expm1()
    return as_probability(points.estimate((points.weights * excess).nansum(-1)), points).only(singular == 0)
