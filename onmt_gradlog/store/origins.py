"""The origins of a step's sentences, as one cell of a table."""

import base64
import json
import mmap
import zlib
from collections.abc import Sequence
from pathlib import Path

from ..datatypes.states import Origin
from ..errors import RunError


def encode(origins: Sequence[Origin]) -> str:
    columns = json.dumps(list(zip(*origins, strict=True)), separators=(",", ":"))
    return base64.b64encode(zlib.compress(columns.encode())).decode()


def read(path: Path, step: int) -> list[Origin] | None:
    """Finds the one row without parsing the others, since there is one for every step."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as table:
            if (start := table.find(b"\n%d\t" % step)) < 0:
                return None
            table.seek(start + 1)
            cell = table.readline().split(b"\t")[1]
        return list(map(Origin, *json.loads(zlib.decompress(base64.b64decode(cell)))))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, zlib.error) as error:
        raise RunError(f"{path} is damaged at step {step}: {error}") from error
