"""A posterior, in the problem's coordinates, beside the normal distribution that the standard errors stand for."""

import itertools
from typing import TYPE_CHECKING

import numpy as np

from torchbvm.diagnostics import Report
from torchbvm.errors import ArgumentError
from torchbvm.inference.posterior import Posterior
from torchbvm.plots.canvas import Chosen, Grid, Panels, Parameter, axes, position, selection
from torchbvm.plots.labels import label_parameter
from torchbvm.plots.panels import Normal, Scene

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_MARGINALS, _MOST_IN_CORNER = 24, 6
_OBSERVED = {"color": "C1", "linestyle": "--", "label": "normal at the estimate"}
_EXPECTED = {"color": "C1", "linestyle": "--", "label": "normal with D0⁻²"}
_SANDWICH = {"color": "C2", "linestyle": "-.", "label": "normal with the sandwich"}


def marginal(result: Report | Posterior, parameter: Parameter = 0, ax: "Axes | None" = None) -> "Axes":
    """One parameter's posterior density. A report adds the normal density of its estimate and standard error."""
    scene = _scene(result)
    index, ax = position(parameter, scene.posterior.names), axes(ax)
    scene.marginal(ax, index)
    label_parameter(ax.xaxis, result.problem, index)
    ax.set_ylabel("density")
    ax.legend()
    return ax


def marginals(result: Report | Posterior, parameters: Chosen = None, ax: Panels = None) -> np.ndarray:
    """(k,) axes: `marginal` for these parameters, or for up to 24."""
    scene = _scene(result)
    chosen, title = _selection(result, parameters, _MOST_MARGINALS)
    grid = Grid(ax, len(chosen), 4, (2.7, 2.2))
    for panel, index in zip(grid.axes, chosen, strict=True):
        scene.marginal(panel, index)
        label_parameter(panel.xaxis, result.problem, index)
        panel.set_yticks([])
        panel.locator_params("x", nbins=4)
    grid.caption(title)
    return grid.axes


def joint(
    result: Report | Posterior, parameters: tuple[Parameter, Parameter] = (0, 1), ax: "Axes | None" = None
) -> "Axes":
    """Two parameters' posterior: the regions that hold 50% and 95% if there are no others, or else draws.

    A report adds the ellipses that hold as much of the normal distribution at its estimate: among draws, 95%.
    """
    scene = _scene(result)
    pair, _ = _selection(result, parameters, 2)
    if len(pair) != 2:
        raise ArgumentError(f"A joint plot takes two different parameters, not {parameters!r}.")
    scene.joint(ax := axes(ax), pair)
    label_parameter(ax.xaxis, result.problem, pair[0])
    label_parameter(ax.yaxis, result.problem, pair[1])
    ax.legend()
    return ax


def corner(result: Report | Posterior, parameters: Chosen = None, ax: Panels = None) -> np.ndarray:
    """(k, k) axes: these parameters, or up to 6, alone on the diagonal and in pairs below it.

    A report adds the normal at its estimate with covariance D0⁻² and, if it was given a truth, with the sandwich.
    """
    scene = _scene(result, theorem=True)
    chosen, title = _selection(result, parameters, _MOST_IN_CORNER)
    count = len(chosen)
    grid = Grid(ax, count**2, count, (1.9, 1.8) if count > 2 else (2.8, 2.6))
    panels = grid.axes.reshape(count, count)
    for row, column in itertools.product(range(count), repeat=2):
        panel = panels[row, column]
        if column > row:
            panel.set_visible(False)
            continue
        panel.locator_params(nbins=3)
        panel.xaxis.label.set_fontsize("small")
        panel.yaxis.label.set_fontsize("small")
        panel.tick_params(labelbottom=row == count - 1, labelleft=column == 0, labelsize="small")
        if column == row:
            scene.marginal(panel, chosen[row])
            panel.set_yticks([])
        else:
            scene.joint(panel, [chosen[column], chosen[row]])
            panel.yaxis.offsetText.set_visible(column == 0)
        panel.xaxis.offsetText.set_visible(row == count - 1)
        if row == count - 1:
            label_parameter(panel.xaxis, result.problem, chosen[column])
        if column == 0 < row:
            label_parameter(panel.yaxis, result.problem, chosen[row])
    grid.caption(title)
    return panels


def posterior_of(result: Report | Posterior) -> Posterior:
    posterior = result.posterior if isinstance(result, Report) else result
    if not isinstance(posterior, Posterior):
        raise ArgumentError(f"This plot takes the result of diagnose or posterior, not a {type(result).__name__}.")
    return posterior


def _scene(result: Report | Posterior, theorem: bool = False) -> Scene:
    """The normals are the ``theorem``'s, or else the one behind the standard errors."""
    if not (posterior := posterior_of(result)).converged:
        raise ArgumentError(f"The posterior is not reliable, so it is not drawn: {posterior.reason}. Allow more draws.")
    if not isinstance(result, Report):
        return Scene(posterior)
    if not theorem:
        return Scene(posterior, result.mle, [Normal(result.wald.covariance, _OBSERVED)])
    information = result.information
    # Without a truth the sandwich is D0⁻² by assumption, and drawing it would look like agreement.
    sandwich = [Normal(information.sandwich, _SANDWICH)] if information.given_truth else []
    return Scene(posterior, result.mle, [Normal(information.expected_covariance, _EXPECTED), *sandwich])


def _selection(result: Report | Posterior, parameters: Chosen, most: int) -> tuple[list[int], str]:
    least = (result.wald.mass, "mass in Wald") if isinstance(result, Report) else None
    return selection(parameters, result.problem.names, most, least)
