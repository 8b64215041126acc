"""Rank models of the same data by their evidence."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, Error, require_count
from torchbvm.inference.density import PosteriorDensity
from torchbvm.inference.modes import landmarks
from torchbvm.inference.posterior import Posterior, given_or_computed, problem_of
from torchbvm.model.problem import Problem
from torchbvm.numerics.isolation import autograd_available
from torchbvm.numerics.maximiser import Region, maximise
from torchbvm.samplers.contract import Method
from torchbvm.text import numbered, table

_WIDER = math.log(3)  # how much wider than ours another reasonable default box might be


@dataclass(frozen=True, repr=False)
class Comparison:
    """Models from the highest evidence to the lowest. Each tensor has an element for each."""

    names: tuple[str, ...]
    log_evidence: Tensor
    error: Tensor  # the numerical error of `log_evidence`
    laplace: Tensor  # Laplace's approximation to it, NaN where the posterior has no proper peak
    probability: Tensor  # of each model, if all were equally likely beforehand
    decided_by_default_prior: bool
    notes: tuple[str, ...]
    posteriors: dict[str, Posterior]

    @property
    def converged(self) -> Tensor:
        """Booleans: whether each posterior passed its checks."""
        return self.error.new_tensor([result.converged for result in self.posteriors.values()], dtype=torch.bool)

    def __repr__(self) -> str:
        rows = [["model", "log evidence", "behind", "probability", "Laplace", "Laplace's error", "method"]]
        columns = torch.stack([self.log_evidence, self.error, self.probability, self.laplace], 1).tolist()
        for name, (value, error, probability, laplace) in zip(self.names, columns, strict=True):
            result = self.posteriors[name]
            numbers = [f"{value:.2f} ± {error:.2f}", f"{columns[0][0] - value:.2f}", f"{probability:.2g}"]
            numbers += ["-", "-"] if math.isnan(laplace) else [f"{laplace:.2f}", f"{laplace - value:+.2f}"]
            rows.append([name, *numbers, result.method if result.converged else f"{result.method} (failed)"])
        return "\n\n".join([table(rows), numbered(self.notes)]).rstrip()


@autograd_available()
def compare(
    models: Mapping[str, Any], method: Method | None = None, seed: int = 0, progress: bool = True
) -> Comparison:
    """Ranks models, `Problem`s or `Posterior`s of the same targets by their evidence: the average likelihood."""
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ArgumentError('compare takes a dictionary of two or more models, such as {"rbf": one, "matern": other}.')
    require_count("seed", seed, 0)
    problems = {str(name): _named_problem(name, model) for name, model in models.items()}
    if len(problems) < len(models):
        raise ArgumentError(f"The models need distinct names, but {list(models)} read alike. Use strings.")
    _require_same_targets(problems)
    _require_same_contrasts(problems)
    found = {
        name: given_or_computed(problem, given, method, seed + i, progress)
        for i, ((name, problem), given) in enumerate(zip(problems.items(), models.values(), strict=True))
    }
    found = dict(sorted(found.items(), key=lambda item: -float(item[1].log_evidence.nan_to_num(-math.inf))))
    device = next(iter(problems.values())).device
    log_evidence, error, laplace = (
        torch.stack([part(result).to(device) for result in found.values()])
        for part in (
            lambda r: r.log_evidence,
            lambda r: r.log_evidence_error,
            lambda r: _laplace(r.problem),
        )
    )
    swayed = [
        f"{first} over {second}"
        for first, second in itertools.combinations(found, 2)
        if _default_priors_decide(found[first], found[second])
    ]
    notes = list(_doubts(found))
    if swayed:
        notes.append(
            f"A default flat prior decides the ranking of {', '.join(swayed)}: a box of another width would reverse "
            "it. Give the parameters priors that you believe, with Problem(model, prior=...)."
        )
    return Comparison(
        tuple(found), log_evidence, error, laplace, log_evidence.softmax(0), bool(swayed), tuple(notes), found
    )


def _named_problem(name: object, model: Any) -> Problem:
    try:
        return problem_of(model)
    except Error as error:
        raise type(error)(f"Model {name!r}: {error}") from error


def _laplace(problem: Problem) -> Tensor:
    """The log evidence from the exact curvature at the heaviest mode; NaN if that is not a peak."""
    density, rough = PosteriorDensity(problem), landmarks(problem).peaks.centres[0, 0]
    # The curvature changes to first order in the position, so the samplers' rough mode will not do.
    nearby = Region(rough - 10 * density.step, rough + 10 * density.step, density.step)
    mode = maximise(density.slope, rough[None, None], nearby, 1e-12, max_steps=30)
    factor, failure = torch.linalg.cholesky_ex(density.negative_hessian(mode.x[0, 0]))
    log_volume = 0.5 * len(rough) * math.log(2 * math.pi) - factor.diagonal().log().sum()
    return (mode.value[0, 0] + log_volume).masked_fill(failure.bool(), math.nan)


def _require_same_targets(problems: dict[str, Problem]) -> None:
    def targets(problem: Problem) -> Tensor:
        values = problem.live.data.targets.flatten()
        return values[~values.isnan()].sort().values.cpu()

    (first, reference), *others = ((name, targets(problem)) for name, problem in problems.items())
    for name, values in others:
        if values.shape != reference.shape or not values.allclose(
            reference, 1e-6, 1e-6 * float(reference.std(0, False))
        ):
            raise ArgumentError(
                f"{first!r} and {name!r} have different targets, so their evidence cannot be compared. Give every "
                "model the same targets and, in BoTorch, the same outcome_transform."
            )


def _require_same_contrasts(problems: dict[str, Problem]) -> None:
    if any(problem.contrasts for problem in problems.values()):
        first, *others = (problem.natural_likelihood.columns.cpu() for problem in problems.values())
        if not all(
            other.shape == first.shape and other.allclose(first, 1e-6, 1e-6 * float(first.abs().max()))
            for other in others
        ):
            raise ArgumentError(
                'Under likelihood="reml", only models with the same mean have evidence that can be compared. '
                'Use likelihood="ml" for all of them.'
            )


def _default_priors_decide(winner: Posterior, loser: Posterior) -> bool:
    """Whether narrowing the loser's default boxes to its posterior, and widening the winner's, closes the gap."""
    ahead, behind = _default_boxes(winner), _default_boxes(loser)
    # A box that both have, and that is far wider than either posterior, costs both the same.
    shared = {key for key in ahead.keys() & behind.keys() if min(ahead[key], behind[key]) > 1}
    slack = sum(behind[key] for key in behind.keys() - shared) + _WIDER * len(ahead.keys() - shared)
    return float(winner.log_evidence - loser.log_evidence) < slack


def _default_boxes(result: Posterior) -> dict[tuple[str, str], float]:
    """For each kind of parameter and default box: the log of how much wider the box is than the posterior."""
    problem = result.problem
    widths = problem.from_natural(problem.priors.support).diff(dim=0)[0].abs()
    excess = (widths / (4 * result.covariance.diagonal().sqrt())).log().clamp_min(0).tolist()
    boxes: dict[tuple[str, str], float] = {}
    for index in problem.priors.default.nonzero()[:, 0].tolist():
        key = (problem.names[index].rpartition(".")[2], f"{widths[index]:.2g}")
        while key in boxes:
            key = (key[0] + "'", key[1])
        boxes[key] = excess[index]
    return boxes


def _doubts(ranked: dict[str, Posterior]) -> Iterator[str]:
    for name, result in ranked.items():
        if not result.converged:
            yield f"The evidence of {name} is undetermined, and so is its place: {result.reason}."
        if not result.problem.priors.normalised:
            yield (
                f"The prior of {name} does not integrate to one, so its evidence is off by an unknown constant. "
                "Replace its penalties and truncated priors through Problem(model, prior=...)."
            )
    for (first, ahead), (second, behind) in itertools.pairwise(ranked.items()):
        if ahead.log_evidence - behind.log_evidence <= 3 * ahead.log_evidence_error.hypot(behind.log_evidence_error):
            yield f"{first} and {second} are closer than the numerical error can tell apart."
