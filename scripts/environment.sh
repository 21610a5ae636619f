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

# has_torch X.Y: whether the environment has that torch or a later one.
has_torch() {
    "$VENV/bin/python" - "$1" 2>/dev/null <<'END'
import importlib.metadata, sys
found, wanted = (v.split(".")[:2] for v in (importlib.metadata.version("torch"), sys.argv[1]))
sys.exit([*map(int, found)] < [*map(int, wanted)])
END
}

need_eole() {
    if ! "$VENV/bin/python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        ! has_torch 2.10; then
        echo "Eole needs Python 3.11 and torch 2.10, or later ones, and $VENV has not." \
            "Name a new folder in GRADLOG_VENV, and if need be an interpreter in PYTHON." >&2
        return 2
    fi
    need eole
    # Without its dependencies: they include some for speech and servers, and their own torch.
    once Eole /dev/null pip_install --no-deps eole==0.6.4
}

if ! "$VENV/bin/python" -m pip --version >/dev/null 2>&1; then
    base_python=$(supported_python)
    "$base_python" -m venv "$VENV"
fi
if [[ -n ${GRADLOG_TORCH:-} ]]; then  # A version, or all of pip's words for one.
    read -ra wanted <<<"$GRADLOG_TORCH"
    [[ $GRADLOG_TORCH == [0-9]* ]] && wanted[0]=torch==${wanted[0]}
    has_torch 2.1 || rm -f "$VENV/.done-torch"
    once torch /dev/null pip_install "${wanted[@]}"
elif ! has_torch 2.1; then
    echo "Installing torch into $VENV" >&2
    pip_install torch==2.13.0 >&2
fi
has_torch 2.3 || once numpy /dev/null pip_install 'numpy<2'  # An older torch cannot use NumPy 2.
need base
need cpu
need opennmt
# Without their dependencies: OpenNMT-py asks for an older torch than it needs.
once OpenNMT-py /dev/null pip_install --no-deps OpenNMT-py==3.5.1
once onmt-gradlog "$ROOT/pyproject.toml" pip_install --no-deps --editable "$ROOT"
export PATH=$VENV/bin:$PATH
