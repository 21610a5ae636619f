"""An OpenNMT-py trainer, for the core."""

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import distributed

from ..analysis.adapter_protocol import GROUPS
from ..datatypes.states import Origin
from ..nmt.host import Host, true_line
from ..nmt.session import Session
from ..options import Options
from ..util.messages import logger
from ..util.ranks import Ranks
from ..util.shadow import shadow
from . import in_force, release
from .adapter import OpenNMTAdapter, batch_from_call, training_corpora
from .hazards import refuse_unrecordable


def start_session(
    trainer: Any, options: Options, opt: Namespace, vocabs: Any, train_steps: int
) -> Session:
    optim, saver = trainer.optim, trainer.model_saver
    refuse_unrecordable(
        tensor_parallel=trainer.n_gpu > 1
        and getattr(trainer, "parallel_mode", None) == "tensor_parallel",
        own_loss_scaling=optim._fp16 not in (None, "amp"),
    )
    local = len(getattr(opt, "gpu_ranks", ()))
    ranks = Ranks.of_this_job(max(1, local)) if trainer.n_gpu > 1 else Ranks()
    board = getattr(trainer.report_manager, "tensorboard_writer", None)
    resumed, corpora = getattr(opt, "train_from", None), list(training_corpora(opt))
    stride = max(1, local) * max(1, getattr(opt, "num_workers", 0))
    host = Host(
        source=in_force.of_trainer(trainer, opt),
        model=trainer.model,
        groups=GROUPS,
        optim=optim,
        ranks=ranks,
        adapter=partial(OpenNMTAdapter, trainer.model, trainer.train_loss, vocabs, opt),
        batch=lambda native, args, kwargs, chunk: batch_from_call(
            trainer.model, native, args, kwargs, chunk * getattr(trainer, "trunc_size", 0)
        ),
        origins=partial(_origins, corpora[0] if len(corpora) == 1 else None, stride),
        tokens=lambda stats: stats.n_words,
        default_folder=(saver.base_path if saver else getattr(opt, "save_model", "model"))
        + "_gradlog",
        saver=_Saver(saver) if saver else None,
        resumed_from=Path(resumed.removesuffix(".pt") + ".pt") if resumed else None,
        tensorboard_dir=os.path.join(board.log_dir, "gradlog") if board else None,
        rank_divisor=ranks.size if release.ALL_REDUCE_AVERAGES else 1,
        never_used=_never_used(trainer.model),
        gaps=[f"the batches of OpenNMT-py {release.NAME} name a line, but not its corpus"]
        * (len(corpora) != 1 and not release.BATCHES_NAME_CORPORA),
    )
    session = Session(host, options, train_steps)
    if board:  # OpenNMT closes it only after a run that ends well.
        session.undo.callback(board.flush)
    if ranks.size > 1 and release.ALL_REDUCE_RACES:
        session.undo.enter_context(_waiting_for_all_reduce())
    return session


def _never_used(model: Any) -> list[str]:
    """Globs of what OpenNMT builds for `copy_attn`, `coverage_attn` and ggnn, and leaves idle."""
    idle = ["decoder.copy_attn.linear_out.*", "decoder.attn.linear_cover.*"]
    is_graph = type(getattr(model, "encoder", None)).__name__ == "GGNNEncoder"
    return idle + ["encoder.in_*", "encoder.out_*", "encoder.embed.*"] * is_graph


def _origins(only_corpus: str | None, stride: int, batch: Any) -> list[Origin] | None:
    corpora, numbers = release.origins(batch)
    if numbers is None:
        return None
    stride = stride if release.READS_BLOCKS_OF_LINES else 1
    lines = [true_line(number, stride) for number in numbers]
    names: Sequence[Any] = corpora or [only_corpus] * len(lines)
    return list(map(Origin, names, lines))


def _waiting_for_all_reduce() -> AbstractContextManager[None]:
    """Without this there is no moment at which all the ranks hold the same `grad`."""
    logger.warning("OpenNMT-py %s does not wait for its all-reduce; gradlog does", release.NAME)
    plain = distributed.all_reduce

    def all_reduce(*args: Any, **kwargs: Any) -> Any:
        work = plain(*args, **kwargs)
        if work is not None:
            work.wait()
        return work

    return shadow(distributed, all_reduce=all_reduce)


class _Saver:
    def __init__(self, own: Any) -> None:
        self.own = own

    def path(self, step: int) -> Path:
        return Path(f"{self.own.base_path}_step_{step}.pt")

    def renamed(self, suffix: str) -> AbstractContextManager[None]:
        return shadow(self.own, base_path=self.own.base_path + suffix)

    @contextmanager
    def all_or_nothing(self, step: int) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for path in (self.path(step), self.path(step).with_suffix(".safetensors")):
                with suppress(OSError):
                    path.unlink()
            raise
