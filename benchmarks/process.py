"""One whole run in a process of its own, which prints its times and each step's memory as JSON.

python -m benchmarks.process stock|ours|profiled|PEER CONFIG
python -m benchmarks.process trace|score FLAG...
"""

import json
import resource
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

from .workload import OURS, Workload


def run(*arguments: object) -> dict[str, Any]:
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
    import torch._dynamo
    from onmt.trainer import Trainer
    from onmt.utils import ReportMgr

    from .peers import PEERS
    from .stopwatch import Stopwatch

    result: dict[str, Any] = {"peaks": []}
    plain_train, plain_report = Trainer.train, ReportMgr.report_training
    main = onmt.bin.train.main
    if case in ("ours", "profiled"):
        from onmt_gradlog.measure.statistics import summarize
        from onmt_gradlog.opennmt.commands import train as main

        start = time.process_time()
        summarize([torch.ones(1)])  # Numba imports most of itself only when it loads the kernel.
        result["kernel_load"] = time.process_time() - start

    def train(trainer: Any, *args: Any, **kwargs: Any) -> None:
        with ExitStack() as stack:
            if case in PEERS:
                peer = PEERS[case](trainer, str(Path(config).parent))
                stack.callback(peer.close)
                stack.enter_context(peer.attached())
            plain_train(trainer, *args, **kwargs)
        result["parameter_megabytes"] = sum(4 * p.numel() for p in trainer.model.parameters()) / 1e6

    def report(*args: Any, **kwargs: Any) -> Any:
        result["peaks"].append(_peak_megabytes())
        return plain_report(*args, **kwargs)

    sys.argv[1:] = ["-config", config]
    start, stopwatch = time.process_time(), Stopwatch(time.process_time)
    with (
        patch.object(Trainer, "train", train),
        patch.object(ReportMgr, "report_training", report),
        stopwatch.running() if case == "profiled" else nullcontext(),
    ):
        main()
    return result | {
        "cpu": time.process_time() - start,
        "seconds": stopwatch.seconds,
        "profile": stopwatch.by_function,
    }


if __name__ == "__main__":
    if sys.argv[1] in ("trace", "score"):
        from onmt_gradlog.cli.main import main

        main()
        print(json.dumps({"peaks": [_peak_megabytes()]}))
    else:
        print(json.dumps(_train(*sys.argv[1:])))
