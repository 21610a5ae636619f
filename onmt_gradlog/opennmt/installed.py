"""Chooses the generation of the installed release, and refuses a release that we cannot use."""

from pkgutil import resolve_name

from ..errors import UsageError
from . import release
from .generation import Generation
from .generation_1 import Generation1
from .generation_2 import Generation2
from .generation_3 import Generation3

_BY_NUMBER: dict[int, Generation] = {1: Generation1(), 2: Generation2()}
GENERATION = _BY_NUMBER.get(release.VERSION[0], Generation3())


def require_usable_release() -> None:
    if release.VERSION < (1,):
        raise UsageError(
            f"this is OpenNMT-py {release.NAME}, and 0.9 and earlier cannot run on any torch that "
            "onmt-gradlog supports. Move your changes to OpenNMT-py 1.0.0 or later"
        )
    for place in GENERATION.needed_functions:
        try:
            resolve_name(place)
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"OpenNMT-py {release.NAME} lacks {place.replace(':', '.')}, which onmt-gradlog "
                f"needs ({error}); it works with {', '.join(release.TESTED)}"
            ) from error
