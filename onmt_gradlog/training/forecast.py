"""What a launch says of itself in its log."""

from ..capture.parameters import Parameters
from ..options import Options
from ..store.writer import RunWriter
from ..util.messages import format_bytes, logger
from .schedule import Schedule
from .selected_parameters import Chosen

# Typical bytes in the folder and in TensorBoard together.
_STEP_ROW, _SCALAR_ROW, _HISTOGRAM = 600, 200, 7000


def log_destination(writer: RunWriter, parameters: Parameters) -> None:
    logger.info(
        "gradlog records to %s, and for TensorBoard to %s", writer.root, writer.tensorboard_dir
    )
    for name, aliases in parameters.aliases.items():
        if len(aliases) > 1:
            logger.info("gradlog records the shared %s once, as %s", ", ".join(aliases[1:]), name)


def log_size(
    options: Options,
    chosen: Chosen,
    schedule: Schedule,
    last_step: int,
    states: int,
    state_values: int,
) -> None:
    """`states` is the number of state names, and `state_values` of numbers in one sample."""
    kinds = 2 * (options.log_gradients + options.log_updates)
    names = kinds * (len(chosen.names) + len(chosen.parameters.groups))
    scalars = max(1, last_step - schedule.first_step + 1) * _STEP_ROW
    scalars += schedule.count(options.gradlog_every, last_step) * names * _SCALAR_ROW
    bulk = sum(
        schedule.count(interval, last_step) * size
        for interval, size in (
            (options.gradlog_histogram_every, names * _HISTOGRAM),
            (options.gradlog_tensor_every, chosen.bytes_per_step()),
            (options.gradlog_state_every, states * _HISTOGRAM + state_values * 4),
        )
    )
    size = f"roughly {format_bytes(scalars + bulk)} by step {last_step:,}"
    if scalars + bulk > options.gradlog_max_gb * 1e9:
        size += f", so it will reach gradlog_max_gb ({options.gradlog_max_gb:g}) on the way"
    logger.info("gradlog's record will grow to %s", size)
