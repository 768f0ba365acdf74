"""The PyTorch backend."""

from edgewise._torch.derivatives import subject

__all__ = ["subject"]
