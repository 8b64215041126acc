"""The public calls, one after another, on a model and kernels that nothing was tuned to."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import gpytorch
import matplotlib.pyplot as plt
import torch
from untuned import custom_kernel_model

import torchbvm as bvm
from bench.isolation import isolated
from bench.measure import repeated, timed
from bench.tables import print_table
from torchbvm import quadrature as bq

type Calls = Iterator[tuple[str, Callable[[], object]]]  # lazily, since later ones use what earlier ones made

_NEW_POINTS, _WARMING = 1000, 40
_IMPORT = "import time; a = time.time(); import gpytorch; b = time.time(); import torchbvm; print(b-a, time.time()-b)"


def section(*names: str) -> None:
    columns = {name: isolated("calls.seconds", int(name.removeprefix("n"))) or {} for name in names}
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    rows = ({"call": label} | {name: column.get(label) for name, column in columns.items()} for label in labels)
    print_table("Seconds for each call", rows)
    run = partial(subprocess.check_output, [sys.executable, "-c", _IMPORT], text=True)
    theirs, ours = map(median, zip(*repeated(lambda _: [*map(float, run().split())], seconds=60.0), strict=True))
    print_table("Seconds to import", [{"gpytorch": theirs, "then torchbvm": ours, "fraction added": ours / theirs}])


def seconds(n: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        for _, call in every_call(_WARMING, Path(folder)):
            call()
        return {label: timed(lambda call: call(), call)[1] for label, call in every_call(n, Path(folder))}


def every_call(n: int, folder: Path) -> Calls:
    """For n observations or nodes, in two dimensions."""
    model = custom_kernel_model(n)
    problem = bvm.Problem(model)
    (x,), made = model.train_inputs, {}
    covariance = problem.moments(problem.theta).covariance
    yield "100 factorisations", lambda: [torch.linalg.cholesky_ex(covariance).info for _ in range(100)]
    yield "Problem", lambda: bvm.Problem(model)
    yield "mle", lambda: bvm.mle(problem)
    yield "information", lambda: bvm.information(problem)
    yield "posterior", lambda: made.update(result=bvm.posterior(problem, progress=False))
    yield "diagnose", lambda: made.update(report=bvm.diagnose(made["result"], progress=False))
    yield from _questions(made["report"], bvm.mle(problem).to_model())
    yield from _uses(made["report"], torch.quasirandom.SobolEngine(2).draw(_NEW_POINTS, dtype=x.dtype), folder)
    yield from _quadrature(x, x.sum(1).sin())


def _questions(report: bvm.Report, fitted: gpytorch.models.ExactGP) -> Calls:
    problem, result, truth, made = report.problem, report.posterior, report.mle.to_model(), {}
    truth.covar_module.base_kernel = gpytorch.kernels.MaternKernel(ard_num_dims=2).double()
    truth.covar_module.base_kernel.lengthscale = fitted.covar_module.base_kernel.lengthscale
    yield "standard_errors", lambda: bvm.standard_errors(fitted)
    yield "check", lambda: bvm.check(problem)
    yield "information(truth=)", lambda: bvm.information(problem, truth=truth)
    yield "sandwich_posterior", lambda: bvm.sandwich_posterior(result, truth)
    yield "assumptions", lambda: bvm.assumptions(problem, progress=False)
    yield "advise", lambda: bvm.advise(report)
    yield "profile", lambda: made.update(profile=bvm.profile(problem))
    yield "plots.profile", lambda: bvm.plots.profile(made["profile"])
    yield "derived", lambda: bvm.derived(result, lambda values: values["likelihood.noise"].sqrt())
    yield "compare", lambda: bvm.compare({"fitted": result, "other": truth}, progress=False)
    yield "mle under REML", lambda: bvm.mle(bvm.Problem(fitted, likelihood="reml"))
    yield "mle under Vecchia", lambda: bvm.mle(bvm.Problem(fitted, likelihood=bvm.Vecchia()))
    yield "bootstrap, 50 refits", lambda: bvm.bootstrap(result, 50, progress=False)
    yield "simulate, 2 data sets", lambda: bvm.simulate(bvm.Problem(fitted), replicates=2, progress=False)


def _uses(report: bvm.Report, x: torch.Tensor, folder: Path) -> Calls:
    result, made = report.posterior, {}
    yield "predict", lambda: made.update(prediction=bvm.predict(result, x))
    yield "its interval", made["prediction"].interval
    yield "its sample(100)", lambda: made["prediction"].sample(100)
    yield "to_botorch", lambda: made.update(botorch=result.to_botorch())
    yield "its posterior", lambda: made["botorch"].posterior(x[:, None]).variance
    yield "to_model", result.to_model
    yield "to_arviz", result.to_arviz
    yield "save", lambda: bvm.save(report, folder / "report.safetensors")
    yield "load", lambda: bvm.load(folder / "report.safetensors", report.problem.original)
    yield "save_html", lambda: report.save_html(folder / "report.html")
    yield "plots.corner", lambda: bvm.plots.corner(report)
    plt.close("all")
    yield "integrate a posterior", lambda: bq.integrate(result, bq.Gaussian([0.5, 0.5], 0.02 * torch.eye(2)))


def _quadrature(nodes: torch.Tensor, values: torch.Tensor) -> Calls:
    n, square = len(nodes), bq.Uniform([0, 0], [1, 1])
    kernel = gpytorch.kernels.MaternKernel(1.5).double().initialize(lengthscale=0.3)
    yield "integrate evaluations", lambda: bq.integrate((nodes, values), square)
    yield (
        "integrate a function",
        lambda: bq.integrate(lambda x: x.sum(1).sin().abs(), square, max_evals=n, progress=False),
    )
    yield "interpolate", lambda: bq.interpolate(kernel, nodes, values).power(nodes.flip(1))
    yield "kernel_mean", lambda: bq.kernel_mean(kernel, square, nodes)
    yield "worst_case_error", lambda: bq.worst_case_error(kernel, square, nodes)
    yield "condition", lambda: bq.condition(kernel, [(bq.Value(nodes), values)]).predict(bq.Derivative(nodes, [1, 0]))
    yield "mercer", lambda: bq.mercer(kernel, square, nodes=n)
    yield "greedy_nodes", lambda: bq.greedy_nodes(kernel, square, n)
    yield "optimal_nodes, n / 10", lambda: bq.optimal_nodes(kernel, square, n // 10)
    yield "fill_distance", lambda: bq.fill_distance(nodes, square)
