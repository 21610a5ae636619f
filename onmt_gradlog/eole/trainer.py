"""Eole's trainer, with the recorder."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from eole.config.training import OptimizerConfig
from eole.trainer import Trainer

from ..datatypes.states import Origin
from ..nmt.host import Host, true_line
from ..nmt.session import Session
from ..options import Options
from ..store.launches import Source
from ..util.ranks import Ranks
from ..util.shadow import shadow
from .adapter import EoleAdapter, batch_from_call, groups, source
from .loading import step_folder


class GradlogTrainer(Trainer):
    """It calls the inherited methods, and replaces none of their work."""

    def train(self, train_iter: Any, train_steps: int, *args: Any, **kwargs: Any) -> Any:
        self._gradlog_session = Session(self._gradlog_host, self._gradlog_options, train_steps)
        try:
            return super().train(train_iter, train_steps, *args, **kwargs)
        finally:
            self._gradlog_session.close()

    def _process_accumulated_batches(
        self, batches: Any, normalization: int, total_stats: Any, report_stats: Any
    ) -> None:
        count = int(self.accum_count_scheduler.current_value)
        with self._gradlog_session.accumulating(batches, normalization, total_stats, count):
            super()._process_accumulated_batches(batches, normalization, total_stats, report_stats)

    def _report_step(self, learning_rate: Any, step: int, *args: Any, **kwargs: Any) -> Any:
        self._gradlog_session.validated(step, kwargs.get("valid_stats"))
        return super()._report_step(learning_rate, step, *args, **kwargs)


def adopt(options: Options, trainer: Any, config: Any, vocabs: Any) -> GradlogTrainer:
    trainer.__class__ = type("Recorded", (GradlogTrainer, type(trainer)), {})
    trainer._gradlog_options, trainer._gradlog_host = options, _host(trainer, config, vocabs)
    return trainer


def _host(trainer: Any, config: Any, vocabs: Any) -> Host:
    training, model = config.training, getattr(trainer.model, "_orig_mod", trainer.model)
    is_compiled = model is not trainer.model
    ranks = Ranks.of_this_job(len(training.gpu_ranks)) if trainer.config.n_gpu > 1 else Ranks()
    stride = max(1, len(training.gpu_ranks)) * max(1, training.num_workers)
    corpora = {name: own for name, own in config.data.items() if name != "valid"}
    # A streamed corpus is dealt out by shards, and has no lines to point at.
    in_files = {name for name, own in corpora.items() if not str(own.path_src).startswith("hf://")}
    transforms = [corpus.transforms or [] for corpus in corpora.values()]
    gaps = {
        "torch_compile hides the states of training batches; probes still give theirs": is_compiled,
        "quantised weights are not recorded, only the floating-point ones": training.quant_layers,
        "a streamed corpus has no line numbers": len(in_files) < len(corpora),
    }
    return Host(
        source=_in_force(config),
        model=trainer.model,
        groups=groups("_orig_mod." * is_compiled),
        optim=trainer.optim,
        ranks=ranks,
        adapter=partial(
            EoleAdapter, model, trainer.train_loss.criterion, vocabs, config, transforms
        ),
        batch=partial(batch_from_call, model),
        origins=lambda batch: [
            Origin(name, true_line(number, stride) if name in in_files else None)
            for name, number in zip(batch["cid"], batch["cid_line_number"], strict=True)
        ],
        tokens=lambda stats: stats.n_tokens,
        default_folder=f"{training.model_path.rstrip('/')}_gradlog",
        saver=_Saver(trainer.model_saver) if trainer.model_saver else None,
        resumed_from=step_folder(training.train_from) if training.train_from else None,
        tensorboard_dir=os.path.join(config.tensorboard_log_dir_dated, "gradlog")
        if config.tensorboard and config.tensorboard_log_dir_dated
        else None,
        rank_divisor=ranks.size,
        never_used=["decoder.attn.linear_cover.*"],
        sees_states=not is_compiled,
        gaps=[gap for gap, applies in gaps.items() if applies],
    )


def _in_force(config: Any) -> Source:
    """On a resume the checkpoint's optimizer options win, unless they are reset."""
    known, training = source("train", config), config.training
    if not training.train_from or training.reset_optim not in ("none", "states"):
        return known
    saved = json.loads((Path(training.train_from) / "config.json").read_bytes()).get("training", {})
    fields = {k: field for k, field in OptimizerConfig.model_fields.items() if k != "reset_optim"}
    return known._replace(
        config={**known.config, **{k: saved.get(k, f.default) for k, f in fields.items()}}
    )


class _Saver:
    def __init__(self, own: Any) -> None:
        self.own = own

    def path(self, step: int) -> Path:
        return Path(self.own.model_path) / f"step_{step}"

    def renamed(self, suffix: str) -> AbstractContextManager[None]:
        return shadow(self.own, model_path=self.own.model_path.rstrip("/") + suffix)

    @contextmanager
    def all_or_nothing(self, step: int) -> Iterator[None]:
        """Eole also points the model folder's links at each file as it writes it."""
        folder = self.path(step).parent
        folder.mkdir(exist_ok=True)
        links = {link: link.readlink() for link in folder.iterdir() if link.is_symlink()}
        try:
            yield
        except BaseException:
            shutil.rmtree(self.path(step), ignore_errors=True)
            for link in [link for link in folder.iterdir() if link.is_symlink()]:
                link.unlink()
            for link, target in links.items():
                link.symlink_to(target)
            raise
