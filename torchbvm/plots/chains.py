"""Markov chains, draw by draw."""

import numpy as np

from torchbvm.diagnostics import Report
from torchbvm.errors import ArgumentError
from torchbvm.inference.posterior import Posterior
from torchbvm.plots.canvas import Chosen, Grid, Panels, selection
from torchbvm.plots.densities import posterior_of
from torchbvm.plots.labels import label_parameter

_MOST_TRACES, _MOST_NAMED_CHAINS = 8, 8


def traces(result: Report | Posterior, parameters: Chosen = None, ax: Panels = None) -> np.ndarray:
    """(k,) axes: each chain's draws after warm-up, for these parameters or up to 8, even if the checks failed."""
    posterior = posterior_of(result)
    if posterior.chains is None:
        raise ArgumentError(
            f"This posterior comes from {posterior.method}, which has no chains to trace. "
            "Compute it with method=torchbvm.NUTS(), or draw it with plots.marginals."
        )
    least = posterior.ess.nan_to_num(0.0), "effective draws"  # a parameter that never moved has NaN
    chosen, title = selection(parameters, posterior.names, _MOST_TRACES, least)
    chains = posterior.points.points.cpu().tensor_split(posterior.chains)
    grid = Grid(ax, len(chosen), 1, (9, 1.6))
    for panel, index in zip(grid.axes, chosen, strict=True):
        for number, chain in enumerate(chains, 1):
            name = f"chain {number}" if len(chains) <= _MOST_NAMED_CHAINS else None
            panel.plot(chain[:, index], linewidth=0.6, alpha=0.8, label=name)
        panel.margins(x=0)
        label_parameter(panel.yaxis, posterior.problem, index)
    grid.axes[-1].set_xlabel("draw")
    checks = f"{posterior.method} {'passed' if posterior.converged else 'failed'} its checks"
    grid.caption(f"{checks}, with R-hat up to {posterior.checks['r_hat']:.3f}\n{title}".strip())
    return grid.axes
