"""One whole run in a process of its own, which prints each step's times and memory as JSON.

python -m benchmarks.process stock|ours|PEER CONFIG
python -m benchmarks.process trace FLAG...
"""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

from .workload import OURS, Workload


def run(*arguments: str | Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.process", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode or "stopped recording" in done.stderr:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout.splitlines()[-1]))


def run_case(workload: Workload, model: str, case: str, **keys: Any) -> dict[str, Any]:
    """Trains stock, one of our cases or a peer, and removes what it wrote."""
    config = workload.config(model, **keys, **OURS.get(case, {}))
    result = run("ours" if case in OURS else case, config)
    shutil.rmtree(config.parent)
    return result


def _peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would start from the parent's peak.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _train(case: str, config: str) -> dict[str, Any]:
    import onmt.bin.train
    from onmt.trainer import Trainer

    from onmt_gradlog.cli import train as ours

    from .peers import PEERS
    from .stopwatch import Stopwatch, now

    result: dict[str, Any] = {"peaks": [], "own": []}
    stopwatch, moments = Stopwatch(), []
    plain_train, plain_report = Trainer.train, Trainer._maybe_report_training

    def train(trainer: Any, *args: Any, **kwargs: Any) -> None:
        peers = [PEERS[case](trainer, str(Path(config).parent))] if case in PEERS else []
        with ExitStack() as stack:
            stack.enter_context(stopwatch.attached(*peers))
            for peer in peers:
                stack.callback(peer.close)
                stack.enter_context(peer.attached())
            moments.append(now())
            plain_train(trainer, *args, **kwargs)
        result["whole"] = [end - start for start, end in pairwise(moments)]
        result["parameter_megabytes"] = sum(4 * p.numel() for p in trainer.model.parameters()) / 1e6

    def report(*args: Any) -> Any:
        moments.append(now())
        result["own"].append(stopwatch.lap())
        result["peaks"].append(_peak_megabytes())
        return plain_report(*args)

    sys.argv[1:] = ["-config", config]
    with patch.multiple(Trainer, train=train, _maybe_report_training=report):
        ours.main() if case == "ours" else onmt.bin.train.main()
    return result


if __name__ == "__main__":
    if sys.argv[1] == "trace":
        from onmt_gradlog.cli.main import main

        main()
        print(json.dumps({"peaks": [_peak_megabytes()]}))
    else:
        print(json.dumps(_train(*sys.argv[1:])))
