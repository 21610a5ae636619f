"""Every rule. To add one, write its file and list its class here."""

from ..rule import Rule
from .always_clipped import AlwaysClipped
from .attention_collapse import AttentionCollapse
from .batch_dropped import BatchDropped
from .diverging import Diverging
from .exploding import Exploding
from .no_gradient import NoGradient
from .nonfinite import NonFinite
from .norm_overflow import NormOverflow
from .not_optimized import NotOptimized
from .saturated_gates import SaturatedGates
from .scale_collapse import ScaleCollapse
from .spike import Spike
from .update_too_large import UpdateTooLarge
from .update_too_small import UpdateTooSmall
from .vanishing import Vanishing

RULES: tuple[type[Rule], ...] = (
    NotOptimized,
    BatchDropped,
    Exploding,
    UpdateTooLarge,
    NonFinite,
    ScaleCollapse,
    NormOverflow,
    Diverging,
    Spike,
    NoGradient,
    AlwaysClipped,
    UpdateTooSmall,
    SaturatedGates,
    AttentionCollapse,
    Vanishing,
)
