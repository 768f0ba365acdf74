"""The PyTorch backend."""

from edgewise._backends.torch.derivatives import subject
from edgewise._backends.torch.nonfinite import follow_nonfinite, run_plainly
from edgewise._backends.torch.perturbation import variants
from edgewise._backends.torch.promotions import conversions

__all__ = ["conversions", "follow_nonfinite", "run_plainly", "subject", "variants"]
