"""Findings as data, and the limits of each verdict."""

from dataclasses import dataclass

VERDICTS = ("trustworthy", "marginal", "unreliable", "undetermined")  # each overrides those before it
TRUSTWORTHY_MASS, MARGINAL_MASS = 0.92, 0.80  # the least posterior probability of a Wald 95% interval
TRUSTWORTHY_WIDTH, MARGINAL_WIDTH = 1.5, 3.0  # its greatest width, as a multiple of the posterior interval's
TRUSTWORTHY_SHIFT, MARGINAL_SHIFT = 0.5, 1.1  # in standard errors: what leaves a normal posterior those masses
# Findings about whether the model is right. The rest are about whether the posterior is the normal one.
ABOUT_COVERAGE = ("model_check", "misspecified", "truth_on_boundary", "too_few_neighbors")


@dataclass(frozen=True)
class Finding:
    code: str
    verdict: str  # the best verdict that it leaves possible
    parameters: tuple[str, ...]
    message: str
    remedy: str
