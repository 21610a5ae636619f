"""The installed release of OpenNMT-py, and the faults that single releases have.

What differs between whole generations is in `generation_1.py` to `generation_3.py`.
"""

import re
import sys

from ..errors import MissingFramework

try:
    import onmt
except ImportError as error:
    cure = "; it has no release for Python 3.13 or later" if sys.version_info >= (3, 13) else ""
    raise MissingFramework(
        f"this needs OpenNMT-py, which cannot be imported ({error}){cure}"
    ) from error

TESTED = (
    *("3.5.1", "3.5.0", "3.4.3", "3.3.0", "3.2.0", "3.1.1", "3.0.4"),
    *("2.3.0", "2.2.0", "1.2.0", "1.0.0"),
)
NAME = str(getattr(onmt, "__version__", "unknown"))
VERSION = tuple(int(part) for part in re.findall(r"\d+", NAME)[:3]) or (3, 5, 1)

# Before 3.0 the bridge reshapes across the batch, so a sentence's result depends on its neighbours.
BRIDGE_MIXES_SENTENCES = VERSION < (3,)
SPARSEMAX_LOSS_CRASHES = GATE_NEEDS_INPUT_FEED = VERSION >= (3,)
# 3.0 starts its all-reduce and never waits for it, so each rank steps with whatever has arrived.
ALL_REDUCE_RACES = VERSION[:2] == (3, 0)
ALL_REDUCE_AVERAGES = VERSION >= (3,)
READS_BLOCKS_OF_LINES = VERSION >= (3, 1)
BATCHES_NAME_CORPORA = VERSION >= (3, 4) or VERSION < (2,)
APEX_SCALES_THE_LOSS = VERSION < (1, 2)
COPY_FAILS_ON_A_GPU = VERSION[:2] == (3, 5)
SOME_CHECKPOINTS_DO_NOT_LOAD = VERSION >= (3, 2)
# The parser takes these, and no code reads them. Each is given with what does its work.
DEAD_OPTIONS = {
    f"{side}_seq_length_trunc": f"filtertoolong with {side}_seq_length"
    for side in ("src", "tgt")
    if VERSION >= (3,)
}


def untested_warning() -> str | None:
    if NAME in TESTED:
        return None
    return (
        f"onmt-gradlog is not tested with OpenNMT-py {NAME}, only with {', '.join(TESTED)}: "
        "compare a short seeded run with onmt_train's before you rely on it"
    )


def truncation_crashes() -> bool:
    patched = getattr(onmt.trainer, "STEPS_PER_CHUNK", False)  # Set by our truncated-BPTT patch.
    return VERSION >= (3, 1, 2) and not patched
