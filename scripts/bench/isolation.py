"""Runs one measurement in a fresh process, held to a given number of cores."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

SCRIPTS = Path(__file__).resolve().parents[1]
THREAD_COUNTS = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA", "RAYON", "STAN")]
OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # these would hold some contenders to slower BLAS kernels


def isolated(job: str, *arguments: Any, cores: int = 1) -> Any:
    """Calls ``job``, given as "module.function" within this package. Arguments and result travel as JSON.

    Where the job fails, the reason goes to standard error and the result is None.
    """
    label = " ".join(map(str, (job, *arguments)))
    print(f"running {label} on {cores} core{'s' * (cores > 1)}", file=sys.stderr, flush=True)
    environment = {name: value for name, value in os.environ.items() if name not in OVERRIDES}
    environment |= dict.fromkeys(THREAD_COUNTS, str(cores)) | {"JAX_PLATFORMS": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        command = [sys.executable, "-m", __name__, job, json.dumps(arguments), str(cores), str(result)]
        process = subprocess.run(command, cwd=SCRIPTS, env=environment, capture_output=True, text=True)
        if process.returncode:
            print(f"{label} ended with status {process.returncode}:\n{process.stderr[-3000:]}", file=sys.stderr)
            return None
        return json.loads(result.read_text())


def _serve(job: str, arguments: str, cores: str, result: str) -> None:
    # Before any numerical library is imported: they size their thread pools from the affinity.
    if hasattr(os, "sched_setaffinity"):
        available = sorted(os.sched_getaffinity(0))
        if len(available) < int(cores):
            sys.exit(f"This measurement needs {cores} cores.")
        os.sched_setaffinity(0, available[-int(cores) :])
    module, function = job.split(".")
    value = getattr(importlib.import_module(f"bench.{module}"), function)(*json.loads(arguments))
    Path(result).write_text(json.dumps(value))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
