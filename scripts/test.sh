#!/usr/bin/env bash
# Sets up .venv, then runs the tests. Arguments go to pytest, with paths relative to the project's root.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

install_extra test
# One thread for each worker, so that they do not fight over the cores.
export OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
exec python -m pytest -n 2 "$@"
