"""One call for the integral of a function, of evaluations, of a fitted model or of a posterior."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, require_count
from torchbvm.inference.mle import MLE
from torchbvm.inference.posterior import posterior_in
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.isolation import autograd_available
from torchbvm.quadrature.calibration import Calibration
from torchbvm.quadrature.evaluations import Evaluations
from torchbvm.quadrature.fitted import of_model, of_posterior
from torchbvm.quadrature.integral import Integral
from torchbvm.quadrature.measures import Measure, require_measure
from torchbvm.quadrature.points import MAX_NODES, as_nodes, as_values, require_few
from torchbvm.quadrature.sequential import Loop

_BUDGET, _BUDGET_FOR_TOLERANCE = 64, 512


@autograd_available()
def integrate(
    integrand: Any,
    measure: Measure,
    *,
    max_evals: int | None = None,
    tolerance: float | None = None,
    start: tuple[Any, Any] | None = None,
    kernel: Any = None,
    calibration: str = "marginal",
    unknown_mean: bool | None = None,
    seed: int = 0,
    progress: bool = True,
) -> Integral:
    """The integral against a probability measure, with an error bar.

    Args:
        integrand: a function from points (m, d) to values (m,); a pair of nodes and exact values; a fitted ExactGP
            or an `MLE`; or a `Posterior` or `Report`, whose hyperparameters are then integrated out.
        max_evals: for a function; by default 64, or 512 with a tolerance.
        tolerance: for a function: stop once the 95% interval is within this of the mean.
        start: for a function: nodes and values that are already known. They count towards ``max_evals``.
        kernel: a GPyTorch kernel. By default, product Matérn kernels of several smoothnesses.
        calibration: "marginal" integrates the kernel's amplitude and free parameters out, "empirical" fits them, and
            "fixed" takes the kernel as it stands.
        unknown_mean: whether the prior's mean is an unknown constant, or zero. By default it is zero given a kernel.
    """
    require_count("seed", seed, 0)
    require_measure(measure)
    for_function = {"max_evals": max_evals, "tolerance": tolerance, "start": start}
    for_values = {
        "kernel": kernel,
        "unknown_mean": unknown_mean,
        "calibration": None if calibration == "marginal" else calibration,
    }
    if result := posterior_in(integrand):
        _refuse(for_function | for_values, "a posterior")
        return of_posterior(result, measure, seed)
    integrand = integrand.to_model() if isinstance(integrand, MLE) else integrand
    if hasattr(integrand, "likelihood") and isinstance(integrand, torch.nn.Module):
        _refuse(for_function | for_values, "a fitted model")
        return of_model(integrand, measure)

    if kernel is None and unknown_mean is False:
        raise ArgumentError(
            "The default kernels always have an unknown mean. Give a kernel=, or leave out unknown_mean=."
        )
    chosen = Calibration(kernel, calibration, kernel is None or bool(unknown_mean), seed)
    matrices = 12 + 3 * measure.dimension
    if not callable(integrand):
        _refuse(for_function, "evaluations")
        nodes, values = _evaluations(integrand, measure, "The integrand must be a function, a model, a Posterior or")
        require_few(len(nodes), nodes.device, matrices)
        return chosen.integral(measure.to(nodes.device), nodes, values)

    if not (tolerance is None or (isinstance(tolerance, Real) and 0 < tolerance < math.inf)):
        raise ArgumentError(f"tolerance must be a positive number, not {tolerance!r}.")
    budget = (_BUDGET if tolerance is None else _BUDGET_FOR_TOLERANCE) if max_evals is None else max_evals
    require_count("max_evals", budget, 1, MAX_NODES)
    require_few(budget, measure.mean.device, matrices)
    if kernel is not None:
        PrivateKernel(kernel, measure.mean[None])  # so that a wrong one costs no evaluations
    nodes = measure.mean[None][:0]
    nothing = start is None or (isinstance(start, tuple) and any(isinstance(x, Tensor) and not len(x) for x in start))
    nodes, values = (nodes, nodes[:, 0]) if nothing else _evaluations(start, measure, "start= must be")
    loop = Loop(Evaluations(integrand, nodes, values), measure.to(nodes.device), chosen, budget, tolerance)
    return loop.run(progress)


def _evaluations(pair: Any, measure: Measure, subject: str) -> tuple[Tensor, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2):
        raise ArgumentError(f"{subject} a pair of nodes and values, not a {type(pair).__name__}.")
    nodes = as_nodes(pair[0], measure.dimension)
    return nodes, as_values(pair[1], "The values", len(nodes), nodes.device)


def _refuse(options: dict[str, Any], subject: str) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise ArgumentError(f"{name}= has no meaning for {subject}. Leave it out.")
