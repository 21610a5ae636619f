"""What to try, in the trainer's own words and with the values that are in force."""

import math
from collections.abc import Sequence
from typing import cast

from ..datatypes.findings import Cure
from ..datatypes.trainers import TrainerInfo
from ..util.messages import listed, shown_value


class Advice:
    """Each method for a cure returns a clause, such as "lower learning_rate from 1"."""

    def __init__(self, trainer: TrainerInfo) -> None:
        self._terms = trainer.terms
        self._trainer = trainer
        self.value = trainer.value

    def number(self, option: str) -> float:
        """0 if the option is missing, or is not a number."""
        value = self.value(option)
        if isinstance(value, list) and value:  # It changes during the run.
            value = value[-1]
        return value if isinstance(value, int | float) else 0

    def setting(self, reason: str, /, **options: object) -> Cure:
        """It leaves out the options that have these values already."""
        changes = {self._trainer.key(option): value for option, value in options.items()}
        needed = {key: value for key, value in changes.items() if self.value(key) != value}
        return Cure.setting(needed or changes, reason)

    def with_new_optimizer(self, is_same_kind: bool) -> Cure:
        """What makes a resume take the optimizer's options from the config."""
        # Eole crashes on keep_states.
        if is_same_kind and self._trainer.framework != "Eole":
            return self.setting("", reset_optim="keep_states")
        return self.setting("This also counts the steps from 1 again.", reset_optim="all")

    def with_filter(self, corpora: Sequence[str]) -> Cure:
        changes: dict[str, object] = {}
        for name in corpora:
            used = cast(list[str], self.value(f"data.{name}.transforms") or [])
            if self._trainer.framework == "Eole" and not used:
                return Cure.manual("add a tokeniser and then filtertoolong to the transforms")
            if "filtertoolong" in used:
                limits = (f"filtertoolong.{side}_seq_length" for side in ("src", "tgt"))
                return self.setting("", **dict.fromkeys(limits, 200))
            changes[f"data.{name}.transforms"] = [*used, "filtertoolong"]
        return Cure("set", f"Add filtertoolong to the transforms of {listed(corpora)}.", changes)

    def noam_schedule(self) -> dict[str, object]:
        """Options for Adam whose warm-up fits the run, and whose peak fits the model's width."""
        steps, width = self.number("train_steps") or math.inf, self._width()
        warm_up = self.number("warmup_steps")
        if not 0 < warm_up <= 0.5 * steps:
            warm_up = min(4000, max(1, 0.4 * steps))
        # This gives the usual peaks: 0.0009 for 512 units, and 0.004 for 64.
        peak = 0.1 * width**-0.75
        rate = float(f"{peak * math.sqrt(width * warm_up):.2g}")
        return {"decay_method": "noam", "warmup_steps": round(warm_up), "learning_rate": rate}

    def _width(self) -> float:
        widths = map(self.number, ("hidden_size", "rnn_size", "dec_hid_size", "dec_rnn_size"))
        return next((width for width in widths if width > 0), 512)

    def change(self, verb: str, option: str) -> str:
        """Such as "raise dropout from 0.1"."""
        value = self.value(option)
        return f"{verb} {option}" if value is None else f"{verb} {option} from {shown_value(value)}"

    def rate_settings(self) -> str:
        """The options that set the learning rate, with their values."""
        values = {
            one: self.value(one) for one in (self._terms.learning_rate, *self._terms.schedule)
        }
        return ", ".join(f"{key}: {shown_value(v)}" for key, v in values.items() if v is not None)

    def lower_rate(self) -> str:
        return self.change("lower", self._terms.learning_rate)

    def higher_rate(self) -> str:
        return self.change("raise", self._terms.learning_rate)

    def smaller_steps(self) -> str:
        clipping, warm_up = self._terms.clipping, self._terms.warm_up
        harder = self.change("lower", clipping) if self.value(clipping) else f"set {clipping}"
        slower = self.change("raise", warm_up) if self.value(warm_up) else "add a warm-up"
        return f"{self.lower_rate()}, {harder}, or {slower}"

    def smaller_weights(self) -> str:
        if self.number(self._terms.initialization) > 0.1:
            return f"{self.change('lower', self._terms.initialization)} toward 0.1"
        return f"start from smaller weights, or {self.lower_rate()}"
