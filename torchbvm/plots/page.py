"""The pictures on a report's page."""

import io
from collections.abc import Iterator

from torchbvm.diagnostics import Report
from torchbvm.diagnostics.markup import Picture
from torchbvm.plots.canvas import matplotlib_module
from torchbvm.plots.chains import traces
from torchbvm.plots.densities import corner, marginals

_DOTS = 144  # to the inch: one and a half to a browser's pixel
_CAPTIONS = {
    marginals: "Each parameter's posterior, beside the normal distribution of its estimate and standard error.",
    corner: "The posterior of each pair. An ellipse holds 95% of a normal distribution, and any inside it 50%.",
    traces: "The chains, after warm-up.",
}


def pictures(report: Report) -> Iterator[Picture]:
    """Drawn without pyplot, so that no window opens and no backend is chosen."""
    posterior = report.posterior
    possible = {
        marginals: posterior.converged,
        corner: posterior.converged and len(posterior.names) > 1,
        traces: posterior.chains is not None,
    }
    for plot in filter(possible.get, _CAPTIONS):
        figure, png = matplotlib_module("figure").Figure(), io.BytesIO()
        plot(report, ax=figure)
        figure.savefig(png, format="png", dpi=_DOTS, transparent=False, metadata={"Software": None})
        yield Picture(png.getvalue(), round(96 * figure.get_figwidth()), _CAPTIONS[plot])
