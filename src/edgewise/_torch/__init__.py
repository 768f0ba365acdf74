"""The PyTorch backend."""

from edgewise._torch.derivatives import subject
from edgewise._torch.nonfinite import follow_nonfinite, run_plainly
from edgewise._torch.perturbation import variants
from edgewise._torch.promotions import conversions

__all__ = ["conversions", "follow_nonfinite", "run_plainly", "subject", "variants"]
