"""The result of a diagnosis, as data."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from torchbvm.diagnostics import markup
from torchbvm.diagnostics.assessment import STATISTICS
from torchbvm.diagnostics.findings import ABOUT_COVERAGE, VERDICTS, Finding
from torchbvm.diagnostics.model_check import ModelCheck
from torchbvm.diagnostics.rendering import render
from torchbvm.diagnostics.symptoms import predicted_coverage
from torchbvm.diagnostics.wald import Wald
from torchbvm.diagnostics.widening import Widening
from torchbvm.files import as_path, write_result
from torchbvm.inference.information import Information
from torchbvm.inference.mle import MLE
from torchbvm.inference.posterior import Posterior
from torchbvm.model.problem import Problem


class Row(NamedTuple):
    """One parameter, in natural units. What does not exist, or could not be computed, is None."""

    name: str
    estimate: float
    standard_error: float | None
    wald_interval: tuple[float, float] | None  # 95%, symmetric in the coordinates
    posterior_interval: tuple[float, float] | None  # 95%: with equal tails, or wider beside an edge of a default box
    wald_mass: float | None  # the posterior probability of the Wald interval
    wald_mass_error: float | None
    prior: str


@dataclass(frozen=True, repr=False)
class Report:
    """Each of the theorem's statistics is a scalar tensor, or None if it is not resolved; `errors` has their errors."""

    verdict: str
    rows: tuple[Row, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]  # about how the model was read; they do not affect the verdict
    mle: MLE
    information: Information
    posterior: Posterior
    wald: Wald
    check: ModelCheck
    errors: dict[str, Tensor] = field(default_factory=dict)
    mean_gap: Tensor | None = None
    covariance_gap: Tensor | None = None
    mgf_gap: Tensor | None = None
    tail_probability: Tensor | None = None
    hellinger: Tensor | None = None
    total_variation: Tensor | None = None
    widening: Widening | None = None
    neighbor_shift: Tensor | None = None  # (p,), under the Vecchia likelihood

    @property
    def problem(self) -> Problem:
        return self.posterior.problem

    @property
    def normality(self) -> str:
        """The verdict on whether the posterior is the normal one alone, whatever the model's fit."""
        verdicts = [finding.verdict for finding in self.findings if finding.code not in ABOUT_COVERAGE]
        return max(verdicts, key=VERDICTS.index, default=VERDICTS[0])

    @property
    def coverage(self) -> Tensor | None:
        """(p,): how often a 95% interval holds θ* under the given truth, in the limit. None without a truth."""
        return predicted_coverage(self.information) if self.information.given_truth else None

    def to_dict(self) -> dict[str, Any]:
        """Plain Python values that ``json.dumps`` accepts. A number that is not finite becomes None."""
        result = self.posterior
        return _plain(
            {
                "verdict": self.verdict,
                "normality": self.normality,
                "coverage": None if self.coverage is None else dict(zip(result.names, self.coverage, strict=True)),
                "model_check": {"p_value": self.check.p_value, **self.check.p_values},
                "observations": self.problem.observations,
                "coordinates": self.problem.coordinates.name,
                "log_likelihood": self.mle.log_likelihood,
                "log_evidence": result.log_evidence if result.converged else None,
                "method": result.method,
                "converged": result.converged,
                "checks": result.checks,
                "parameters": {row.name: dict(zip(row._fields[1:], row[1:], strict=True)) for row in self.rows},
                **{name: getattr(self, name) for name in STATISTICS},
                "errors": self.errors,
                "widening": self.widening and self.widening._asdict(),
                "neighbor_shift": None if self.neighbor_shift is None else list(self.neighbor_shift),
                "findings": [asdict(finding) for finding in self.findings],
                "notes": self.notes,
            }
        )

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """As one page that holds its plots, and needs no script, network or other file."""
        from torchbvm.plots.page import pictures  # plots depend on reports

        write_result(as_path(path), markup.page(self, pictures(self)).encode(errors="replace"))

    def __repr__(self) -> str:
        return render(self)

    def _repr_html_(self) -> str:
        return markup.fragment(self)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, Tensor | float):
        return float(value) if math.isfinite(value) else None
    return value
