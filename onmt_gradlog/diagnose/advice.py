"""What to try, in the trainer's own words and with the values that are in force."""

from ..datatypes.trainers import TrainerInfo
from ..util.messages import shown_value


class Advice:
    """Each method for a cure returns a clause, such as "lower learning_rate from 1"."""

    def __init__(self, trainer: TrainerInfo) -> None:
        self._terms = trainer.terms
        self.value = trainer.value

    def number(self, option: str) -> float:
        """0 if the option is missing, or is not a number."""
        value = self.value(option)
        return value if isinstance(value, int | float) else 0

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
