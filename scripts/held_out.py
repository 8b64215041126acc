"""Does it pay to count the uncertainty of the hyperparameters? Prints Markdown tables of held-out scores.

    python scripts/held_out.py FOLDER

FOLDER holds concrete.csv, yacht.csv and airfoil.csv, as `hard_problems.py` describes and credits them. The model is
BoTorch's default SingleTaskGP, with Normalize. Each split trains on some rows and scores up to 500 of the others. Log
densities are per row, for a response scaled to unit variance over the whole file. A "±" is a standard error over the
splits, and a difference is paired. The splits share rows, so these errors hold for these files alone.

The second table compares 32 components, and 32 random draws, with 1,024 components.
"""

import argparse
import itertools
import json
import math
import statistics
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from bench.tables import Row, print_table
from botorch.exceptions import ModelFittingError
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import Tensor
from tqdm import tqdm

import torchbvm as bvm
from torchbvm.inference.kriging import Kriging
from torchbvm.numerics.mixtures import NormalMixture

type Scores = dict[str, float]
type Split = dict[str, Any]  # the scores of each prediction that could be made, and what went wrong

DATA, SIZES, MOST_HELD_OUT = ("concrete", "yacht", "airfoil"), (20, 50, 100, 200), 500
FEW, MANY, RANDOM_SETS = 32, 1024, 20
BOTORCH, MLE, BAYES = "fit_gpytorch_mll", "mle", "posterior"


def run_split(table: Tensor, size: int, seed: int, compress: bool) -> Split:
    rows = table[np.random.default_rng([seed, size]).permutation(len(table))]
    training, x, y = rows[:size], rows[size:, :-1][:MOST_HELD_OUT], rows[size:, -1][:MOST_HELD_OUT]
    found: Split = {"failures": []}

    def model() -> SingleTaskGP:
        return SingleTaskGP(training[:, :-1], training[:, -1:], input_transform=Normalize(x.shape[1]))

    def botorch() -> Scores:
        torch.manual_seed(seed)  # for its restarts
        fitted = model()
        fit_gpytorch_mll(ExactMarginalLogLikelihood(fitted.likelihood, fitted))
        with torch.no_grad():
            posterior = fitted.posterior(x, observation_noise=True)
        law = torch.distributions.Normal(posterior.mean[:, 0], posterior.variance[:, 0].sqrt())
        return _scores(law.log_prob(y), law.icdf(y.new_tensor([[0.025], [0.975]])), y)

    def ours(result: Any) -> Scores:
        prediction = bvm.predict(result, x, observation_noise=True, strict=False)
        return _scores(prediction.log_prob(y), prediction.interval(0.95), y)

    def bayes() -> Scores:
        posterior = bvm.posterior(problem, seed=seed, progress=False)
        if not posterior.converged:
            found["failures"].append("posterior failed its checks, and is scored")
        if compress:
            found["compression"] = _compression(posterior, x, y)
        return ours(posterior)

    problem = bvm.Problem(model())
    for name, score in {BOTORCH: botorch, MLE: lambda: ours(bvm.mle(problem)), BAYES: bayes}.items():
        try:
            found[name] = score()
        except (bvm.Error, ModelFittingError) as error:
            found["failures"].append(f"{name} raised {type(error).__name__}, and the split is left out")
    return found


def _scores(log_densities: Tensor, interval: Tensor, y: Tensor) -> Scores:
    covered = (interval[0] <= y) & (y <= interval[1])
    return {"log density": float(log_densities.mean()), "coverage": 100 * float(covered.double().mean())}


def _compression(posterior: bvm.Posterior, x: Tensor, y: Tensor) -> dict[str, list[Scores]]:
    """The errors of the chosen components, and of several random sets, whose predictions are among the many."""

    def mixture(count: int) -> NormalMixture:
        kriging = Kriging(posterior.problem, posterior.components(count, strict=False))
        means, variances = kriging.marginals((x,), noisy=True)
        means, variances = kriging.outcomes.transform.untransform(means[..., None], variances[..., None])
        return NormalMixture(means[..., 0], variances[..., 0].sqrt())

    def errors(few: NormalMixture) -> Scores:
        (mean, *parts), (goal, *goal_parts) = (each.moments(torch.clone, linear=True) for each in (few, many))
        return {
            "mean": float(((mean - goal).square() / sum(goal_parts)).mean()),
            "sd": float(((sum(parts) / sum(goal_parts)).sqrt() - 1).square().mean()),
            "log density": float((few.log_density(y) - many.log_density(y)).mean()),
        }

    many, generator = mixture(MANY), torch.Generator().manual_seed(0)
    sets = [torch.randperm(MANY, generator=generator)[:FEW] for _ in range(RANDOM_SETS)]
    drawn = [NormalMixture(many.means[rows], many.deviations[rows]) for rows in sets]
    return {"chosen": [errors(mixture(FEW))], "random": list(map(errors, drawn))}


def score_row(splits: Sequence[Split]) -> Row:
    whole = [split for split in splits if {BOTORCH, MLE, BAYES} <= split.keys()]
    failures = [failure for split in splits for failure in split["failures"]]
    row: dict[str, object] = {"splits": len(whole)}
    if whole:
        densities = {name: [split[name]["log density"] for split in whole] for name in (BOTORCH, MLE, BAYES)}
        row |= {name: f"{statistics.mean(values):.2f}" for name, values in densities.items()}
        for name in (BOTORCH, MLE):
            gains = np.subtract(densities[BAYES], densities[name])
            row |= {f"gain over {name}": _with_error(gains, 2), f"wins over {name}": int((gains > 0).sum())}
        row |= {f"{name}, % covered": _with_error([each[name]["coverage"] for each in whole], 1) for name in densities}
    return row | {"failures": "; ".join(f"{failures.count(kind)}: {kind}" for kind in sorted(set(failures))) or "none"}


def compression_row(splits: Sequence[Split]) -> Row:
    compared = [split["compression"] for split in splits if "compression" in split]

    def averages(kind: str, measure: str) -> list[float]:
        return [statistics.mean(errors[measure] for errors in split[kind]) for split in compared]

    def root_mean(squares: list[float]) -> str:
        return f"{math.sqrt(statistics.mean(squares)):.3f}"

    summaries: dict[str, Callable[[list[float]], str]] = {"mean": root_mean, "sd": root_mean}
    summaries["log density"] = lambda changes: _with_error(changes, 3)
    return {"splits": len(compared)} | {
        f"{measure}, {kind}": summary(averages(kind, measure))
        for measure, summary in summaries.items()
        for kind in ("chosen", "random")
        if compared
    }


def _with_error(values: Any, digits: int) -> str:
    error = np.std(values, ddof=1) / math.sqrt(len(values)) if len(values) > 1 else math.nan
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def main(
    folder: Path, data: Sequence[str], sizes: Sequence[int], splits: int, compressed: int, keep: Path | None
) -> None:
    tables = {name: torch.tensor(np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)) for name in data}
    for table in tables.values():
        table[:, -1] /= table[:, -1].std()
    done = json.loads(keep.read_text()) if keep and keep.exists() else {}
    for seed, name, size in tqdm(list(itertools.product(range(splits), data, sizes)), disable=None):
        if (key := f"{name} {size} {seed}") not in done:
            with warnings.catch_warnings(action="ignore"):
                done[key] = run_split(tables[name], size, seed, seed < compressed)
            if keep:
                keep.write_text(json.dumps(done))

    def of(names: Sequence[str], size: int) -> list[Split]:
        return [done[f"{name} {size} {seed}"] for name in names for seed in range(splits)]

    rows = ({"data": name, "n": size, **score_row(of([name], size))} for name in data for size in sizes)
    print_table("Held-out log density, and the coverage of 95% intervals", rows)
    rows = ({"n": size, **compression_row(of(data, size))} for size in sizes)
    print_table(f"Errors of {FEW} components against {MANY:,}: the mean's in sd, the sd's as a share", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--splits", type=int, default=6)
    parser.add_argument("--compressed", type=int, default=2, help="how many of the splits enter the second table")
    parser.add_argument("--keep", type=Path, help="a JSON file of finished splits, so that a run can be resumed")
    main(**vars(parser.parse_args()))
