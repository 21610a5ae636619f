"""What to try, given the options that are in force."""

from collections.abc import Mapping
from typing import Any

from .evidence import NAMED_LINES, Evidence


class Advice:
    def __init__(self, config: Mapping[str, Any]) -> None:
        """Options are known by the last part of their name, so Eole's nested ones count too."""
        self._config = {key.rpartition(".")[2]: value for key, value in config.items()}

    def smaller_steps(self) -> str:
        config = self._config
        clipping = " or max_grad_norm" if config.get("max_grad_norm") else ", set max_grad_norm"
        warms_up = config.get("decay_method", "none") not in ("none", "rsqrt", None)
        warm_up = "raise warmup_steps" if warms_up else "add a warm-up"
        return f"lower learning_rate{clipping}, or {warm_up}"

    def smaller_weights(self) -> str:
        config = self._config
        is_uniform = config.get("param_init_method", "uniform") == "uniform"
        if config.get("param_init") and is_uniform and not config.get("param_init_glorot"):
            if config["param_init"] > 0.1:
                return f"lower param_init from {config['param_init']:g} toward 0.1"
        elif "param_init" not in config:
            return "start from smaller weights, or lower learning_rate"
        return "lower learning_rate"

    def less_clipping(self, exploded: bool) -> str:
        if exploded:
            return f"Clipping only hides that the gradient has exploded: {self.smaller_weights()}."
        by_tokens = self._config.get("normalization") == "sents"
        return "Raise max_grad_norm and lower learning_rate" + (
            ", or use normalization: tokens." if by_tokens else "."
        )

    def livelier_attention(self) -> str:
        is_rnn = self._config.get("decoder_type") == "rnn"
        other = is_rnn and self._config.get("global_attention") != "mlp"
        return self.smaller_steps() + ("; global_attention: mlp may help too" if other else "")

    def after_spike(self, evidence: Evidence) -> list[str]:
        optimizer = f"If the loss stays up, {self.smaller_steps()}."
        shares = [suspect.share for suspect in evidence.suspects]
        if len(shares) < 3 or evidence.failed:
            return [optimizer]
        few = min(NAMED_LINES, max(1, len(shares) // 5))
        for count in range(1, few + 1):
            if (held := sum(shares[:count])) > 0.5 * sum(shares):
                holds = f"{count} of {len(shares):,} lines hold" + "s" * (count == 1)
                return [
                    f"{holds} {held:.0%} of the gradient, which points to bad data: mend or "
                    "remove such lines. onmt-gradlog score finds others like them."
                ]
        return [
            f"The gradient is spread over all {len(shares):,} lines, which points to the optimizer "
            f"and not the data. {optimizer}"
        ]


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
