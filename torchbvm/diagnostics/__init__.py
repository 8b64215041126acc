"""How far a posterior is from the normal distribution that "estimate ± standard error" assumes, and why."""

from torchbvm.diagnostics.analysis import diagnose
from torchbvm.diagnostics.ball import tail_and_hellinger
from torchbvm.diagnostics.findings import Finding
from torchbvm.diagnostics.gaps import covariance_gap, mean_gap, total_variation
from torchbvm.diagnostics.report import Report, Row
from torchbvm.diagnostics.surface import Surface
from torchbvm.diagnostics.tilting import mgf_gap

__all__ = [
    "Finding",
    "Report",
    "Row",
    "Surface",
    "covariance_gap",
    "diagnose",
    "mean_gap",
    "mgf_gap",
    "tail_and_hellinger",
    "total_variation",
]
