"""The `posterior` section: our samplers beside the peers'."""

import math
from collections.abc import Sequence

from bench.isolation import isolated
from bench.measure import EFFECTIVE_DRAWS, Estimate
from bench.tables import Row, print_table

PEERS = {"numpyro": "numpyro_nuts", "nutpie": "pymc_nutpie", "cmdstan": "cmdstan", "recipe": "pyro_recipe"}
CONTENDERS = ("default", "nuts", "batched", *PEERS)

# A shorter warm-up leaves the dense mass matrices poor, and a longer one does not repay its cost.
WARMUP = 200
DRAWS = {"small": 4000, "mid": 300, "ard": 400, "big": 100}
# The recipe is so slow that it gets fewer of both. Its mass matrix is diagonal, and so quicker to learn.
RECIPE_WARMUP = 50
RECIPE_DRAWS = {"small": 150, "mid": 80, "ard": 60, "big": 40}

LARGEST_PLAUSIBLE_Z = 4.5  # among some 150 comparisons, with errors that short chains estimate only roughly


def race(workloads: Sequence[str], contenders: Sequence[str], effort: float) -> None:
    runs: list[Row] = []
    ratios: list[Row] = []
    for workload in workloads:
        outcomes = {contender: _run(contender, workload, effort) for contender in contenders}
        estimates = {contender: outcome for contender, outcome in outcomes.items() if isinstance(outcome, dict)}
        reference = estimates.get("default") or estimates.get("nuts")
        for contender, outcome in outcomes.items():
            runs.append({"workload": workload, "contender": contender, **_describe(outcome, reference)})
        if found := _ratios({contender: estimate["seconds"] for contender, estimate in estimates.items()}):
            ratios.append({"workload": workload, **found})
    print_table(f"The cost of {EFFECTIVE_DRAWS:,} effective draws of the worst parameter", runs)
    print_table("Ratios of effective draws per second", ratios)


def _run(contender: str, workload: str, effort: float) -> Estimate | str | None:
    if contender not in PEERS:
        return isolated("ours.posterior", workload, contender)
    warmup, draws = (RECIPE_WARMUP, RECIPE_DRAWS) if contender == "recipe" else (WARMUP, DRAWS)
    return isolated("theirs.posterior", PEERS[contender], workload, warmup, max(10, round(effort * draws[workload])))


def _describe(outcome: Estimate | str | None, reference: Estimate | None) -> Row:
    if not isinstance(outcome, dict):
        return {"run": "failed" if outcome is None else f"skipped: {outcome}"}
    row = {
        "run": outcome["method"],
        "worst ESS": outcome["ess"],
        "seconds": outcome["seconds"],
        "effective draws / s": EFFECTIVE_DRAWS / outcome["seconds"],
    }
    if reference is not None and outcome is not reference:
        pairs = zip(outcome["mean"], reference["mean"], outcome["mcse"], reference["mcse"], strict=True)
        z = max(abs(mean - ours) / math.hypot(error, our_error) for mean, ours, error, our_error in pairs)
        row["largest z"] = f"{z:.1f}" if z <= LARGEST_PLAUSIBLE_Z else f"**{z:.1f}: the means disagree**"
    return row


def _ratios(seconds: dict[str, float]) -> Row:
    row: dict[str, object] = {}
    peers = [peer for peer in PEERS if peer in seconds]
    if "default" in seconds and peers:
        fastest = min(peers, key=seconds.__getitem__)
        row |= {"fastest peer": fastest, "default / fastest peer": seconds[fastest] / seconds["default"]}
    if "nuts" in seconds:
        row |= {f"nuts / {peer}": seconds[peer] / seconds["nuts"] for peer in ("numpyro", "recipe") if peer in peers}
    return row
