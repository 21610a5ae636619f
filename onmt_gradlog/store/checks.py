"""The verdict of a run without findings, which says what was checked and so what was not."""

from ..datatypes.launch_info import LaunchInfo
from ..util.messages import counted, in_words

# The rules that need a history wait for about this many steps.
_FEW_STEPS = 100
_SWITCHES = {"log_updates": "updates", "log_hidden_states": "hidden states"}


def nothing_found(info: LaunchInfo, steps: int, has_lines: bool, has_scores: bool) -> str:
    if info.get("command") == "trace":
        return f"No problem found in {'this checkpoint' if steps == 1 else 'these checkpoints'}."
    if not steps:
        return "This run has not finished a step yet, so nothing has been checked."
    checked = ["the loss", "the gradients"]
    checked += [f"the {what}" for key, what in _SWITCHES.items() if info["options"].get(key)]
    if has_lines:
        checked.append("the training data")
    if has_scores:
        checked.append("validation")
    text = f"No problem found in {counted(steps, 'step')}, after checking {in_words(checked)}."
    if "terms" not in info:
        return f"{text} An older release recorded this run, and it had fewer checks."
    if steps < _FEW_STEPS:
        return f"{text} That is too few steps to tell whether the model learns well."
    if not all(map(info["options"].get, _SWITCHES)):
        return f"{text} With log_all, more would be checked."
    return text
