#!/usr/bin/env bash
# Sets up .venv, then diagnoses a model of the Nile's flow and one of Mauna Loa's CO2.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

install_extra demo
exec python scripts/demo.py
