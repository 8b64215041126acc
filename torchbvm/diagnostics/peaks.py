"""Tell separate peaks from a long ridge or a plateau, on which a search also stops in several places."""

from dataclasses import replace

import torch
from torch import Tensor

from torchbvm.numerics.weighted import WeightedPoints, kish_size

_MOST_BINS, _POINTS_PER_BIN = 20, 50
_DEPTH = 3.0  # how many times denser both sides must be: beyond the noise in bins of that size


def has_separate_peaks(points: WeightedPoints) -> Tensor:
    """(p,) booleans: whether each marginal density has a deep valley, judged from bins of equal mass."""
    size = float(kish_size(points.log_weights[0]).minimum(points.effective_sizes.min())) if points.random else torch.inf
    bins = int(max(3, min(_MOST_BINS, size / _POINTS_PER_BIN)))
    levels = torch.linspace(0.005, 0.995, bins + 1, dtype=torch.float64, device=points.points.device)
    edges = points.quantile(levels)
    widths = edges.diff(dim=0)
    sides = widths.cummin(0).values.maximum(widths.flip(0).cummin(0).values.flip(0))
    if not points.random and (widths > _DEPTH * sides).any():
        # The gap between two rows of a grid looks like a valley. Coarser rules show how far apart the rows are.
        coarser = torch.stack(
            [replace(points, log_weights=row[None]).quantile(levels) for row in points.log_weights[1:]]
        )
        sides = sides.maximum((coarser - edges).abs().amax(0).median(0).values)
    return (widths > _DEPTH * sides).any(0)
