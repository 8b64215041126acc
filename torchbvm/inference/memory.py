"""Results that depend on nothing but the problem are computed once."""

import functools
from collections.abc import Callable

from torchbvm.model.problem import Problem


def remembered[Result](function: Callable[[Problem], Result]) -> Callable[[Problem], Result]:
    @functools.wraps(function)
    def recall(problem: Problem) -> Result:
        if function.__name__ not in problem.memory:
            problem.memory[function.__name__] = function(problem)
        return problem.memory[function.__name__]

    return recall
