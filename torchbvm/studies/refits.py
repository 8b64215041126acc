"""The maximum of the likelihood for many data sets on one design.

They share the covariance, so one factorisation values a candidate start for all of them. Each data set climbs from
its best candidate, and then from those others that lie not far below the maximum found.
"""

import torch
from torch import Tensor

from torchbvm.inference.search import ROUGHLY, Search, on_same_peak
from torchbvm.inference.summits import Summits, summits
from torchbvm.numerics.maximiser import Slope

_SPREAD, _NEIGHBOURS = 256, 12  # candidates over the plausible ranges, and how many others each must beat
_RIVALS = 8
# In log likelihood.
_MARGIN = 4.0  # and one more for each parameter
_PRECISELY = 1e-6  # a thousandth of a standard error


def refits(search: Search, optima: Tensor) -> Summits:
    """``optima`` (K, p) are those of the real data, in the search's own units."""
    starts, heights = _best_candidates(search, optima)
    everyone = torch.arange(len(starts), device=starts.device)
    first = search.maximise(starts[:, 0], everyone, ROUGHLY)
    starts[:, 0], heights[:, 0] = first.x, -torch.inf
    data, rank = (heights > first.value[:, None] - _MARGIN - starts.shape[-1]).nonzero().T
    known, heights[:, 0] = first.select(data), first.value

    def redundant(x: Tensor, slope: Slope) -> Tensor:
        return on_same_peak(x - known.x, slope.curvature, known.curvature) & (slope.value < known.value)

    if len(data):
        rivals = search.maximise(starts[data, rank], data, ROUGHLY, redundant)
        starts[data, rank], heights[data, rank] = rivals.x, rivals.value
    return summits(search, starts[everyone, heights.argmax(1)], _PRECISELY)


def _best_candidates(search: Search, optima: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the B data sets, starts (B, 1 + rivals, p) and their values (B, 1 + rivals), the highest first."""
    chosen, spread = search.starts(_SPREAD)
    candidates = torch.cat([spread, chosen, optima])
    values, scaled = search.likelihood.table(candidates).T, candidates / search.region.scale
    # Otherwise the best few would all lie on the flanks of one peak.
    neighbours = torch.cdist(scaled[:_SPREAD], scaled).topk(1 + _NEIGHBOURS, largest=False).indices
    values[:, :_SPREAD].masked_fill_(values[:, :_SPREAD] < values[:, neighbours].amax(-1), -torch.inf)
    heights, choices = values.topk(1 + _RIVALS)
    return candidates[choices], heights
