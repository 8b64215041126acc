"""Tell separate peaks from a long ridge or a plateau, on which a search also stops in several places."""

import torch
from torch import Tensor

from torchbvm.numerics.weighted import WeightedPoints, kish_size

_MOST_BINS, _POINTS_PER_BIN = 20, 50
_DEPTH = 3.0  # how many times denser both sides must be: beyond the noise in bins of that size


def has_separate_peaks(points: WeightedPoints) -> Tensor:
    """(p,) booleans: whether each marginal density has a deep valley, judged from bins of equal mass."""
    size = float(kish_size(points.log_weights[0]).minimum(points.effective_sizes.min())) if points.random else torch.inf
    bins = int(max(3, min(_MOST_BINS, size / _POINTS_PER_BIN)))
    edges = points.quantile(torch.linspace(0.005, 0.995, bins + 1, dtype=torch.float64, device=points.points.device))
    widths = edges.diff(dim=0)
    narrowest_before, narrowest_after = widths.cummin(0).values, widths.flip(0).cummin(0).values.flip(0)
    depth, valley = (widths / narrowest_before.maximum(narrowest_after)).max(0, keepdim=True)
    if not (depth > _DEPTH).any():
        return depth[0] > _DEPTH
    # The gap between two rows of a grid looks like a valley too, but then its mass is all error.
    mass, error = points.probability_between(edges.gather(0, valley)[0], edges.gather(0, valley + 1)[0])
    return depth[0] * mass > _DEPTH * (mass + 2 * error)
