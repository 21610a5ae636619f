"""The content of `launch.json`, which users get as `run.info`."""

from typing import TypedDict


class ParameterInfo(TypedDict):
    """One parameter of the model."""

    name: str
    shape: list[int]
    trainable: bool
    aliases: list[str]  # Its other names, if it is tied.


class LaunchInfo(TypedDict, total=False):
    """What a launch says of itself. A damaged or older file may lack any of these keys."""

    command: str
    framework: str
    config_file: str
    # Format 1 lacks this.
    started: str
    versions: dict[str, str]
    options: dict[str, object]  # Ours.
    config: dict[str, object]  # The trainer's, by dotted name.
    parameters: list[ParameterInfo]
    terms: dict[str, object]  # The fields of `Terms`. Formats 1 and 2 lack this.
    # Only a trace has these two.
    checkpoint: str
    text: list[str]  # The paths of the traced files.
