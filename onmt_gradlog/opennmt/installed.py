"""Chooses the generation of the installed release, and refuses a release that we cannot use."""

from pkgutil import resolve_name

from ..errors import UsageError
from . import release
from .generation import Generation
from .generation_2 import Generation2
from .generation_3 import Generation3

GENERATION: Generation = Generation2() if release.VERSION < (3,) else Generation3()


def require_usable_release() -> None:
    for place in GENERATION.needed_functions:
        try:
            resolve_name(place)
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"OpenNMT-py {release.NAME} lacks {place.replace(':', '.')}, which onmt-gradlog "
                f"needs ({error}); it works with {', '.join(release.TESTED)}"
            ) from error
