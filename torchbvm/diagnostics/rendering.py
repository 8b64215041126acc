"""What a report says, as sections, and those as text. `markup` writes the same sections as HTML."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from torchbvm.diagnostics.ball import normal_tail
from torchbvm.diagnostics.findings import ABOUT_COVERAGE, TRUSTWORTHY_MASS
from torchbvm.text import interval, listed, numbered, paragraph, rounded, table, with_error

if TYPE_CHECKING:
    from torchbvm.diagnostics.report import Report, Row

_MOST_BOXES = 8
_OBSERVED = "standard errors from the observed information"
_ADVISE = "torchbvm.advise(report) works out what would help."
_MEANINGS = {
    "trustworthy": f"The standard errors hold: every Wald 95% interval has at least {TRUSTWORTHY_MASS:.0%} of the "
    "posterior.",
    "marginal": "The standard errors are a rough guide only.",
    "unreliable": 'Do not quote "estimate ± standard error".',
    "undetermined": "The computation could not tell whether the standard errors can be trusted.",
}
_COORDINATES = {
    "log": "the logarithm of each positive parameter",
    "natural": "natural units",
    "precision": "1 / lengthscale², and natural units for the rest",
}
_NORMAL = {"trustworthy": "Yes.", "marginal": "Only roughly.", "unreliable": "No.", "undetermined": "Could not tell."}
_LABELS = {
    "mean_gap": "mean gap (T4)",
    "covariance_gap": "covariance gap (T5)",
    "mgf_gap": "generating-function gap (T6)",
    "total_variation": "total variation",
    "hellinger": "bounded Hellinger H²",
    "tail_probability": "tail probability",
}


class Heading(NamedTuple):
    text: str


class Table(NamedTuple):
    rows: list[list[str]]  # the first is the heading


class Verdict(NamedTuple):
    verdict: str
    meaning: str


class Labelled(NamedTuple):
    lines: list[tuple[str, str]]  # a label, which may be empty, and its text


class Numbered(NamedTuple):
    items: list[str]


type Section = Heading | Table | Verdict | Labelled | Numbered


def sections(report: "Report") -> Iterator[Section]:
    problem = report.problem
    yield Heading(
        f"{problem.model_name}: {problem.observations:,} observations, "
        f"{len(report.rows)} free parameter{'s' * (len(report.rows) > 1)}, "
        f"maximum log likelihood {report.mle.log_likelihood:.2f}"
    )
    heading = ["parameter", "estimate", "std. error", "Wald 95%", "posterior 95%", "mass in Wald"]
    yield Table([heading, *map(_cells, report.rows)])
    yield Verdict(report.verdict, f"{_MEANINGS[report.verdict]} {_advice(report)}")
    yield Labelled([*_two_questions(report), *_consequences(report)])
    if report.findings:
        yield Numbered([f"{finding.message} {finding.remedy}" for finding in report.findings])
    if report.errors:
        yield _statistics(report)
    yield Labelled(list(_context(report)))


def render(report: "Report") -> str:
    return "\n\n".join(map(_text, sections(report)))


def _text(section: Section) -> str:
    match section:
        case Heading(text):
            return text
        case Table(rows):
            return table(rows)
        case Verdict(verdict, meaning):
            return paragraph(f"{verdict.upper()}. {meaning}", "Verdict: ")
        case Labelled(lines):
            width = 2 + max(len(label) for label, _ in lines)
            return "\n".join(paragraph(text, label.ljust(width)) for label, text in lines)
        case Numbered(items):
            return numbered(items)


def _advice(report: "Report") -> str:
    if report.verdict == "undetermined":
        return ""
    if report.verdict == "trustworthy":
        # In natural units "estimate ± 2 standard errors" is another interval, which was not the one examined.
        skewed = (report.problem.coordinates.log_slope(report.mle.natural) != 0).any()
        return "Quote the Wald intervals as printed, since they are not symmetric in natural units." if skewed else ""
    if any(finding.code == "too_few_neighbors" for finding in report.findings):
        return "The posterior intervals share that doubt, since they rest on the same approximation."
    if report.normality == "trustworthy":
        return "The posterior intervals share that doubt, since the fault lies with the model."
    if _edge_affected(report):
        return f"The posterior intervals depend on the edges of a range, so settle those first. {_ADVISE}"
    if any(finding.code in ABOUT_COVERAGE for finding in report.findings):
        return f"The posterior intervals are better, but assume the model. {_ADVISE}"
    return f"Quote the posterior intervals. {_ADVISE}"


def _two_questions(report: "Report") -> Iterator[tuple[str, str]]:
    """Under a wrong model the posterior can be normal, and its intervals still miss."""
    yield "Is the posterior normal?", _NORMAL[report.normality]
    coverage, check = report.coverage, f"the check of its residuals (p = {report.check.p_value:.2g})"
    if coverage is None and report.check.failed:
        answer = f"In doubt: that takes a right model, and this one fails {check}."
    elif coverage is None:
        answer = f"Assumed, not shown: that takes a right model. This one passes {check}."
    elif coverage.isnan().any():
        answer = "Could not tell: under the given truth, θ* is on a boundary or is not determined."
    else:
        span = " to ".join(dict.fromkeys(f"{value:.0%}" for value in coverage.aminmax()))
        enough = "Yes" if coverage.min() >= TRUSTWORTHY_MASS else "No"
        answer = f"{enough}, under the given truth: with enough data, 95% intervals cover θ* {span} of the time."
    yield "Do its intervals cover?", answer


def _consequences(report: "Report") -> Iterator[tuple[str, str]]:
    if report.widening:
        typical, most = (f"{ratio - 1:+z.0%}" for ratio in report.widening)
        yield (
            "Do predictions change?",
            f"Counting this uncertainty changes the width of an observation's interval by {typical} typically, and "
            f"{most} at most. Beyond the data, and for the function without noise, it can be more: see predict.",
        )
    if report.neighbor_shift is not None:
        known = report.neighbor_shift[~report.neighbor_shift.isnan()].abs()
        moves = f"move an estimate by up to {known.max():.2f} standard errors" if len(known) else "could not be judged"
        yield "Is the likelihood exact?", f"No, it is {report.problem.likelihood}. Twice the neighbours {moves}."


def _edge_affected(report: "Report") -> list[str]:
    return [name for finding in report.findings if finding.code == "box_edge" for name in finding.parameters]


def _cells(row: "Row") -> list[str]:
    return [
        row.name,
        rounded(row.estimate, row.standard_error or 0.0, 3),
        "-" if row.standard_error is None else rounded(row.standard_error, 0.0),
        interval(row.wald_interval),
        interval(row.posterior_interval),
        "-" if row.wald_mass is None else f"{row.wald_mass:.0%}",
    ]


def _statistics(report: "Report") -> Table:
    rows = [["distance from a normal posterior", "value", "error", "if normal"]]
    for name, label in _LABELS.items():
        ideal = f"{normal_tail(len(report.rows)):.3g}" if name == "tail_probability" else "0"
        if name in report.errors:
            value, error = float(getattr(report, name)), float(report.errors[name])
            rows.append([label, *with_error(value, error), ideal])
        else:
            rows.append([label, "not resolved", "-", ideal])
    return Table(rows)


def _priors(report: "Report") -> list[str]:
    """Default boxes all differ, so in a large model they would take a line each."""
    default = [row.prior.endswith("(default)") for row in report.rows]
    brief = "flat on default boxes, which report.rows lists" if sum(default) > _MOST_BOXES else None
    return [brief if brief and is_default else row.prior for row, is_default in zip(report.rows, default, strict=True)]


def _context(report: "Report") -> Iterator[tuple[str, str]]:
    problem, result = report.problem, report.posterior
    yield (
        "Estimates",
        f"{'restricted ' * (problem.likelihood == 'reml')}maximum likelihood, without priors; {_OBSERVED}",
    )
    coordinates, base = problem.coordinates, _COORDINATES[problem.coordinates.base]
    powers = f"{', '.join(coordinates.labels)}, for Wald intervals and distances; {base}, for flat priors"
    usual = f"{base}, for Wald intervals, flat priors and distances"
    yield "Coordinates", usual if coordinates.name == coordinates.base else powers
    where = "θ*, under the given truth" if report.information.given_truth else "the estimate"
    yield "D0²", f"the expected information at {where}"
    label = "Priors"
    for prior, rows in itertools.groupby(zip(problem.names, _priors(report), strict=True), lambda pair: pair[1]):
        yield label, f"{listed([name for name, _ in rows], 3)}: {prior}"
        label = ""
    if result.converged:
        edges = _edge_affected(report)
        yield "Range edges", f"they affect {listed(edges)}" if edges else "none affects the answer"
    checks = ", ".join(f"{name} {value:,.{'0f' if value > 20 else '3g'}}" for name, value in result.checks.items())
    yield "Posterior", f"{result.reason} ({result.evaluations:,} likelihood values; {checks})"
    for note in report.notes:
        yield "Note", note
