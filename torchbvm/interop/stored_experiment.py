"""What a file keeps of how a simulation's data sets were made."""

from typing import NamedTuple

from torchbvm.errors import ArgumentError
from torchbvm.model.designs import Design
from torchbvm.model.problem import Problem
from torchbvm.studies.experiment import Experiment

_CODE = "not stored"


class StoredExperiment(NamedTuple):
    """Stands in for an `Experiment`."""

    problem: Problem
    rule: str | None
    fixed_design: bool
    truth: str | None
    seed: int

    @staticmethod
    def of(experiment: Experiment) -> "StoredExperiment":
        rule, truth = experiment.design.rule, None if experiment.truth is None else _CODE
        return StoredExperiment(
            experiment.problem, _CODE if callable(rule) else rule, experiment.fixed_design, truth, experiment.seed
        )

    def replicate(self, size: int, index: int) -> Problem:
        if _CODE in (self.rule, self.truth):
            raise ArgumentError(
                "A file holds neither a truth nor a design function, so this study cannot make its data again. Call "
                f"simulate as before, with seed={self.seed} and replicates=2, and ask that study for any replicate."
            )
        design = Design.of(self.problem, self.rule)
        return Experiment(self.problem, design, self.fixed_design, None, self.seed).replicate(size, index)
