"""The one table of the bugs that `check_training` looks for."""

from edgewise._checks.training.rules.broadcast import Broadcast
from edgewise._checks.training.rules.frozen import FrozenWeights
from edgewise._checks.training.rules.gradients import Clipping, LostGradients, StaleGradients
from edgewise._checks.training.rules.language import LeakedTarget, PaddingInLoss, ShiftedLabels
from edgewise._checks.training.rules.loss_input import WrongLossInput
from edgewise._checks.training.rules.mixing import MixedExamples
from edgewise._checks.training.rules.mode import WrongMode
from edgewise._checks.training.rules.nonfinite import NonfiniteValues
from edgewise._checks.training.rules.randomness import RepeatedRandomness
from edgewise._checks.training.rules.ranks import RanksDisagree
from edgewise._checks.training.rules.rule import Rule

RULES: tuple[type[Rule], ...] = (
    StaleGradients,
    LostGradients,
    FrozenWeights,
    Clipping,
    WrongLossInput,
    Broadcast,
    MixedExamples,
    LeakedTarget,
    ShiftedLabels,
    PaddingInLoss,
    WrongMode,
    RepeatedRandomness,
    RanksDisagree,
    NonfiniteValues,
)
KINDS = tuple(rule.kind for rule in RULES)
