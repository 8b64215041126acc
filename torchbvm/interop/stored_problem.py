"""What a file keeps of a problem: enough to describe results, and to recognise the model when it is given again."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchbvm.errors import ArgumentError, ModelError
from torchbvm.interop.fingerprint import Fingerprint
from torchbvm.interop.stored_priors import StoredPrior
from torchbvm.model.coordinates import Coordinates
from torchbvm.model.priors import Box
from torchbvm.model.problem import Problem
from torchbvm.text import listed


class Variable(NamedTuple):
    """A parameter tensor with some free elements."""

    name: str
    free: Tensor  # booleans, in its shape
    held: Tensor  # natural values, and NaN where it is free


class Description(NamedTuple):
    model_name: str
    observations: int
    names: tuple[str, ...]
    variables: tuple[Variable, ...]
    coordinates: dict[str, Any]  # their name, base and powers
    options: dict[str, Any]  # the arguments of `Problem`. A prior that cannot be stored is None
    values: dict[str, float]  # the model's own natural ones, with any that REML integrates out
    fingerprint: Fingerprint

    @staticmethod
    def of(problem: Problem) -> "Description":
        if isinstance(problem, StoredProblem):
            return problem.description
        options, whole = problem.options._asdict(), problem.with_coefficients
        del options["device"]
        options["prior"] = {
            name: prior if isinstance(prior, Box) else StoredPrior.of(prior) for name, prior in options["prior"].items()
        }
        return Description(
            problem.model_name,
            problem.observations,
            problem.names,
            variables_of(problem),
            {name: getattr(problem.coordinates, name) for name in ("name", "base", "powers")},
            options,
            dict(zip(whole.names, whole.live.parameters.current.tolist(), strict=True)),
            Fingerprint.of(problem),
        )

    def rebuilt(self, model: Any) -> Problem:
        """From a model or a `Problem`, if that is the one described."""
        problem = model if isinstance(model, Problem) else self._asked_of(model)
        whole = problem.with_coefficients
        if problem.likelihood != self.options["likelihood"]:
            raise _different([f"likelihood= ({self.options['likelihood']!r} in the file)"])
        if whole.names != tuple(self.values):
            odd = sorted({*whole.names} ^ {*self.values})
            raise _different([f"free parameters ({listed(odd) or 'their order'})"])
        coordinates, stored = problem.coordinates, self.coordinates
        if coordinates.base != stored["base"] or coordinates.powers.tolist() != stored["powers"].tolist():
            raise _different([f"coordinates ({stored['name']} in the file)"])
        # A study's truth, and some default boxes, come from the values that the model had.
        values = problem.theta.new_tensor(list(self.values.values()))
        if not values.equal(whole.live.parameters.current):
            try:
                problem = Problem(whole.model_at(values), *problem.options)
            except ArgumentError as error:
                raise _different(["constraints"]) from error
        if differences := self.fingerprint.differences(problem):
            raise _different(differences)
        return problem

    def _asked_of(self, model: Any) -> Problem:
        priors = {
            name: prior.distribution() if isinstance(prior, StoredPrior) else prior
            for name, prior in self.options["prior"].items()
        }
        if missing := [name for name, prior in priors.items() if prior is None]:
            raise ArgumentError(
                f"The prior on {listed(missing)} is of a class that a file cannot hold. Pass the same Problem as "
                "before, in place of the model: load(path, Problem(model, prior=...))."
            )
        options: dict[str, Any] = self.options | {"prior": priors}
        try:
            return Problem(model, **options)
        except ArgumentError as error:
            raise ModelError(f"The options in the file do not suit this model, so it is another. {error}") from error


class NoModelError(ModelError, AttributeError):
    """Also an `AttributeError`, so that ``hasattr`` and notebooks can inspect a stand-in."""


class StoredProblem(Problem):
    """The stand-in for a problem that was loaded without its model. It converts coordinates, and computes nothing."""

    def __init__(self, description: Description) -> None:
        self.description, self.names, self.device = description, description.names, torch.device("cpu")
        self.model_name, self.observations = description.model_name, description.observations
        self.likelihood = description.options["likelihood"]
        self.coordinates = Coordinates.restored(**description.coordinates, names=self.names)

    def __getattr__(self, name: str) -> Any:
        raise NoModelError("This result was loaded without its model. Pass that too: torchbvm.load(path, model).")

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredProblem, (self.description,)

    def __repr__(self) -> str:
        return f"Problem({self.model_name}, n={self.observations}, p={len(self.names)}, loaded without its model)"


def variables_of(problem: Problem) -> tuple[Variable, ...]:
    """In the order of the problem's `names`."""
    if isinstance(problem, StoredProblem):
        return problem.description.variables
    groups = ((group, group.free.view(group.raw.shape)) for group in problem.live.parameters.free_groups)
    return tuple(Variable(group.name, free, group.natural.masked_fill(free, math.nan)) for group, free in groups)


def _different(differences: list[str]) -> ModelError:
    return ModelError(
        f"The result was not computed from this model, which differs in its {listed(differences)}. Pass the model as "
        "it was, with the same data. To read the numbers alone, pass no model."
    )
