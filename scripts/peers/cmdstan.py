"""CmdStan's NUTS with a dense metric and Stan's built-in covariance functions, timed by CmdStan itself."""

import re
import shutil
from pathlib import Path

import cmdstanpy
from workloads import Workload, data, prior

from peers import Chain, NotInstalledError

SOURCE = Path(__file__).resolve().with_name("workload.stan")
BUILD = SOURCE.parents[2] / "build" / "benchmark"  # keeps the executable from one run to the next


def sample(workload: Workload, warmup: int, draws: int, seed: int) -> Chain:
    try:
        cmdstanpy.cmdstan_path()
    except ValueError as error:
        raise NotInstalledError("CmdStan was not found; install it and set CMDSTAN to its folder") from error
    BUILD.mkdir(parents=True, exist_ok=True)
    model = cmdstanpy.CmdStanModel(
        stan_file=shutil.copy2(SOURCE, BUILD), stanc_options={"O1": True}, cpp_options={"STAN_NO_RANGE_CHECKS": True}
    )
    (x, y), (centre, spread) = data(workload), prior(workload)
    fit = model.sample(
        {**workload._asdict(), "x": x, "y": y, "centre": centre, "spread": spread},
        chains=1,
        iter_warmup=warmup,
        iter_sampling=draws,
        metric="dense_e",
        inits={"theta": centre},
        seed=seed,
        show_progress=False,
    )
    output = Path(fit.csv_files[0]).read_text()
    warmup_seconds, sampling_seconds = map(float, re.findall(r"(\S+) seconds \((?:Warm-up|Sampling)\)", output))
    return Chain(fit.stan_variable("theta"), warmup_seconds, sampling_seconds)
