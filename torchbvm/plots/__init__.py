"""Results in, Matplotlib axes out."""

from torchbvm.plots.densities import joint, marginal
from torchbvm.plots.trends import trend

__all__ = ["joint", "marginal", "trend"]
