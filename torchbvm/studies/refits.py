"""The maximum of the likelihood for many data sets on one design.

They share the covariance, so one factorisation values a candidate start for all of them. Each data set climbs from
its best candidate, and then from those others that lie not far below the maximum found.
"""

import torch
from torch import Tensor

from torchbvm.inference.search import Search, climb
from torchbvm.inference.summits import Summits, summits
from torchbvm.numerics.stacks import joined, pick

_SPREAD, _NEIGHBOURS = 256, 12  # candidates over the plausible ranges, and how many others each must beat
_RIVALS = 8
# In log likelihood.
_MARGIN = 4.0  # and one more for each parameter
_PRECISELY = 1e-6  # a thousandth of a standard error


def refits(search: Search, optima: Tensor) -> Summits:
    """``optima`` (K, p) are those of the real data, in the search's own units."""
    starts, heights = _best_candidates(search, optima)
    found = search.maximise(starts[:, :1], _PRECISELY)
    rivals = heights[:, 1:] > found.value - _MARGIN - starts.shape[-1]
    if count := int(rivals.sum(1).max()):
        best = climb(search.objective, starts[:, 1 : 1 + count], search.region, found, rivals[:, :count])
        winners = search.maximise(best.x[:, :1], _PRECISELY, wanted=best.value[:, :1] > found.value)
        found = joined(found, winners)
        found = pick(found, found.value.argmax(1, keepdim=True))
    return summits(search, found, _PRECISELY)


def _best_candidates(search: Search, optima: Tensor) -> tuple[Tensor, Tensor]:
    """For each of the D data sets, starts (D, 1 + rivals, p) and their values (D, 1 + rivals), the highest first."""
    chosen, spread = search.starts(_SPREAD)
    if search.problem.approximation:  # whose data sets share no factorisation
        heights, choices = search.likelihood.table(optima).sort(descending=True)
        return optima[choices], heights
    candidates = torch.cat([spread, chosen, optima])
    values, scaled = search.likelihood.table(candidates), candidates / search.region.scale
    # Otherwise the best few would all lie on the flanks of one peak.
    neighbours = torch.cdist(scaled[:_SPREAD], scaled).topk(1 + _NEIGHBOURS, largest=False).indices
    values[:, :_SPREAD].masked_fill_(values[:, :_SPREAD] < values[:, neighbours].amax(-1), -torch.inf)
    heights, choices = values.topk(1 + _RIVALS)
    return candidates[choices], heights
