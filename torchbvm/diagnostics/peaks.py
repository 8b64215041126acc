"""Tell separate peaks from a long ridge or a plateau, on which a search also stops in several places."""

import torch
from torch import Tensor

from torchbvm.numerics.weighted import WeightedPoints, kish_size

_MOST_BINS, _POINTS_PER_BIN = 20, 50
_DEPTH = 3.0  # how many times denser both sides must be: beyond the noise in bins of that size


def has_separate_peaks(points: WeightedPoints) -> Tensor:
    """(..., p) booleans: whether each marginal density has a deep valley, judged from bins of equal mass."""
    size = kish_size(points.log_weights[0]).minimum(points.effective_sizes.amin(-1)).nan_to_num(0.0)
    bins = (size / _POINTS_PER_BIN + (0 if points.random else _MOST_BINS)).clamp(3, _MOST_BINS).floor()[..., None]
    steps = torch.arange(_MOST_BINS + 1, device=size.device)
    levels = 0.005 + 0.99 * (steps / bins).clamp_max(1)
    edges, real = points.quantile(levels), (steps[1:] <= bins)[..., None]
    widths = edges.diff(dim=-2).where(real, torch.inf)
    sides = widths.cummin(-2).values.maximum(widths.flip(-2).cummin(-2).values.flip(-2))
    if not points.random and (widths > _DEPTH * sides).any():
        # The gap between two rows of a grid looks like a valley. Coarser rules show how far apart the rows are.
        coarser = torch.stack([points.quantile(levels, row) for row in range(1, len(points.log_weights))])
        sides = sides.maximum((coarser - edges).abs().amax(0).median(-2, keepdim=True).values)
    return (widths > _DEPTH * sides).any(-2)
