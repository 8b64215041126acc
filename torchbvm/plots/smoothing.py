"""A curve through weighted points."""

import itertools

import numpy as np
import scipy
import torch

from torchbvm.numerics.weighted import WeightedPoints, kish_size

_BINS = 500
_KNOTS = (0, 1, 2, 3, 4, 5, 7, 9, 13, 19)
_CROWDING = (0.1, 0.5, 1.0)  # knots are as dense as this power of the density: even for valleys, crowded for spikes
_PRICE = 2.0  # of a knot, in log likelihood
_RIDGE = 1e-4  # keeps the spline finite where there are no points


def marginal_curve(points: WeightedPoints, index: int, ends: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    """Values (m,) between the ends, and one coordinate's density there."""
    values = points.points[:, index].cpu().numpy()
    if points.points.shape[1] == 1:  # the density itself is known at each point
        values, rows = np.unique(values, return_index=True)
        shown = (values >= ends[0]) & (values <= ends[1])
        return values[shown], (points.log_density - points.log_totals[0]).exp().cpu().numpy()[rows[shown]]
    masses, edges = np.histogram(values, _BINS, ends, weights=points.weights[0].cpu().numpy())
    size = float(torch.fmin(kish_size(points.log_weights[0]), points.effective_sizes[index]))
    return (edges[1:] + edges[:-1]) / 2, _log_spline(size * masses) / (size * (edges[1] - edges[0]))


def _log_spline(counts: np.ndarray) -> np.ndarray:
    """Smooth counts (B,) whose logarithm is a cubic spline, with as many knots as the counts justify.

    Unlike a kernel estimate, it neither widens a normal density nor rounds off a wall.
    """
    bins, best, best_score = np.arange(_BINS) + 0.5, counts, -np.inf
    for count, power in itertools.product(_KNOTS, _CROWDING):
        below = (scipy.ndimage.gaussian_filter1d(counts, 2) ** power).cumsum()
        knots = np.unique(np.searchsorted(below, np.linspace(0, below[-1], count + 2)[1:-1]).clip(1, _BINS - 1))
        basis = scipy.interpolate.BSpline.design_matrix(bins, np.r_[[0] * 4, knots, [_BINS] * 4], 3).toarray()
        log_counts = _poisson_fit(basis, counts)
        score = counts @ log_counts - np.exp(log_counts).sum() - _PRICE * len(knots)
        if score > best_score:
            best, best_score = np.exp(log_counts), score
    return best


def _poisson_fit(basis: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The log of the fitted counts (B,), by Newton's method."""
    log_counts = np.log(counts + counts.mean() / 10)
    for _ in range(30):
        fitted, before = np.exp(log_counts), log_counts
        curvature = (basis.T * fitted) @ basis + _RIDGE * np.eye(basis.shape[1])
        log_counts = basis @ np.linalg.solve(curvature, basis.T @ (fitted * log_counts + counts - fitted))
        log_counts = np.minimum(log_counts, np.log(counts.sum()))
        if fitted @ (log_counts - before) ** 2 < 1e-4:
            break
    return log_counts
