"""Results in, Matplotlib axes out."""

from torchbvm.plots.chains import traces
from torchbvm.plots.densities import corner, joint, marginal, marginals
from torchbvm.plots.integrals import integral
from torchbvm.plots.predictions import bands
from torchbvm.plots.profiles import profile
from torchbvm.plots.trends import trend

__all__ = ["bands", "corner", "integral", "joint", "marginal", "marginals", "profile", "traces", "trend"]
