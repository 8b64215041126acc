"""Evaluate a function in rounds, each where the fit so far expects to learn most."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchbvm.errors import IntegrandError
from torchbvm.kernels import ProductMaternKernel
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.progress import progress_bar
from torchbvm.quadrature.calibration import Calibration
from torchbvm.quadrature.designs import candidates, greedy_rows
from torchbvm.quadrature.family import Family
from torchbvm.quadrature.integral import Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.points import informative

_FIRST_ROUND = 12  # and two more for each dimension
_SMOOTHEST = 4.5  # kernel for choosing nodes: a smoother one soon sees nothing left to learn
_LONGEST = 3.0  # lengthscale for choosing nodes, in standard deviations: an input may only seem to be irrelevant


class Sequence:
    """The evaluations so far."""

    def __init__(
        self,
        function: Callable[[Tensor], Any],
        measure: Measure,
        calibration: Calibration,
        nodes: Tensor,
        values: Tensor,
    ) -> None:
        self._function, self._measure, self._calibration = function, measure, calibration
        rows = informative(nodes, values) if len(nodes) else slice(None)
        self.nodes, self.values = nodes[rows], values[rows]

    def run(self, budget: int, tolerance: float | None, progress: bool) -> Integral:
        """``budget`` counts the evaluations that it started with."""
        # Smaller rounds overshoot a tolerance by less.
        growth, first = 2.0 if tolerance is None else 1.4, min(budget, _FIRST_ROUND + 2 * self._measure.dimension)
        with progress_bar("Integral", "evaluations", progress, budget) as bar:
            self._evaluate(self._pool(first)[: max(0, first - len(self.nodes))])
            while True:
                bar.update(len(self.nodes) - bar.n)
                family, count = self._family(), min(budget, math.ceil(growth * len(self.nodes))) - len(self.nodes)
                last = count <= 0 or not len(pool := self._pool(count))
                if last or (tolerance is not None and (family is None or _meets(family.sketch(), tolerance))):
                    result = self._integral(family)
                    # Equal values are no reason to stop.
                    met = (
                        tolerance is not None and _meets(result, tolerance) and self._calibration.has_scale(self.values)
                    )
                    if last or met:
                        return result if tolerance is None else _judged(result, met, tolerance)
                self._evaluate(pool[self._best_rows(family, pool, count)])

    def _family(self) -> Family | None:
        if self._calibration.is_default and self._calibration.has_scale(self.values):
            return Family(self._measure, self.nodes, self.values)
        return None

    def _integral(self, family: Family | None) -> Integral:
        if family is None:
            return self._calibration.integral(self._measure, self.nodes, self.values)
        return family.integral(new_generator(self._calibration.seed))

    def _pool(self, count: int) -> Tensor:
        return candidates(self._measure, self.nodes, count, self._calibration.seed)

    def _best_rows(self, family: Family | None, pool: Tensor, count: int) -> Tensor | slice:
        calibration = self._calibration
        if family is not None:
            nu, lengthscale = family.best()
            with lengthscale.device:
                kernel = ProductMaternKernel(min(nu, _SMOOTHEST), ard_num_dims=len(lengthscale)).double()
            kernel.lengthscale = lengthscale.clamp_max(_LONGEST)
            nodes, pool = family.standardised(self.nodes), family.standardised(pool)
            return greedy_rows(PrivateKernel(kernel, pool), family.measure, nodes, pool, count, unknown_mean=True)
        if calibration.kind != "fixed" and not calibration.has_scale(self.values):
            return slice(count)
        plug_in = replace(calibration, kind="fixed" if calibration.kind == "fixed" else "empirical")
        ((fitted, _),), _ = plug_in.kernels(self._measure, self.nodes, self.values)
        return greedy_rows(fitted, self._measure, self.nodes, pool, count, calibration.unknown_mean)

    def _evaluate(self, nodes: Tensor) -> None:
        if not len(nodes):
            return
        try:
            returned = self._function(nodes.clone())
        except Exception as error:
            raise self._failure(f"raised {error!r} on points of shape {tuple(nodes.shape)}") from error
        values = _as_values(returned, nodes)
        if values is None:
            found = f"the shape {tuple(returned.shape)}" if hasattr(returned, "shape") else f"{returned!r:.60}"
            wanted = f"real numbers of shape ({len(nodes)},) for points of shape {tuple(nodes.shape)}"
            raise self._failure(f"must give {wanted}, but gave {found}", returned)
        finite = values.isfinite()
        self.nodes, self.values = torch.cat([self.nodes, nodes[finite]]), torch.cat([self.values, values[finite]])
        if not finite.all():
            raise self._failure(f"gave {values[~finite][0]} at {nodes[~finite][0].tolist()}", returned)

    def _failure(self, what: str, returned: Any = None) -> IntegrandError:
        return IntegrandError(
            f"The integrand {what}. This error's nodes and values hold the {len(self.nodes)} good evaluations so far. "
            "Mend the function, and go on with start=(error.nodes, error.values).",
            self.nodes,
            self.values,
            returned,
        )


def _as_values(returned: Any, nodes: Tensor) -> Tensor | None:
    try:
        values = returned.detach() if isinstance(returned, Tensor) else torch.tensor(np.asarray(returned), device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return None
    return (
        values.to(nodes).flatten()
        if values.shape in ((len(nodes),), (len(nodes), 1)) and not values.is_complex()
        else None
    )


def _meets(result: Integral, tolerance: float) -> bool:
    return bool((result.interval() - result.mean).abs().max() <= tolerance)


def _judged(result: Integral, met: bool, tolerance: float) -> Integral:
    missed = f"The evaluations ran out before the tolerance of {tolerance:g} was met. Raise max_evals."
    return replace(result, converged=met, notes=result.notes if met else (*result.notes, missed))
