"""Ways in which the model that is analysed may differ from the one that its user has in mind."""

from collections.abc import Iterator

from gpytorch.kernels import InducingPointKernel

from torchbvm.model.problem import Problem
from torchbvm.text import listed


def caveats(problem: Problem) -> Iterator[str]:
    live = problem.live
    if (transform := getattr(live.model, "outcome_transform", None)) is not None:
        name = type(transform).__name__
        yield f"The parameters describe the targets after {name}, whose own uncertainty is not counted."
    if any(isinstance(module, InducingPointKernel) for module in live.model.modules()):
        yield (
            "The model analysed is N(mean, low-rank kernel + noise), with the inducing points held fixed. GPyTorch "
            "trains a lower bound with an extra trace term, whose optimum differs."
        )
    if problem.contrasts:
        yield (
            f"The likelihood is the restricted one (REML), which integrates out {listed(problem.contrasts.names)} "
            "under a flat prior. report.problem.mean_coefficients(report.mle.theta) gives their fit."
        )
    if problem.approximation and problem.exact_part.observations < problem.observations:
        yield f"The residuals and the widths of predictions are judged on {problem.exact_part.observations} rows."
    if live.observations.task_major:
        yield (
            "GPyTorch's log_prob pairs the targets wrongly when interleaved=False, so a fit made with it is suspect. "
            "Here they are paired correctly."
        )
    if live.jittered:
        yield "GPyTorch added jitter inside the model's own code at some points, so the likelihood is not exact there."
    if problem.route != "recorded":
        yield f"The model is evaluated by a slower route: {problem.route}."
