"""The adapter for Eole, and the only code that imports it."""

from ..errors import MissingFramework

try:
    import eole
except ImportError as error:
    raise MissingFramework(f"this needs Eole, which cannot be imported ({error})") from error

TESTED = "0.6.4"
RELEASE = str(getattr(eole, "__version__", "unknown"))
