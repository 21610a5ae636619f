#!/usr/bin/env bash
# benchmarks/run.sh [--src FILE --tgt FILE] [--help]
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/environment.sh"
need benchmark
if [[ " $* " == *" faults "* || " $* " == *" cures "* || " $* " == *" cleaning "* ]]; then
    need_eole
    need trainers
fi
PYTHONPATH=$ROOT${PYTHONPATH:+:$PYTHONPATH} exec python -m benchmarks "$@"
