# shellcheck shell=bash
# Sourced by the other scripts. Builds the private environment if it is missing or out of date,
# and puts it first on PATH.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=${GRADLOG_VENV:-$ROOT/.venv}

supported_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.11 python3.12 python3.10 python}; do
        if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' \
            2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "This needs Python 3.10, 3.11 or 3.12. Install one, or name it in PYTHON." >&2
    return 2
}

# once NAME FILE COMMAND...: runs COMMAND unless it has succeeded with FILE as it is now.
once() {
    local stamp=$VENV/.done-$1 state
    state=$(echo "$ROOT ${*:3}" | cat - "$2" | cksum)
    if [[ ! -f $stamp || $(<"$stamp") != "$state" ]]; then
        echo "Installing $1 into $VENV" >&2
        "${@:3}" >&2
        echo "$state" >"$stamp"
    fi
}

pip_install() {
    "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"
}

need() {
    once "$1-requirements" "$ROOT/requirements/$1.txt" pip_install -r "$ROOT/requirements/$1.txt"
}

if ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then
    base_python=$(supported_python)
    "$base_python" -m venv "$VENV"
fi
once torch /dev/null pip_install torch==2.13.0
need base
need opennmt
# Without their dependencies: OpenNMT-py asks for an older torch than it needs.
once OpenNMT-py /dev/null pip_install --no-deps OpenNMT-py==3.5.1
once onmt-gradlog "$ROOT/setup.py" pip_install --no-deps --editable "$ROOT"
export PATH=$VENV/bin:$PATH
