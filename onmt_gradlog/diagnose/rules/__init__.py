"""Every rule. To add one, write its file and list its class here."""

from ..rule import Rule
from .always_clipped import AlwaysClipped
from .attention_collapse import AttentionCollapse
from .bad_lines import BadLines
from .batch_dropped import BatchDropped
from .diverging import Diverging
from .exploding import Exploding
from .misaligned import Misaligned
from .no_gradient import NoGradient
from .nonfinite import NonFinite
from .norm_overflow import NormOverflow
from .not_optimized import NotOptimized
from .saturated_gates import SaturatedGates
from .scale_collapse import ScaleCollapse
from .source_ignored import SourceIgnored
from .spike import Spike
from .target_copies_source import TargetCopiesSource
from .unknown_tokens import UnknownTokens
from .update_too_large import UpdateTooLarge
from .update_too_small import UpdateTooSmall
from .vanishing import Vanishing

# A verdict names the first of these that has fired, unless another finding explains that one.
RULES: tuple[type[Rule], ...] = (
    TargetCopiesSource,
    UnknownTokens,
    Misaligned,
    NotOptimized,
    BatchDropped,
    Exploding,
    UpdateTooLarge,
    NonFinite,
    ScaleCollapse,
    NormOverflow,
    Diverging,
    SourceIgnored,
    Spike,
    BadLines,
    NoGradient,
    AlwaysClipped,
    UpdateTooSmall,
    SaturatedGates,
    AttentionCollapse,
    Vanishing,
)
