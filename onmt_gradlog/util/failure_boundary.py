"""Keeps a failure of ours away from the run: it costs a sample or, if it lasts, one quantity."""

from collections import Counter
from collections.abc import Callable

from .messages import describe_error, logger

FAILURES_IN_A_ROW = 3


class FailureBoundary:
    """Runs our own work. Each kind of work has a name, such as "gradients", for the warnings."""

    def __init__(self) -> None:
        self.given_up: set[str] = set()
        self.errors: dict[str, str] = {}  # Of the work whose latest attempt has failed.
        self._failures: Counter[str] = Counter()
        self._warned: set[str] = set()

    def attempt(self, what: str, action: Callable[[], object], is_last: bool = True) -> bool:
        """Returns whether the action was done.

        `is_last` is false if more work on the same sample follows, which may yet fail.
        """
        if what in self.given_up:
            return False
        try:
            action()
        except Exception as error:
            self.failed(what, error)
            return False
        if is_last and what in self.errors:
            self.succeeded(what)
        return True

    def succeeded(self, what: str) -> None:
        self._failures.pop(what, None)
        self.errors.pop(what, None)

    def failed(self, what: str, error: Exception) -> None:
        logger.debug("gradlog's failure", exc_info=error)
        self._failures[what] += 1
        reason = self.errors[what] = describe_error(error)
        if self._failures[what] == FAILURES_IN_A_ROW:
            self.given_up.add(what)
            logger.warning(
                "gradlog has stopped recording %s, after %d failures in a row (%s)",
                what,
                FAILURES_IN_A_ROW,
                reason,
            )
        elif what not in self._warned:
            self._warned.add(what)
            logger.warning("gradlog lost one sample of %s (%s); recording goes on", what, reason)


class NoBoundary(FailureBoundary):
    """For `trace`, where recording is the whole job, and so a failure must end it."""

    def failed(self, what: str, error: Exception) -> None:
        raise error
