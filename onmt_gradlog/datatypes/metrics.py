"""Whether a validation metric is better when it is lower or higher, judged by its name."""

import re

_LOWER_IS_BETTER = {
    *("loss", "perplexity", "ppl", "nll", "xent", "entropy", "bpc", "bpb"),
    *("error", "err", "ter", "wer", "cer", "per", "fid"),
    *("mse", "rmse", "msle", "mae", "mape", "smape", "l1", "l2"),
}
_HIGHER_IS_BETTER = {
    *("accuracy", "acc", "precision", "recall", "f1", "auc", "auroc", "map", "r2", "iou"),
    *("bleu", "sacrebleu", "chrf", "comet", "meteor", "rouge", "rouge1", "rouge2", "rougel"),
    *("match", "correlation", "pearson", "spearman", "likelihood", "reward"),
    *("psnr", "ssim", "dice", "miou", "ndcg", "mrr", "mcc"),
}


def lower_is_better(metric: str) -> bool | None:
    """None for a name that we do not know, or that could mean either.

    Example:
        `val_mse` gives True, `BLEU` gives False, and `length` gives None.
    """
    words = re.findall(r"[a-z0-9]+", metric.lower())
    if "per" in words[:-1]:  # As in `tokens_per_second`, and not the phoneme error rate.
        words = words[: words.index("per")]
    lower = not _LOWER_IS_BETTER.isdisjoint(words)
    higher = not _HIGHER_IS_BETTER.isdisjoint(words)
    if lower == higher or "neg" in words or "negative" in words:
        return None
    return lower
