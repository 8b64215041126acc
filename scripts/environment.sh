# shellcheck shell=bash
# Sourced, not run. Moves to the project's root, activates .venv (creating it if need be), and defines install_extra.
# PYTHON chooses the interpreter for a new environment.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

if [ ! -f .venv/bin/activate ]; then
    if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(sys.version_info < (3, 14))'; then
        echo "torchbvm needs Python 3.14 or newer. Set PYTHON to such an interpreter." >&2
        exit 1
    fi
    "${PYTHON:-python3}" -m venv .venv
fi
# shellcheck disable=SC1091
source .venv/bin/activate

# Installs the project with one extra, unless that was already done for this pyproject.toml.
install_extra() {
    local stamp=".venv/installed-$1.toml"
    cmp -s pyproject.toml "$stamp" && return
    echo "Installing torchbvm[$1] into .venv" >&2
    # Pinned here, because the project's own range is open.
    python -m pip install --quiet torch==2.16.0
    python -m pip install --quiet --editable ".[$1]"
    cp pyproject.toml "$stamp"
}
