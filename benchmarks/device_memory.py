"""Peaks of memory on the tests' stand-in for a GPU, which counts every live tensor."""

import tempfile

from tests.support.device_memory import CASES, train

from .workload import print_table


def measure() -> None:
    rows = []
    for title, case in CASES.items():
        stock, _ = train(**case)
        row = [title, f"{stock / 1e6:.2f}"]
        for cap in (1.05 * stock, None):
            with tempfile.TemporaryDirectory() as folder:
                peak, _ = train(cap, {"log_all": True, "gradlog_dir": folder}, **case)
            row.append(f"{peak / stock - 1:+.1%}")
        rows.append(row)
    header = ["Case", "Stock's peak, MB", "Ours, with 5% to spare", "Ours, with ample room"]
    print_table("Peak memory on the stand-in device, with log_all", header, rows)
