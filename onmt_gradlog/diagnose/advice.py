"""What to try, in the trainer's own words and with the values that are in force."""

from ..datatypes.trainers import TrainerInfo


class Advice:
    """Each method returns a clause, such as "lower learning_rate from 1"."""

    def __init__(self, trainer: TrainerInfo) -> None:
        self._terms = trainer.terms
        self._versions = trainer.versions
        # An option goes by the last part of its name, so that Eole's nested ones count too.
        self._config = {key.rpartition(".")[2]: value for key, value in trainer.config.items()}

    def value(self, option: str) -> object:
        return self._config.get(option)

    def number(self, option: str) -> float:
        """0 if the option is missing, or is not a number."""
        value = self.value(option)
        return value if isinstance(value, int | float) else 0

    def has(self, option: str) -> bool:
        return option in self._config

    def setting(self, option: str) -> str:
        """Such as "dropout: 0.1"."""
        return f"{option}: {_shown(self.value(option))}"

    def change(self, verb: str, option: str) -> str:
        """Such as "raise dropout from 0.1"."""
        value = self.value(option)
        return f"{verb} {option}" if value is None else f"{verb} {option} from {_shown(value)}"

    def rate_settings(self) -> str:
        """The options that set the learning rate, with their values."""
        terms = self._terms
        options = [terms.learning_rate, *terms.schedule]
        if self.value("decay_method") not in (None, "none"):  # Then the others are not read.
            options = [terms.learning_rate, "decay_method", terms.warm_up]
        return ", ".join(self.setting(one) for one in options if self.value(one) is not None)

    def lower_rate(self) -> str:
        return self.change("lower", self._terms.learning_rate)

    def higher_rate(self) -> str:
        return self.change("raise", self._terms.learning_rate)

    def smaller_steps(self) -> str:
        clipping = self._terms.clipping
        harder = self.change("lower", clipping) if self.value(clipping) else f"set {clipping}"
        return f"{self.lower_rate()}, {harder}, or {self.longer_warm_up()}"

    def longer_warm_up(self) -> str:
        option = self._terms.warm_up
        # OpenNMT-py and Eole always have a value for it, but only some schedules read it.
        is_read = self._config.get("decay_method", "any") not in ("none", "rsqrt", None)
        return self.change("raise", option) if is_read and self.value(option) else "add a warm-up"

    def copy_attention_fault(self) -> str:
        """The sentences that explain a leak by a fault of OpenNMT-py's own, if it has that one."""
        release = self._versions.get("OpenNMT-py", "")
        if not (self.value("copy_attn") and release.startswith("3.")):
            return ""
        return (
            "OpenNMT-py 3 does this with copy_attn: true. Its CopyGenerator reads the attention "
            "with the batch and time axes swapped, so each position copies with the attention of "
            "another. Use OpenNMT-py 2.3.0, or turn copy_attn off."
        )

    def smaller_weights(self) -> str:
        if "param_init" not in self._config:
            return f"start from smaller weights, or {self.lower_rate()}"
        is_uniform = self._config.get("param_init_method", "uniform") == "uniform"
        is_read = is_uniform and not self.value("param_init_glorot")
        if is_read and self.number("param_init") > 0.1:
            return f"{self.change('lower', 'param_init')} toward 0.1"
        return self.lower_rate()


def _shown(value: object) -> str:
    if isinstance(value, list | tuple) and len(value) == 1:
        return _shown(value[0])
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:g}" if isinstance(value, float) else str(value)
