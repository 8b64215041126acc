"""Evaluate a function in rounds, each where the fit so far expects to learn most."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchbvm.kernels import ProductMaternKernel
from torchbvm.model.covariance import PrivateKernel
from torchbvm.numerics.isolation import new_generator
from torchbvm.numerics.progress import progress_bar
from torchbvm.quadrature.calibration import Calibration
from torchbvm.quadrature.designs import sobol
from torchbvm.quadrature.evaluations import Evaluations
from torchbvm.quadrature.family import Family
from torchbvm.quadrature.integral import Integral
from torchbvm.quadrature.measures import Measure
from torchbvm.quadrature.placement import candidates, farthest_rows, greedy_rows
from torchbvm.quadrature.points import informative, require_moderate

_FIRST_ROUND = 12  # and two more for each dimension
_FEWEST = 32  # evaluations, for a tolerance to count as met
_SMOOTHEST = 4.5  # kernel for choosing nodes: a smoother one soon sees nothing left to learn
_LONGEST = 3.0  # lengthscale for choosing nodes, in standard deviations: an input may only seem to be irrelevant


@dataclass(frozen=True)
class Loop:
    seen: Evaluations
    measure: Measure
    calibration: Calibration
    budget: int  # with the evaluations that it starts with
    tolerance: float | None

    def run(self, progress: bool) -> Integral:
        with self.seen.kept(), progress_bar("Integral", "evaluations", progress, self.budget) as bar:
            self._begin()
            # A fit that meets the tolerance has yet to be tested. The next round looks where it has not been.
            claim: Integral | None = None
            while True:
                bar.update(len(self.seen.nodes) - bar.n)
                family, count = self._family(), self._round_size()
                seed = self.calibration.seed
                last = count <= 0 or not len(pool := candidates(self.measure, self.seen.nodes, count, seed))
                promising = self.tolerance is not None and (family is None or self._meets(family.sketch()))
                result = self._integral(family) if last or promising else None
                met = result is not None and self._meets(result)
                if result and claim and met and abs(result.mean - claim.mean) <= (self.tolerance or 0):
                    return replace(result, converged=True)
                if result and last:
                    return self._unfinished(result)
                claim = result if met else None
                if claim is None:
                    self.seen.add(pool[self._best_rows(family, pool, count)])
                else:
                    self.seen.add(pool[farthest_rows(self.measure, self.seen.nodes, pool, self._round_size(_FEWEST))])

    def _begin(self) -> None:
        known, first = self.seen.nodes, min(self.budget, _FIRST_ROUND + 2 * self.measure.dimension)
        pool = torch.cat([known, sobol(self.measure, first, self.calibration.seed)])
        self.seen.add(pool[informative(pool)[len(known) : first]])

    def _round_size(self, least_total: int = 0) -> int:
        # Smaller rounds overshoot a tolerance by less.
        count, growth = len(self.seen.nodes), 2.0 if self.tolerance is None else 1.4
        return min(self.budget, max(math.ceil(growth * count), least_total)) - count

    def _family(self) -> Family | None:
        require_moderate(self.seen.values)
        if self.calibration.is_default and self.calibration.has_scale(self.seen.values):
            return Family(self.measure, self.seen.nodes, self.seen.values)
        return None

    def _integral(self, family: Family | None) -> Integral:
        if family is None:
            return self.calibration.integral(self.measure, self.seen.nodes, self.seen.values)
        return family.integral(new_generator(self.calibration.seed))

    def _meets(self, result: Integral) -> bool:
        """Equal values are no reason to stop."""
        if self.tolerance is None or not self.calibration.has_scale(self.seen.values):
            return False
        return bool((result.interval() - result.mean).abs().max() <= self.tolerance)

    def _unfinished(self, result: Integral) -> Integral:
        if self.tolerance is None:
            return result
        note = f"The evaluations ran out before the tolerance of {self.tolerance:g} was met and confirmed."
        return replace(result, converged=False, notes=(*result.notes, f"{note} Raise max_evals."))

    def _best_rows(self, family: Family | None, pool: Tensor, count: int) -> Tensor:
        calibration, nodes, values = self.calibration, self.seen.nodes, self.seen.values
        if family is not None:
            nu, lengthscale = family.best()
            with lengthscale.device:
                kernel = ProductMaternKernel(min(nu, _SMOOTHEST), ard_num_dims=len(lengthscale)).double()
            kernel.lengthscale = lengthscale.clamp_max(_LONGEST)
            nodes, pool = family.standardised(nodes), family.standardised(pool)
            return greedy_rows(
                PrivateKernel(kernel, pool), family.measure, nodes, pool, count, True, family.wildness(pool)
            )
        if calibration.kind != "fixed" and not calibration.has_scale(values):
            return farthest_rows(self.measure, nodes, pool, count)
        plug_in = replace(calibration, kind="fixed" if calibration.kind == "fixed" else "empirical")
        ((fitted, _),), _ = plug_in.kernels(self.measure, nodes, values)
        return greedy_rows(fitted, self.measure, nodes, pool, count, calibration.unknown_mean)
