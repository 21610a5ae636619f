"""The way into the run folder. A failure here costs a sample or, if it lasts, the record."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..datatypes.rows import Finding
from ..store import findings
from ..store.writer import RunWriter
from ..util.messages import describe_error, logger

FAILURES_IN_A_ROW = 3
_RECURRING = ("nonfinite", "spike")


class Record:
    """Without a writer, as on every rank but the first, it writes nothing."""

    def __init__(self, speaks: bool) -> None:
        self.speaks = speaks
        self.writer: RunWriter | None = None
        self.given_up: set[str] = set()
        self._failures: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._told: set[tuple[str, str]] = set()

    def open(self, writer: RunWriter) -> list[Finding]:
        """Returns the findings of the steps that this launch continues."""
        self.writer = writer
        earlier = findings.read(writer.earlier)
        self._told = {(finding.rule, finding.name) for finding in earlier}
        return earlier

    def attempt(self, what: str, action: Callable[[RunWriter], Any]) -> bool:
        """Whether the action was done."""
        if self.writer is None or what in self.given_up:
            return False
        try:
            action(self.writer)
        except Exception as error:
            logger.debug("gradlog's failure", exc_info=True)
            self._failed(what, error)
            return False
        return True

    def succeeded(self, what: str) -> None:
        self._failures[what] = 0

    def report(self, found: Iterable[Finding]) -> None:
        """Log and store each finding, unless this run has already told of that same state."""
        for finding in found if self.speaks else ():
            key = finding.rule, finding.name
            if key not in self._told or finding.rule in _RECURRING:
                self._told.add(key)
                logger.warning("gradlog finding: %s", finding.printable())
                self.attempt("findings", partial(RunWriter.write_finding, finding=finding))

    def sync(self) -> None:
        self.attempt("files", RunWriter.sync)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer = None

    def _failed(self, what: str, error: Exception) -> None:
        self._failures[what] += 1
        reason = describe_error(error)
        if isinstance(error, OSError):  # A table may now end in half a row.
            logger.warning(
                "gradlog has stopped recording (%s). Training goes on, with its edits and its "
                "check for non-finite gradients; what is recorded so far stays readable",
                reason,
            )
            self.close()
        elif self._failures[what] == FAILURES_IN_A_ROW:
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
