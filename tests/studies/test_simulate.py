"""Simulation studies against exact sampling theory, and against diagnosing each data set alone."""

import functools
import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import scipy.stats
import torch
from gpytorch import kernels, means

import torchbvm as bvm
from scripts.paper_model import paper_problem
from tests.inference.published import known_noise
from tests.model.oracles import built, fingerprint
from tests.model.test_isolation import SURROUNDINGS, global_state
from tests.studies.processes import preloaded
from tests.zoo import F64, PlainGP, sample_data, scaled
from torchbvm.diagnostics.assessment import STATISTICS
from torchbvm.numerics.tabulated import tabulated
from torchbvm.studies import outcomes


def run(problem, sizes=None, replicates=2, **options):
    return bvm.simulate(problem, sizes, replicates, progress=False, **options)


def undiagnosed(problem, size, **options):
    """A study that can make its replicates, without the cost of any diagnosis."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            outcomes, "_or_halves", lambda each, *rest: outcomes._failed(each.problem.theta.repeat(len(rest[-1]), 1))
        )
        return run(problem, size and [size], **options)


def first(problem, size, index=0, **options):
    return undiagnosed(problem, size, **options).replicate(size, index)


def inputs(problem):
    return problem.live.model.train_inputs[0]


@functools.cache
def usual():
    return run(paper_problem(), [8, 30], 3)


def unknown_mean(noise=1.0):
    """Independent observations of a constant."""
    x, y = sample_data(6)
    kernel = scaled(kernels.RBFKernel())
    model = PlainGP(x, y, kernel, means.ConstantMean(), known_noise(y, noise))
    kernel.outputscale, model.mean_module.constant = 1e-12, 3.0
    return model


def test_a_mean_has_its_exact_sampling_distribution_under_a_noisier_truth():
    study = run(bvm.Problem(unknown_mean(), fixed="covar_module"), [9], 60, truth=unknown_mean(4.0))
    z = (study.theta[0, :, 0] - 3) * 3
    assert scipy.stats.ks_1samp(z.cpu(), scipy.stats.norm(0, 2).cdf).pvalue > 1e-3
    torch.testing.assert_close(study.standard_error, torch.full_like(study.theta, 1 / 3))
    torch.testing.assert_close(study.target, torch.full_like(study.theta, 3.0))
    for coverage in (study.wald_coverage, study.credible_coverage):
        assert coverage[0, :, 0].equal((z.abs() < 1.96).double())
    lower, upper = study.interval("wald_coverage", 0.999)
    assert lower < 2 * scipy.stats.norm.cdf(0.98) - 1 < upper < 0.95
    assert (study.verdict == "unreliable").all()
    assert study.average("hellinger") < 1e-6
    assert study.average("tail_probability").item() == pytest.approx(0.0455003, abs=1e-6)


@pytest.mark.parametrize(("row", "index"), [(0, 0), (0, 2), (1, 1)])
def test_a_replicate_is_the_report_of_its_own_data(row, index):
    study = usual()
    report = bvm.diagnose(study.replicate(study.sizes[row], index), progress=False)
    assert study.verdict[row, index] == report.verdict
    torch.testing.assert_close(study.theta[row, index], report.mle.theta, rtol=1e-5, atol=0)
    torch.testing.assert_close(study.posterior_mean[row, index], report.posterior.mean, rtol=1e-5, atol=0)
    for name in STATISTICS:
        assert getattr(study, name)[row, index].item() == pytest.approx(getattr(report, name).item(), rel=1e-3)


def test_the_series_is_the_likelihood_and_gives_way_to_it():
    problem = first(paper_problem(), 80)
    exact, space, box = problem.natural_likelihood, problem.scales.search_space, problem.priors.search_box
    series, points = tabulated(exact, space, box), torch.logspace(-1.5, 1, 300, dtype=F64)[:, None]
    assert 0 < (series.value(points) == exact.value(points)).sum() < 200
    torch.testing.assert_close(series.value(points), exact.value(points), rtol=0, atol=1e-6)
    steps = torch.tensor([1e-6], dtype=F64)
    slopes = (part.composed(space.to_natural).slope(points.log(), steps).gradient for part in (series, exact))
    torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-4)
    spiky = exact.composed(lambda x: 0.3 + 0.2 * (500 * x).sin())
    assert tabulated(spiky, space, box).value(points).equal(spiky.value(points))


def test_intervals_agree_with_scipys():
    values = torch.randn(2, 400, dtype=F64, generator=torch.Generator().manual_seed(0))
    values[0, :100] = math.nan
    covered = (torch.arange(400) < torch.tensor([[400], [371]])).double()[..., None]
    study = replace(usual(), hellinger=values, wald_coverage=covered)
    for row, (sample, hits) in enumerate([(values[0, 100:], 400), (values[1], 371)]):
        error = sample.std().item() / math.sqrt(len(sample))
        normal = scipy.stats.norm(sample.mean().item(), error).interval(0.9)
        assert study.interval("hellinger", 0.9)[:, row].tolist() == pytest.approx(normal, abs=0.2 * error)
        exact = scipy.stats.binomtest(hits, 400).proportion_ci(0.9)
        assert study.interval("wald_coverage", 0.9)[:, row, 0].tolist() == pytest.approx(exact, abs=1e-9)


def test_a_replicate_depends_only_on_the_seed_its_size_and_its_index():
    with ProcessPoolExecutor(1, preloaded()) as executor:
        other = run(paper_problem(), [30], chunk_size=1, executor=executor)
    torch.testing.assert_close(other.theta[0], usual().theta[1, :2])
    assert not torch.isin(run(paper_problem(), [30], seed=1).theta, usual().theta).any()


def test_the_named_designs():
    model = PlainGP(torch.tensor([[2.0, -1.0], [3.5, 0.3], [6.0, 1.0]]), torch.zeros(3), kernels.RBFKernel())
    lower, width = torch.tensor([2.0, -1.0]), torch.tensor([4.0, 2.0])
    uniform, sobol, expanding = (
        (inputs(first(model, 64, design=design)) - lower) / width for design in (None, "sobol", "expanding")
    )
    for unit in (uniform, expanding / math.sqrt(64 / 3)):
        assert scipy.stats.ks_1samp(unit.flatten().cpu(), scipy.stats.uniform.cdf).pvalue > 1e-3
    assert len((8 * sobol).floor().unique(dim=0)) == 64
    studies = (undiagnosed(model, 9, fixed_design=fixed) for fixed in (False, True))
    fresh, same = ([study.replicate(9, index) for index in range(2)] for study in studies)
    assert not inputs(fresh[0]).equal(inputs(fresh[1]))
    assert inputs(same[0]).equal(inputs(same[1]))
    assert not same[0].live.observations.columns.equal(same[1].live.observations.columns)
    grid = first(paper_problem(), 5, design=lambda n, _: torch.arange(n))
    assert inputs(grid).tolist() == [[0.0], [1.0], [2.0], [3.0], [4.0]]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("multitask_with_gaps", None),
        ("replicates_with_different_gaps", None),
        ("batch_of_models", None),
        ("fixed_noise_plus_learned", None),
        ("multitask_kronecker", 70),
        ("multitask_task_major", 70),
        ("replicated_targets", 70),
        ("botorch_default", 70),
        ("botorch_warp_log", 70),
        ("botorch_normalize_eval", None),
        ("botorch_two_outputs", None),
    ],
)
def test_the_targets_come_from_the_model(name, size):
    """Whitened by the model's own moments, they are independent standard normals."""
    problem, squares, count = built(name)[2], 0.0, 0
    study = undiagnosed(problem, size)
    for index in range(3):
        replicate = study.replicate(study.sizes[0], index)
        likelihood, point = replicate.natural_likelihood, problem.to_natural(problem.theta)[None]
        centre = replace(likelihood, columns=likelihood.moments(point).mean[..., None].expand_as(likelihood.columns))
        squares += 2 * (centre.value(point) - likelihood.value(point)).item()
        count += replicate.live.observations.count
    assert 1e-4 < scipy.stats.chi2(count).cdf(squares) < 1 - 1e-4
    assert size or count == 3 * problem.live.observations.count


def test_failures_and_boundaries_are_counted(monkeypatch):
    analysed, spoilt = outcomes._analysed, first(paper_problem(precision=0.1), 20, 1).live.observations.columns

    def sometimes(batch, *arguments):
        if batch.problem.natural_likelihood.columns.isclose(spoilt).all((1, 2, 3)).any():
            raise bvm.ModelError("no start")
        return analysed(batch, *arguments)

    monkeypatch.setattr(outcomes, "_analysed", sometimes)
    study = run(paper_problem(precision=0.1), [20], 8)
    edges = study.at_boundary[0, :, 0]
    assert study.failed[0].nonzero().tolist() == [[1]]
    assert study.verdict[0, 1] == "undetermined"
    assert edges.any()
    assert not study.wald_coverage[0, edges].any()
    assert study.average("hellinger").item() == pytest.approx(study.hellinger.nansum().item() / 7)
    assert "failed (1 at n = 20)" in study.notes[0]
    assert f"lack a standard error ({edges.sum()} at n = 20)" in str(study)


def test_a_checkpoint_resumes_and_refuses_another_study(tmp_path, monkeypatch):
    options = {"sizes": [8, 30], "replicates": 3, "chunk_size": 2, "checkpoint": tmp_path}
    whole = run(paper_problem(), **options)
    (tmp_path / "replicates-3.safetensors").unlink()
    computed, compute = [], outcomes._or_halves
    monkeypatch.setattr(outcomes, "_or_halves", lambda *args: computed.append(args[2:]) or compute(*args))
    resumed = run(paper_problem(), **options)
    assert computed == [(30, (0, 1))]
    assert str(resumed) == str(whole) == str(usual())
    for problem, changes, difference in [
        (paper_problem(), {"sizes": [8, 31]}, "sizes"),
        (paper_problem(), {"design": "sobol"}, "model, design or truth"),
        (paper_problem(), {"method": bvm.Importance()}, "method"),
        (paper_problem(precision=9.0), {}, "model, design or truth"),
        (paper_problem(least=0.2), {}, "priors"),
    ]:
        with pytest.raises(bvm.CheckpointError, match=f"differs in its .*{difference}"):
            run(problem, **options | changes)


@functools.cache
def under_its_own_truth():
    model = unknown_mean()
    problem = bvm.Problem(model, fixed=["mean_module", "covar_module.base_kernel"])
    return model, fingerprint(model), problem, run(problem, [7], design="sobol", truth=model)


@pytest.mark.parametrize("surroundings", ["inference_mode", "meta_by_default", "float64_by_default"])
def test_the_surroundings_change_nothing_and_are_not_changed(surroundings):
    model, before, problem, expected = under_its_own_truth()
    with SURROUNDINGS[surroundings]():
        state = global_state()
        assert str(run(problem, [7], design="sobol", truth=model)) == str(expected)
        assert global_state() == state
    assert fingerprint(model) == before


def normal(n):
    return torch.distributions.MultivariateNormal(torch.zeros(n), torch.eye(n))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("rbf_iso", {"sizes": 20}, "list of different integers"),
        ("rbf_iso", {"sizes": []}, "list of different integers"),
        ("rbf_iso", {"sizes": [9, 9]}, "list of different integers"),
        ("rbf_iso", {"sizes": [9, 2.5]}, "integer of at least 2"),
        ("rbf_iso", {"sizes": [9, 10**9]}, "GiB"),
        ("rbf_iso", {"replicates": 1}, "at least 2"),
        ("rbf_iso", {"design": "grid"}, "uniform, sobol, expanding"),
        ("rbf_iso", {"sizes": [9, 12], "design": lambda n, _: torch.rand(9, 1)}, "For n = 12 the design gave"),
        ("rbf_iso", {"design": lambda n, _: None}, "NoneType"),
        ("rbf_iso", {"truth": "rbf"}, "takes an ExactGP"),
        ("rbf_iso", {"truth": normal(3)}, r"shape \(3,\)"),
        ("rbf_iso", {"sizes": [3], "truth": normal(3)}, "own inputs only"),
        ("rbf_iso", {"method": "nuts"}, "takes an object"),
        ("fixed_noise_plus_learned", {"sizes": [9]}, "fixed noise for each of its own points"),
        ("hadamard_index", {"sizes": [9]}, "several inputs"),
    ],
)
def test_bad_input_is_refused_before_any_work(name, options, message, monkeypatch):
    monkeypatch.delattr(outcomes, "_or_halves")
    with pytest.raises(bvm.Error, match=message):
        run(built(name)[2], **options)


def test_a_column_of_tasks_is_not_drawn_at_random():
    x, y = sample_data(12)
    model = PlainGP(torch.column_stack([x, torch.arange(12) % 3]), y, kernels.RBFKernel())
    with pytest.raises(bvm.ArgumentError, match="Column 1 of the inputs holds repeated whole numbers"):
        run(model, [9])


def test_unknown_names_are_refused():
    with pytest.raises(bvm.ArgumentError, match="Choose from mean_gap"):
        usual().interval("tail")
    with pytest.raises(bvm.ArgumentError, match=r"Choose from \(8, 30\)"):
        usual().replicate(9, 0)
