"""Importance weights are right only if the proposal's density is that of its draws."""

import math

import pytest
import scipy.stats
import torch
from torch.distributions import MultivariateNormal

from scripts.hard_problems import hard_problem
from tests.zoo import F64
from torchbvm import Importance
from torchbvm.inference.target import PosteriorTarget
from torchbvm.numerics.quantiles import chi_square_exceeded, student_quantile
from torchbvm.numerics.weighted import mean_and_factor
from torchbvm.samplers.contract import Job
from torchbvm.samplers.importance import pareto_k
from torchbvm.samplers.lockstep import ask, in_lockstep


@pytest.mark.parametrize("name", ["two-modes", "irrelevant-input"])
def test_a_fitted_proposal_draws_from_its_own_density(name):
    generator = torch.Generator().manual_seed(0)
    job = Job(PosteriorTarget(hard_problem(name, "flat")), torch.tensor([0]), generator, None, False)
    (run,) = Importance(2000).run(job)
    sketch = run.sketch()
    proposal, (mean, factor) = sketch.proposal, mean_and_factor(sketch.points[0], sketch.weights[0])
    draws = proposal.transform(torch.rand(1, 200_000, proposal.variates, dtype=F64, generator=generator))
    log_density = proposal.log_density(draws)
    others = [MultivariateNormal(mean, scale_tril=width * factor) for width in (0.5, 2.0)]
    for other in [*others, MultivariateNormal(mean, proposal.landmarks.prior_scale[0].square().diag())]:
        # The overlap of two densities is the same under either's draws, and its terms are bounded.
        with torch.random.fork_rng():
            torch.manual_seed(0)
            theirs = other.sample((1, 200_000))
        here = (other.log_prob(draws) - log_density).sigmoid()
        there = (proposal.log_density(theirs) - other.log_prob(theirs)).sigmoid()
        assert abs(here.mean() - there.mean()) < 4 * math.sqrt((here.var() + there.var()) / 200_000)


@pytest.mark.parametrize("freedom", [1, 5.0, 30.0])
def test_the_tables_of_quantiles(freedom):
    levels = torch.special.ndtr(torch.linspace(-7, 5, 1001, dtype=F64))
    chi_square, student = scipy.stats.chi2(freedom).isf(levels.cpu()), scipy.stats.t(freedom).ppf(levels.cpu())
    assert chi_square_exceeded(freedom, levels).tolist() == pytest.approx(chi_square, rel=2e-6)
    assert student_quantile(freedom, levels).tolist() == pytest.approx(student, rel=2e-6, abs=1e-7)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_recovers_a_known_tail(shape):
    weights = scipy.stats.genpareto(shape).rvs(100_000, random_state=0)
    tail = 3 * math.isqrt(len(weights))
    assert pareto_k(torch.tensor(weights).log()) == pytest.approx(shape, abs=4 * (1 + shape) / math.sqrt(tail))


def test_jobs_of_unequal_length_each_get_their_own_answers():
    batches, results = [], {}

    def job(count):
        return lambda: results.update({count: [ask(torch.tensor([10.0 * count + i])) for i in range(count)]})

    def answer(questions):
        batches.append(len(questions))
        return (-questions[:, 0]).tolist()

    in_lockstep(map(job, (2, 0, 3)), answer)
    assert results == {0: [], 2: [-20, -21], 3: [-30, -31, -32]}
    assert batches == [2, 2, 1]
