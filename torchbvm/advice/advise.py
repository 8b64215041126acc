"""The advice in one call, and as text."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchbvm.advice.combinations import Combination, combinations
from torchbvm.advice.outlook import Outlook, outlook
from torchbvm.advice.transform import Transform, best_transform
from torchbvm.diagnostics import Report, diagnose
from torchbvm.diagnostics.findings import VERDICTS
from torchbvm.errors import Error, require_count
from torchbvm.inference.profile import Profile, profile_around
from torchbvm.numerics.isolation import autograd_available
from torchbvm.text import interval, numbered, paragraph, table


@dataclass(frozen=True, repr=False)
class Advice:
    """A part that could not be computed is None or empty, and `notes` say why."""

    report: Report
    transform: Transform | None
    combinations: tuple[Combination, ...]
    outlook: Outlook | None
    profile: Profile
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        parts = [*self._transform(), *self._combinations(), *self._outlook()]
        parts += [
            paragraph("Profile-likelihood intervals need neither a normal posterior nor a prior."),
            str(self.profile),
        ]
        return "\n\n".join([*parts, numbered(self.notes)]).rstrip()

    def _transform(self) -> Iterator[str]:
        if (found := self.transform) is None:
            return
        before, after = self.report.normality, found.report.normality
        if found.report is self.report:
            yield paragraph("No other power of a parameter brings its posterior closer to normal.")
            return
        outcome = f"is then {after}, so other coordinates are no cure."
        if VERDICTS.index(after) < VERDICTS.index(before):
            outcome = f"goes from {before} to {after}. Use Problem(model, coordinates=advice.transform.coordinates)."
        elif before == VERDICTS[0]:
            outcome = f"is {before} already, so there is no need for them."
        yield paragraph(f"These powers bring the posterior closest to normal. The verdict on it {outcome}")
        rows = [["parameter", "power", "distance before", "after", "mass in Wald before", "after"]]
        columns = (
            found.powers,
            found.distance_before,
            found.distance_after,
            self.report.wald.mass,
            found.report.wald.mass,
        )
        for name, power, *numbers in zip(
            self.report.problem.names, *(column.tolist() for column in columns), strict=True
        ):
            rows.append([name, f"{power:.2g}" if power else "log", *map(_cell, numbers, (".2f", ".2f", ".0%", ".0%"))])
        yield table(rows)

    def _combinations(self) -> Iterator[str]:
        for each in self.combinations:
            factor, alone = (float(ends[1] / ends[0]) for ends in (each.interval, each.alone))
            yield paragraph(
                f"The data determine {each}. Its 95% interval is {interval(each.interval.tolist())}, which spans a "
                f"factor of {factor:,.1f}, against {alone:,.1f} for {each.name} alone."
            )
        if self.transform and not self.combinations:
            yield paragraph("No combination of two parameters is determined much better than they are.")

    def _outlook(self) -> Iterator[str]:
        if self.outlook is not None:
            size, same, wider = self.outlook
            yield paragraph(f"With {size:,} inputs, the standard errors would be these multiples of today's.")
            rows = zip(self.report.problem.names, same.tolist(), wider.tolist(), strict=True)
            cells = ([name, _cell(one, ".2f"), _cell(other, ".2f")] for name, one, other in rows)
            yield table([["parameter", "same region", "wider region"], *cells])


@autograd_available()
def advise(problem: Any, seed: int = 0, progress: bool = True) -> Advice:
    """What would make the error bars of a `Report`, a `Posterior`, a `Problem` or a model more trustworthy."""
    require_count("seed", seed, 0)
    report = problem if isinstance(problem, Report) else diagnose(problem, seed=seed, progress=progress)
    transform, determined, later, notes = None, tuple[Combination, ...](), None, []
    if report.posterior.converged:
        transform, determined = best_transform(report, seed), tuple(combinations(report.posterior))
    else:
        notes.append(f"Powers and combinations need the posterior, which failed: {report.posterior.reason}.")
    try:
        later = outlook(report, seed)
    except Error as error:
        notes.append(f"The effect of more data was not computed. {str(error).partition('. ')[0].removesuffix('.')}.")
    if any(finding.code == "too_few_neighbors" for finding in report.findings):
        notes.append("All of this rests on too few neighbours. Raise neighbors= first.")
    if report.check.failed:
        notes.append("All of this assumes the model, which fails its check. Change the model first.")
    return Advice(report, transform, determined, later, profile_around(report.mle, 0.95), tuple(notes))


def _cell(value: float, form: str) -> str:
    return "-" if math.isnan(value) else format(value, form)
