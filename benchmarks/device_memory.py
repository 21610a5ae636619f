"""Peaks of memory on the tests' stand-in for a GPU, which counts every live tensor."""

import tempfile

from tests.support.device_memory import CASES, train

from .tables import print_table, publish_table

_ROOMS = ("5% more than stock needs", "Ample room")


def measure() -> None:
    rows, added = [], []
    for title, case in CASES.items():
        stock, _ = train(**case)
        shares = []
        for cap in (1.05 * stock, None):
            with tempfile.TemporaryDirectory() as folder:
                peak, _ = train(cap, {"log_all": True, "gradlog_dir": folder}, **case)
            shares.append(peak / stock - 1)
        added.append(shares)
        rows.append([title, f"{stock / 1e6:.2f}", *(f"{share:+.1%}" for share in shares)])
    print_table("Peak memory on the stand-in device", ["Case", "Stock's, MB", *_ROOMS], rows)
    spans = (f"{min(shares):.1%} to {max(shares):.1%}" for shares in zip(*added, strict=True))
    header = ["The device has", "Peak over stock's"]
    publish_table("In short", header, zip(_ROOMS, spans, strict=True))
