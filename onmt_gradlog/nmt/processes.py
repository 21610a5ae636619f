"""A framework's training processes: their trainer, their ranks and their exit codes."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any

from torch import distributed

from ..errors import exit_on_error
from ..util.messages import logger
from ..util.shadow import shadow


@contextmanager
def adopting_trainer(builder: Any, adopt: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """`adopt` gets what `builder.build_trainer` makes, with its config and its vocabularies."""
    plain = builder.build_trainer

    def build_trainer(
        config: Any, device_id: int, model: Any, vocabs: Any, *args: object, **kw: object
    ) -> Any:
        return adopt(plain(config, device_id, model, vocabs, *args, **kw), config, vocabs)

    with shadow(builder, build_trainer=build_trainer):
        yield


def is_first_rank() -> bool:
    return not distributed.is_initialized() or distributed.get_rank() == 0


@contextmanager
def as_one_rank(program: str, device_id: int) -> Iterator[None]:
    """The framework would hand our errors to its parent as tracebacks.

    All ranks fail together, so each can simply exit, and the first on each host says why.
    """
    logger.disabled = distributed.get_rank() > 0
    with exit_on_error(program, quiet=device_id > 0):
        yield


@contextmanager
def exiting_as_ranks_do(launcher: Any, ranks: int) -> Iterator[None]:
    """The framework's parent process exits 0 however its ranks ended.

    `launcher` is the module that spawns them, and tells its `ErrorHandler` of each.
    """
    children: list[BaseProcess] = []

    class Handler(launcher.ErrorHandler):
        """Also notes each process, so that we can ask for its exit code."""

        def add_child(self, pid: int) -> None:
            super().add_child(pid)
            children.extend(p for p in multiprocessing.active_children() if p.pid == pid)

    try:
        with shadow(launcher, ErrorHandler=Handler):
            yield
    finally:
        for child in children:  # One that waits for a dead peer would block our own exit.
            child.join(timeout=5 if sys.exc_info()[0] else 0)
            if child.is_alive():
                child.kill()
    for rank in children[:ranks]:  # Any later ones only produce batches.
        if code := rank.exitcode:
            sys.exit(code if code > 0 else 128 - code)
